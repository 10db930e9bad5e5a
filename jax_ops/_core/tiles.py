"""Lets XLA's partitioner split a custom call whose sharding is not known at lowering.

XLA can partition a custom call along leading axes that all its arrays share. So each axis that may
be split is cut into tiles, as many as divide both it and the device count, and the tile axes move
to the front. An operand without the axis is repeated for each tile, and a `like` result comes back
for each tile and is added up. A device holds whole tiles, so a weight's gradient costs only its
all-reduce. (The partitioner is silently wrong for a leading axis that is 1 in some array, which is
why broadcast operands are repeated.) Where a constraint spreads an axis over more devices than it
has items, XLA pads it, and the kernel runs on the padding too.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._core import keys, splits
from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays, Lowering
from jax_ops._schema.checks import MAX_RANK


def run(kernel: Lowering, call: Call, operands: Arrays, devices: int) -> Arrays:
    # A sharding rule cannot state a symbolic size, so such a call stays whole.
    if devices == 1 or any(jax.export.is_symbolic_dim(n) for x in operands for n in x.shape):
        return kernel(call, operands, 0)
    axes = splits.axes_of(call, operands)
    pieces = [gcd(a.size, devices) if a.size else 1 for a in axes]
    cut = [i for i, count in enumerate(pieces) if count > 1][: MAX_RANK - call.rank]
    if not cut:
        return kernel(call, operands, 0)
    pieces = [count if i in cut else 1 for i, count in enumerate(pieces)]
    tiles = [pieces[i] for i in cut]

    shapes, batch = call.result_shapes(operands), call.batch_shape(operands)
    arrays = keys.for_pieces(call, operands, pieces)
    axes = splits.axes_of(call, arrays, batch)
    tiled = [_cut(x, [axes[i].operands[k] for i in cut], tiles) for k, x in enumerate(arrays)]
    # As mapped axes, tiles keep `like` results apart and leave random places to the key.
    mapped = (*range(len(cut)), *(axis + len(cut) for axis in call.mapped))
    local = replace(splits.divide(call, axes, pieces), rank=call.rank + len(cut), mapped=mapped)
    results = kernel(local, tiled, len(cut))
    return [_join(y, [axes[i].results[j] for i in cut], shapes[j]) for j, y in enumerate(results)]


def _order(rank: int, positions: Sequence[int | None]) -> list[int]:
    """The transposition that brings the tile axes to the front, once each position is split."""
    present = [at for at in positions if at is not None]
    front = [at + sum(other < at for other in present) for at in present]
    return front + [axis for axis in range(rank + len(present)) if axis not in front]


def _cut(array: jax.Array, positions: Sequence[int | None], tiles: Sequence[int]) -> jax.Array:
    counts = dict(zip(positions, tiles))
    split: list[int] = []
    for at, size in enumerate(array.shape):
        split += [counts[at], size // counts[at]] if at in counts else [size]
    moved = array.reshape(split).transpose(_order(array.ndim, positions))
    rest = moved.shape[moved.ndim - array.ndim :]
    moved = jnp.expand_dims(moved, [i for i, at in enumerate(positions) if at is None])
    return jnp.broadcast_to(moved, (*tiles, *rest))


def _join(array: jax.Array, positions: Sequence[int | None], shape: Shape) -> jax.Array:
    if summed := [i for i, at in enumerate(positions) if at is None]:
        array = array.sum(summed, _dtypes.compute(array.dtype)).astype(array.dtype)
    order = _order(len(shape), positions)
    return array.transpose([order.index(axis) for axis in range(len(order))]).reshape(shape)
