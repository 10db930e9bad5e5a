"""Chooses what fills the lanes of a CPU: the call's items, or the arrays of one item."""

from dataclasses import dataclass
from itertools import compress
from math import inf

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite import costs
from jax_ops._compiler.rewrite.maps import form_maps
from jax_ops._compiler.rewrite.recurrences import may_split
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor import work
from jax_ops._compiler.tensor.flow import Convention, Flow


@dataclass(frozen=True)
class Schedule:
    time: float  # For all the items, as a cost.
    has_rows: bool  # Whether an item's own arrays fill the lanes, or a GPU's block.
    has_maps: bool = False  # Whether its work is first gathered into maps.
    lane: np.dtype | None = (
        None  # If items have a CPU's lanes, the type whose lanes fill a register.
    )
    threads: int = 1  # That one item may use.


def choose(flow: Flow, convention: Convention, target: Target, items: int) -> Schedule:
    if items == 1:
        return along_rows(flow, target, items)
    across = across_items(flow, convention, target, items)
    # Forming maps takes time, so it is tried only where they could win.
    if across.lane:
        least = _in_parallel(items, _least_in_rows(flow, target.lanes(across.lane)), target)
        if across.time < least * thresholds.OTHER_AXIS_GAIN:
            return across
    if across.time < inf and not has_rows(flow):
        return across
    return min(across, along_rows(flow, target, items), key=lambda option: option.time)


def across_items(flow: Flow, convention: Convention, target: Target, items: int) -> Schedule:
    own = [x for x, is_shared in zip(flow.inputs, convention.shared) if not is_shared]
    results = compress(flow.outputs, (not adds for adds in convention.summed))
    moved = sum(x.size for x in (*own, *results) if x.size > 1)
    found = costs.Across(flow, own, target)
    each = found.cost + thresholds.TRANSPOSING * moved
    fits = found.footprint * min(found.lanes, 2 * items) <= target.workspace
    return Schedule(
        _in_parallel(-(-items // found.lanes), each, target) if fits else inf,
        False,
        lane=found.lane,
    )


def along_rows(flow: Flow, target: Target, items: int) -> Schedule:
    threads = target.threads if items < target.threads else 1
    each = 1 + costs.alone(form_maps(flow, target), target, threads // items or 1)
    return Schedule(_in_parallel(items, each, target), True, True, threads=threads)


def _least_in_rows(flow: Flow, lanes: int, is_mapped: bool = False) -> float:
    """Of one item, if all that has a long axis filled its vectors, and had nothing else to do."""
    total = 0.0
    for each in flow.instructions:
        is_long = max(work.space(each), default=0) >= thresholds.SHORTEST_ROW
        total += work.own_work(each) / (lanes if is_mapped or is_long else 1)
        inside = is_mapped or each.kind == "map" or may_split(each)
        total += work.runs(each) * sum(_least_in_rows(b, lanes, inside) for b in each.bodies)
    return total


def has_rows(flow: Flow) -> bool:
    sizes = (size for each in flow.walk() for size in work.space(each))
    has_maps = any(each.kind == "map" for each in flow.walk())
    return has_maps or max(sizes, default=0) >= thresholds.SHORTEST_ROW


def _in_parallel(count: int, each: float, target: Target) -> float:
    threads = min(target.threads, max(int(count * each / thresholds.WORTH_A_THREAD), 1))
    return -(-count // threads) * each
