"""Estimates what a flow costs in each way of filling the lanes, in simple vector instructions."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from math import prod

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor import dependence, work
from jax_ops._compiler.tensor.flow import INDEXING, Flow, Instruction, Tensor

_BY_WIDTH: dict[int, np.dtype] = {
    1: np.dtype(np.int8),
    4: np.dtype(np.float32),
    8: np.dtype(np.float64),
}


def lane_type(widths: Counter[int]) -> np.dtype:
    """The type whose lanes fill a register, given how much work there is on values of each size."""
    total = widths.total()
    if widths[1] > thresholds.BYTE_SHARE * total:
        return _BY_WIDTH[1]
    return _BY_WIDTH[8 if widths[8] > thresholds.DOUBLE_SHARE * total else 4]


def _width(instruction: Instruction) -> int:
    """Of its widest values. Indices are no values."""
    is_indexed = instruction.kind in (*INDEXING, "add_into")
    tensors = instruction.inputs[:1] if is_indexed else [*instruction.inputs, *instruction.outputs]
    return max((_dtypes.compute(x.dtype).itemsize for x in tensors), default=4)


class Across:
    """A flow with an item in each lane. `own` are its inputs that differ between items."""

    def __init__(self, flow: Flow, own: Sequence[Tensor], target: Target) -> None:
        varying, widths = dependence.downstream(flow, own), Counter[int]()
        plain = scattered = touched = 0.0
        for instruction, times in work.counted(flow):
            points = times * prod(work.space(instruction))
            if instruction.kind == "slice_at":
                points = times * instruction.outputs[0].size
            plain += points * work.cost_each(instruction)
            if not varying.isdisjoint(instruction.inputs):
                widths[_width(instruction)] += int(points * work.cost_each(instruction))
                scattered += points if not varying.isdisjoint(_indices(instruction)) else 0
                scattered += times * thresholds.CALLED_ITEM * (instruction.kind == "call")
                touched += times * sum(
                    y.size for y in instruction.outputs if _is_stored(instruction, y)
                )
        self.lane = lane_type(widths)
        self.lanes = target.lanes(self.lane)
        # Bytes of one item.
        self.footprint = _peak(flow, varying) + _bytes(own)
        missing = cache_penalty(self.footprint * self.lanes, target) * touched
        # Of one vector of items.
        self.cost = 1 + plain + scattered * self.lanes * thresholds.GATHERED_LANE + missing


def _indices(instruction: Instruction) -> Sequence[Tensor]:
    if instruction.kind in ("gather", "scatter"):
        return instruction.inputs[1:2]
    first = {"slice_at": 1, "update_at": 2}.get(instruction.kind)
    return instruction.inputs[first:] if first else ()


def _is_stored(instruction: Instruction, y: Tensor) -> bool:
    is_free = instruction.kind in ("reshape", "scatter", "slice_at", "update_at", "view")
    return y.size > thresholds.IN_REGISTERS and not is_free


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.size * _dtypes.compute(x.dtype).itemsize for x in tensors)


def _peak(flow: Flow, counted: Set[Tensor]) -> int:
    """The most bytes that these tensors hold at once."""
    uses, held, now, peak = Counter(flow.uses()), set[Tensor](), 0, 0
    for instruction in flow.instructions:
        made = [y for y in instruction.outputs if y in counted and _is_stored(instruction, y)]
        # What one elementwise instruction reads is computed as it is read.
        if instruction.kind in work.OPERATIONS:
            made = [y for y in made if uses[y] > 1 or y in flow.outputs]
        held.update(made)
        now += _bytes(made)
        peak = max(
            peak, now + max((_peak(body, counted) for body in instruction.bodies), default=0)
        )
        uses.subtract(instruction.reads)
        spent = {x for x in instruction.reads if x in held and not uses[x]}
        held -= spent
        now -= _bytes(spent)
    return peak


def cache_penalty(footprint: float, target: Target) -> int:
    """What it costs to load or store a vector, beyond the instruction, with so many bytes in
    use."""
    return thresholds.MISS_PENALTIES[sum(footprint > size for size in target.caches)]


def alone(flow: Flow, target: Target, threads: int = 1) -> float:
    """Of one item, whose own arrays fill the lanes, and whose long loops threads may share."""
    total = 0.0
    for each in flow.instructions:
        if each.bodies and each.kind != "map":
            total += work.runs(each) * sum(1 + alone(body, target, threads) for body in each.bodies)
        else:
            cost = min(ways_to_map(each, target)) if each.bodies else _alone(each, target)
            total += cost / min(threads, max(cost // thresholds.WORTH_A_THREAD, 1))
    return total


def _alone(instruction: Instruction, target: Target) -> float:
    shape, each = work.space(instruction), work.cost_each(instruction)
    lanes, points = target.vector_bytes // _width(instruction), prod(shape)
    # What a vector takes along each axis. Within a window, its lanes reach neighbours.
    along = {axis: each for axis, n in enumerate(shape) if n >= thresholds.SHORTEST_ROW}
    if window := instruction.params.get("window"):
        for axis in along.keys() - window.offsets:
            if instruction.kind == "scatter":
                del along[axis]
            else:
                along[axis] += lanes * thresholds.GATHERED_LANE
    if not points or not along:
        return points * each
    stored = [y for y in instruction.outputs if _is_stored(instruction, y)]
    missing = cache_penalty(2 * _bytes(stored), target) * _bytes(stored) / target.vector_bytes
    folded = instruction.params.get("axes", ()) if instruction.kind == "reduce" else ()
    if instruction.kind == "dot":
        folded = range(len(instruction.outputs[0].shape), len(shape))
    return missing + min(
        points
        // (n := shape[axis])
        * (-(-n // lanes) * cost + (thresholds.FOLDING if axis in folded else thresholds.ROW))
        for axis, cost in along.items()
    )


def ways_to_map(instruction: Instruction, target: Target) -> tuple[float, float]:
    """What a map costs if its items get the lanes, and if its body does."""
    (body,), length = instruction.bodies, instruction.params["length"]
    items = Across(body, body.inputs, target)
    results = (y for y, fold in zip(body.outputs, instruction.params["folds"]) if not fold)
    moved = sum(x.size for x in (*body.inputs, *results) if x.size > 1)
    moved -= instruction.params.get("aligned", 0)
    vectors = -(-length // min(items.lanes, 1 << length.bit_length() - 1))
    # An item by itself has no tile: it loads all of a shared matrix for one use of each element.
    shared = set(instruction.captured)
    products = ((each, times) for each, times in work.counted(body) if each.kind == "dot")
    reloaded = sum(times * _bytes(shared.intersection(each.inputs)) for each, times in products)
    inside = 1 + alone(body, target) + thresholds.RELOADED * reloaded / target.vector_bytes
    # A total that is small is held in registers, and takes an instruction for each element.
    totals = (y.size for y, fold in zip(body.outputs, instruction.params["folds"]) if fold)
    folding = sum(size for size in totals if size <= thresholds.SUMMED_IN_REGISTERS)
    across = items.cost + thresholds.TRANSPOSING * moved
    return vectors * (across + folding), length * (inside + folding)
