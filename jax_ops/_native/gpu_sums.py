"""Sums the `like` results that a GPU's items share, in stages.

Left to itself a kernel adds each item's term to the result atomically. That drifts, by 4% over four
million float32 terms, and differs from run to run. So each item gets a copy of the result, and
XLA's reduction adds the copies up as a tree. Where the copies would take too much memory at once,
the items run in stages, whose sums are added in order.

A result that dwarfs its items, such as a table of which each touches one row, would cost a whole
copy for each. There the adds stay atomic, and stages only bound how many terms meet in one sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._core import keys
from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays, Lowering

STAGE_BYTES = 1 << 28
# The copies may be this many times the size of the call's own arrays.
MOST_GROWTH = 8
ATOMIC_STAGE_ITEMS = 1 << 16
ASSUMED_SIZE = 1 << 12  # Of a symbolic dimension.

Axes = Sequence[tuple[int, ...]]  # For each result, the leading axes that it is summed over.


def adds_atomically(call: Call, operands: Sequence[Any]) -> bool:
    """Whether a copy of its sums for each item would dwarf the call."""
    # A key can only name its items' places in the random stream where all axes are mapped.
    if call.schema.is_random:
        return False
    arrays = [(x.shape, x.dtype) for x in operands]
    arrays += [(shape, r.dtype) for shape, r in zip(call.result_shapes(operands), call.results)]
    own_bytes = sum(_size(shape) * dtype.itemsize for shape, dtype in arrays)
    copies = _size(call.batch_shape(operands)) * _copy_bytes(call, _summed(call, operands))
    return copies > max(STAGE_BYTES, MOST_GROWTH * own_bytes)


def _size(shape: Shape) -> int:
    return math.prod(ASSUMED_SIZE if jax.export.is_symbolic_dim(n) else n for n in shape)


def _summed(call: Call, operands: Sequence[Any]) -> Axes:
    batch, shapes = call.batch_shape(operands), call.result_shapes(operands)
    return [tuple(k for k, size in enumerate(batch) if shape[k] != size) for shape in shapes]


def _copy_bytes(call: Call, summed: Axes) -> int:
    results = (result for result, axes in zip(call.results, summed) if axes)
    return sum(_size(r.core) * _dtypes.compute(r.dtype).itemsize for r in results)


def run(
    kernel: Lowering, call: Call, operands: Arrays, tile_axes: int, *, can_add: bool = True
) -> Arrays:
    """Unless it `can_add` atomically, the kernel always gets a copy for each item."""
    summed = _summed(call, operands)
    if not any(summed):
        return kernel(call, operands, tile_axes)
    results = [
        replace(result, dtype=_dtypes.compute(result.dtype)) if axes else result
        for result, axes in zip(call.results, summed)
    ]
    inner = replace(call, results=tuple(results))
    shapes = [*(x.shape for x in operands), *call.result_shapes(operands)]
    if can_add and adds_atomically(call, operands):
        most_items = ATOMIC_STAGE_ITEMS
    else:
        operands = keys.for_pieces(call, operands, call.batch_shape(operands))
        inner = replace(inner, mapped=tuple(range(call.rank)))
        most_items = max(STAGE_BYTES // max(_copy_bytes(call, summed), 1), 1)

    def stage(arrays: Arrays) -> Arrays:
        values = zip(kernel(inner, arrays, tile_axes), summed)
        return [y.sum(axes, y.dtype, keepdims=True) if axes else y for y, axes in values]

    if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        totals = stage(operands)
    else:
        totals = _in_stages(stage, call, operands, summed, most_items)
    return [total.astype(result.dtype) for total, result in zip(totals, call.results)]


def _in_stages(
    stage: Callable[[Arrays], Arrays], call: Call, operands: Arrays, summed: Axes, most_items: int
) -> Arrays:
    """Cuts the longest summed axis, and then the next, until a stage has few enough items."""
    batch = call.batch_shape(operands)
    axis = max(sorted({axis for axes in summed for axis in axes}), key=batch.__getitem__)
    size, items = batch[axis], math.prod(batch)
    if items <= most_items or size == 1:
        return stage(operands)
    step = max(size * most_items // items, 1)

    def part(start: int | jax.Array, length: int) -> Arrays:
        arrays = [
            x if x.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(x, start, length, axis)
            for x in operands
        ]
        return _in_stages(stage, call, arrays, summed, most_items)

    first = (size - 1) % step + 1

    def add_part(k: jax.Array, totals: Arrays) -> Arrays:
        start = first + k * step
        return [
            total + y
            if axis in axes
            else jax.lax.dynamic_update_slice_in_dim(total, y, start, axis)
            for total, y, axes in zip(totals, part(start, step), summed)
        ]

    totals = [
        y
        if axis in axes
        else jnp.pad(y, [(0, (size - first) * (k == axis)) for k in range(y.ndim)])
        for y, axes in zip(part(0, first), summed)
    ]
    return jax.lax.fori_loop(0, (size - first) // step, add_part, totals)
