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


def softmax_cross_entropy(
    logits: ArrayLike, integer_labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> jax.Array:
    """`-log_softmax(logits)[label]` for each row of logits, in float32 at least.

    The classes lie along `axis`, and the labels broadcast against the other axes. One that is no
    class gives NaN, and no gradient. As in Optax, `where` says which logits count in the softmax,
    and a row with none has a loss of 0. It broadcasts against the logits, unless it has one flag
    for each row.

    Example:
        losses = jo.nn.softmax_cross_entropy(jnp.ones((8, 128)), jnp.arange(8))
    """
    op = "softmax_cross_entropy"
    arrays = _rows.array(op, "logits", logits), _rows.array(op, "integer_labels", integer_labels)
    where = None if where is None else _rows.array(op, "where", where)
    return _cross_entropy(_as_axes(op, axis), *arrays, where)


def _as_axes(op: str, axis: Axis) -> tuple[int, ...] | None:
    try:
        return None if axis is None else tuple(map(operator.index, np.atleast_1d(axis)))
    except TypeError:
        raise TypeError(
            f"{op}: axis must be an int, a tuple of ints or None, not {axis!r}"
        ) from None


def _axes_of(op: str, name: str, x: jax.Array, axis: tuple[int, ...] | None) -> list[int]:
    given = range(x.ndim) if axis is None else axis
    axes = list(dict.fromkeys(k % x.ndim for k in given if -x.ndim <= k < x.ndim))
    if len(axes) != len(given):
        raise ValueError(f"{op}: axis is {axis}, but must name distinct axes of {name} {x.shape}")
    return axes


def _mask_of(op: str, name: str, x: jax.Array, where: jax.Array) -> jax.Array:
    """With as many axes as x."""
    if where.dtype != bool:
        raise TypeError(f"{op}: where is {where.dtype}. Convert it with .astype(bool)")
    if where.ndim > x.ndim:
        raise ValueError(f"{op}: where {where.shape} must have no more axes than {name} {x.shape}")
    return where.reshape((1,) * (x.ndim - where.ndim) + where.shape)


def _along(op: str, x: ArrayLike, axis: Axis, where: ArrayLike | None) -> jax.Array:
    where = None if where is None else _rows.array(op, "where", where)
    return _softmax(op, _as_axes(op, axis), _rows.array(op, "x", x), where)


@jax.jit(static_argnums=(0, 1), inline=True)
def _softmax(
    op: str, axis: tuple[int, ...] | None, x: jax.Array, where: jax.Array | None
) -> jax.Array:
    x = _rows.floating(x)
    axes = sorted(_axes_of(op, "x", x, axis))
    if where is not None:
        where = _mask_of(op, "x", x, where)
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


@jax.jit(static_argnums=0, inline=True)
def _cross_entropy(
    axis: tuple[int, ...] | None, logits: jax.Array, labels: jax.Array, where: jax.Array | None
) -> jax.Array:
    op = "softmax_cross_entropy"
    logits = _rows.real_rows(op, "logits", logits)
    axes = _axes_of(op, "logits", logits, axis)
    if where is not None:
        where = _as_rows(_class_mask(op, logits, axes, where), axes)
    logits = _as_rows(logits, axes)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{op}: integer_labels is {labels.dtype}, but must hold the numbers of classes. "
            "For probabilities, use -(labels * log_softmax(logits)).sum(-1)"
        )
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits {logits.shape} must have a class or more along axis")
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
    return _losses(logits, narrow) if where is None else _masked_losses(logits, narrow, where)


def _class_mask(op: str, logits: jax.Array, axes: list[int], where: jax.Array) -> jax.Array:
    """With the axes of the logits. Those of the classes are all whole, or all of size 1."""
    rows = [n for k, n in enumerate(logits.shape) if k not in axes]
    if where.ndim == len(rows) and all(n in (1, due) for n, due in zip(where.shape, rows)):
        where = jnp.expand_dims(where, axes)
    given, where = where.shape, _mask_of(op, "logits", logits, where)
    if any(n not in (1, due) for n, due in zip(where.shape, logits.shape)):
        raise ValueError(f"{op}: where {given} must broadcast to logits {logits.shape}")
    if all(where.shape[k] == 1 for k in axes):
        return where
    return jnp.broadcast_to(
        where, [logits.shape[k] if k in axes else n for k, n in enumerate(where.shape)]
    )


def _as_rows(x: jax.Array, axes: list[int]) -> jax.Array:
    """Merges these axes into a last one."""
    lead = x.ndim - len(axes)
    if axes == [lead]:
        return x
    x = jnp.moveaxis(x, axes, range(lead, x.ndim))
    return x.reshape(*x.shape[:lead], math.prod(x.shape[lead:]))


def _losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if _rows.prefers_xla(logits):
        return _row_references.softmax_cross_entropy(logits, labels)
    return _rows.library().softmax_cross_entropy(logits, labels)


def _masked_losses(logits: jax.Array, labels: jax.Array, where: jax.Array) -> jax.Array:
    counts = where.any(-1)
    labels = jnp.where(counts, labels, -1)
    if where.shape[-1] == 1:
        return jnp.where(counts, _losses(logits, labels), 0)

    def at(x: jax.Array, classes: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, classes[..., None], -1, mode="clip")[..., 0]

    # The logit of a label that is left out still counts as the label's. So such a row gets the
    # loss of a class that is in, plus the difference of their logits.
    is_out = ~at(where, labels) & (labels >= 0) & (labels < logits.shape[-1])
    stand_ins = jnp.where(is_out, where.argmax(-1).astype(labels.dtype), labels)
    losses = _losses(jnp.where(where, logits, -jnp.inf), stand_ins)
    gaps = at(logits, stand_ins).astype(losses.dtype) - at(logits, labels).astype(losses.dtype)
    return jnp.where(counts, losses + jnp.where(is_out, gaps, 0), 0)
