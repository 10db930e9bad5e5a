"""Softmax, its logarithm, and cross entropy."""

import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _row_references, _rows

Axis = int | Sequence[int] | None


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> jax.Array:
    """`jax.nn.softmax`. The result is 0 at the positions that `where` leaves out.

    Example:
        p = jo.nn.softmax(jnp.ones((8, 128)), where=jnp.arange(128) < 100)
    """
    return _along("softmax", x, axis, where)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> jax.Array:
    """`jax.nn.log_softmax`. The result is -inf at the positions that `where` leaves out.

    Example:
        log_p = jo.nn.log_softmax(jnp.ones((8, 128)))
    """
    return _along("log_softmax", x, axis, where)


def softmax_cross_entropy(logits: ArrayLike, integer_labels: ArrayLike) -> jax.Array:
    """`-log_softmax(logits)[label]` for each row of logits, in float32 at least.

    The labels broadcast against the leading axes. One that is no class gives NaN, and no gradient.

    Example:
        losses = jo.nn.softmax_cross_entropy(jnp.ones((8, 128)), jnp.arange(8))
    """
    op = "softmax_cross_entropy"
    return _cross_entropy(
        _rows.array(op, "logits", logits), _rows.array(op, "integer_labels", integer_labels)
    )


def _along(op: str, x: ArrayLike, axis: Axis, where: ArrayLike | None) -> jax.Array:
    try:
        axes = None if axis is None else tuple(map(operator.index, np.atleast_1d(axis)))
    except TypeError:
        raise TypeError(
            f"{op}: axis must be an int, a tuple of ints or None, not {axis!r}"
        ) from None
    where = None if where is None else _rows.array(op, "where", where)
    return _softmax(op, axes, _rows.array(op, "x", x), where)


@jax.jit(static_argnums=(0, 1), inline=True)
def _softmax(
    op: str, axis: tuple[int, ...] | None, x: jax.Array, where: jax.Array | None
) -> jax.Array:
    x = _rows.floating(x)
    given = range(x.ndim) if axis is None else axis
    axes = sorted({k % x.ndim for k in given if -x.ndim <= k < x.ndim})
    if len(axes) != len(given):
        raise ValueError(f"{op}: axis is {axis}, but must name distinct axes of x {x.shape}")
    if where is not None:
        if where.dtype != bool:
            raise TypeError(f"{op}: where is {where.dtype}. Convert it with .astype(bool)")
        if where.ndim > x.ndim:
            raise ValueError(f"{op}: where {where.shape} must have no more axes than x {x.shape}")
        where = where.reshape((1,) * (x.ndim - where.ndim) + where.shape)
        if (shape := _rows.broadcast(op, x=x.shape, where=where.shape)) != x.shape:
            x = jnp.broadcast_to(x, shape)

    # Bringing other axes to the end would cost two copies, which is more than the kernel saves.
    lead = x.ndim - len(axes)
    if not axes or axes[0] != lead or _rows.prefers_xla(x, where, axes=len(axes)):
        wide = x.astype(_dtypes.compute(x.dtype))
        return getattr(jax.nn, op)(wide, tuple(axes), where).astype(x.dtype)

    length = math.prod(x.shape[lead:])
    if where is not None:
        outer = where.shape[:lead]
        where = jnp.broadcast_to(where, outer + x.shape[lead:]).reshape(*outer, length)
    return _rows.library()[op](x.reshape(*x.shape[:lead], length), where).reshape(x.shape)


@jax.jit(inline=True)
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    op = "softmax_cross_entropy"
    logits = _rows.real_rows(op, "logits", logits)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{op}: integer_labels is {labels.dtype}, but must hold the numbers of classes. "
            "For probabilities, use -(labels * log_softmax(logits)).sum(-1)"
        )
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits {logits.shape} must have a class or more on the last axis")
    if labels.ndim >= logits.ndim:
        raise ValueError(
            f"{op}: integer_labels {labels.shape} must have fewer axes than logits {logits.shape}. "
            "Give one label a row"
        )
    _rows.broadcast(op, rows=logits.shape[:-1], integer_labels=labels.shape)
    # A label that int32 cannot hold must not wrap round to a class.
    narrow = labels.astype(jnp.int32)
    if labels.dtype.itemsize > 4:
        narrow = jnp.where(narrow.astype(labels.dtype) == labels, narrow, -1)
    narrow = narrow.reshape((1,) * (logits.ndim - 1 - labels.ndim) + labels.shape)
    if _rows.prefers_xla(logits):
        return _row_references.softmax_cross_entropy(logits, narrow)
    return _rows.library()[op](logits, narrow)
