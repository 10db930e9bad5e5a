"""Running totals and general reductions, written as loops."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.compounds import Compound, over_leading
from jax_ops._compiler.tensor.flow import Shape


def in_turn(combine: Compound, x: Array, *, axis: int, reverse: bool) -> Array:
    if x.size == 0:
        return x
    # In float32, so that the running total is not rounded to a half type at each step.
    rows = jnp.moveaxis(x, axis, 0).astype(_dtypes.compute(x.dtype))

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        is_first, total = state
        total = jnp.where(is_first, row, combine(total, row))
        return (jnp.zeros((), bool), total), total

    start = jnp.ones((), bool), jnp.zeros_like(rows[0])
    totals = lax.scan(step, start, rows, reverse=reverse, unroll=x.size <= thresholds.IN_REGISTERS)[
        1
    ]
    return jnp.moveaxis(totals, 0, axis).astype(x.dtype)


def cumulative(combine: Compound, x: Array, *, axis: int, reverse: bool) -> Array:
    """For an operation that rounds. A long axis goes in blocks, which keeps the error small."""
    size, block = x.shape[axis], thresholds.SUMMED_IN_TURN
    if size <= 4 * block or not _dtypes.is_inexact(x.dtype):
        return in_turn(combine, x, axis=axis, reverse=reverse)
    rows = jnp.moveaxis(x, axis, 0).astype(_dtypes.compute(x.dtype))[:: -1 if reverse else 1]
    blocks = jnp.pad(rows, [(0, -size % block)] + [(0, 0)] * (x.ndim - 1))
    within = in_turn(combine, blocks.reshape(-1, block, *rows.shape[1:]), axis=1, reverse=False)
    before = cumulative(combine, within[:-1, -1], axis=0, reverse=False)
    joined = jnp.concatenate([within[:1], combine(before[:, None], within[1:])])
    totals = joined.reshape(blocks.shape)[:size][:: -1 if reverse else 1]
    return jnp.moveaxis(totals, 0, axis).astype(x.dtype)


def fold(combine: Compound, arrays: Sequence[Array], starts: Sequence[Array], axes: Shape) -> Any:
    """Reduces with a function of scalars: the totals, and then the next elements."""
    kept = [size for axis, size in enumerate(arrays[0].shape) if axis not in axes]
    count, block = prod(arrays[0].shape[axis] for axis in axes), thresholds.SUMMED_IN_TURN
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(count, *kept) for x in arrays]
    if count > 4 * block:
        whole = count - count % block
        blocks = [x[:whole].reshape(-1, block, *kept) for x in rows]
        parts = fold(combine, blocks, starts, (1,))
        rest = [jnp.concatenate([part, x[whole:]]) for part, x in zip(parts, rows)]
        return fold(combine, rest, starts, (0,))
    step = over_leading(combine, len(kept))
    totals = [jnp.broadcast_to(start, kept) for start in starts]
    return lax.scan(lambda totals, row: (list(step(*totals, *row)), None), totals, rows)[0]


def reduce(*operands: Array, jaxpr: _jax.Jaxpr, dimensions: Shape, **_: object) -> list[Array]:
    count = len(operands) // 2
    return fold(jaxprs.as_function(jaxpr), operands[:count], operands[count:], dimensions)
