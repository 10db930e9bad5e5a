"""Checks that items are independent: in a batch, under vmap, and split among devices."""

from collections.abc import Sequence
from math import lcm
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops._base import _dtypes
from jax_ops._core import splits, tiles
from jax_ops.testing._case import Case, Skip, Values, compiled
from jax_ops.testing._compare import require_equal, widen


def against_loop(case: Case, items: Sequence[Values]) -> None:
    """`items` are other values for the case's arrays."""
    count = len(case.arrays)
    if not count:
        raise Skip("it takes no arrays")
    schema, specs = case.op.schema, case.call.specs
    whole = any(spec.dims is None for spec in (*schema.args, *schema.results))
    for chosen in dict.fromkeys([tuple(range(count)), (0,), (count - 1,)]):
        mapped = [k in chosen or spec.mut for k, spec in enumerate(specs)]
        arrays = _stacked(case, items, mapped)
        calls = [[x[i] if m else x for x, m in zip(arrays, mapped)] for i in range(len(items))]
        looped = [np.stack(ys) for ys in zip(*(case.run(*call) for call in calls))]
        names = ", ".join(dict.fromkeys(spec.name for spec, m in zip(specs, mapped) if m))

        in_axes = tuple(0 if m else None for m in mapped)
        results = compiled(jax.vmap(case.function, in_axes))(*arrays)
        require_equal("vmap", case, results, looped, f"in a loop over {names}")

        # Only a `like` result makes the kernel's call differ from that under vmap.
        sums = [r.source is not None and not mapped[r.source] for r in case.call.results]
        if any(sums) and not whole and not schema.is_random and not case.call.rank:
            _against_sum(case, arrays, mapped, looped, sums)


def _against_sum(
    case: Case, arrays: Values, mapped: Sequence[bool], looped: Values, sums: Sequence[bool]
) -> None:
    # In a small batch each item has an accumulator of its own, and `=` would pass for `+=`.
    times = min(400, 1 + 2**20 // max(1, *(x.size for x in arrays)))
    repeated = [np.repeat(x, times, 0) if m else x for x, m in zip(arrays, mapped)]
    due = [
        _total(np.repeat(y, times, 0)) if is_sum else np.repeat(y, times, 0)
        for y, is_sum in zip(looped, sums)
    ]
    other = f"when summed in a loop over {times * len(looped[0])} items"
    require_equal("vmap", case, case.run(*repeated), due, other)


def _stacked(case: Case, items: Sequence[Values], mapped: Sequence[bool]) -> Values:
    return [np.stack(xs) if m else x for x, m, *xs in zip(case.arrays, mapped, *items)]


def _total(array: np.ndarray) -> np.ndarray:
    return widen(array).sum(0) if _dtypes.is_inexact(array.dtype) else array.sum(0, array.dtype)


def against_whole(case: Case) -> None:
    """Cuts the call as the partitioner would, and shards it where there are devices."""
    if not case.arrays:
        raise Skip("it takes no arrays")
    whole = case.run(*case.arrays)
    platform = "cpu" if case.device.platform == "cpu" else "cuda"

    def in_tiles(*arrays: jax.Array) -> Any:
        call, operands, finish = case.prepare(*arrays)
        pieces = lcm(*(axis.size or 1 for axis in splits.axes_of(call, operands)))
        return finish(tiles.run(case.op.kernels[platform, call.dtypes], call, operands, pieces))

    axes = " and ".join(["its leading axes", *case.op.parallel])
    results = compiled(in_tiles)(*case.arrays)
    require_equal("sharding", case, results, whole, f"when it is not cut along {axes}")

    devices = jax.local_devices(backend=platform)[:2]
    if len(devices) == 2:
        rows = NamedSharding(Mesh(np.array(devices), "rows"), PartitionSpec("rows"))
        arrays = jax.device_put([np.stack([x, x]) for x in case.arrays], rows)
        results = compiled(jax.vmap(case.function))(*arrays)
        require_equal("sharding", case, results, [np.stack([y, y]) for y in whole], "on one device")
