"""The loss of a model's last dense layer, without holding its logits."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops._base import _dtypes, _jax
from jax_ops._core.definition import Arrays, Gaps
from jax_ops._core.derivatives.passes import Pass, Switch
from jax_ops.nn import _products
from jax_ops.nn._linear import check_factors, linear, promoted
from jax_ops.nn._softmax import softmax_cross_entropy

_NAME = "linear_cross_entropy"
# So few logits cost little memory, and keeping them saves backward a product.
_FEW_CLASSES = 1024


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    integer_labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    reduction: Literal["sum", "mean"] | None = None,
) -> Array:
    """The softmax cross entropy of each row of `x @ w`, without holding those logits whole.

    `x` has shape (..., k), `w` has (k, classes), and `integer_labels` and the result have (...).
    The loss is in float32 at least. A label that is no class gives NaN, and no gradient.

    Rows outside the mask `where` get a loss of 0, whatever their label. `reduction` returns the sum
    or the mean of the others, which saves `jax.value_and_grad` a quarter of its work.

    Example:
        x, w, labels = jnp.ones((8, 64)), jnp.ones((64, 2000)), jnp.arange(8) - 1
        loss = jo.nn.linear_cross_entropy(x, w, labels, where=labels >= 0, reduction="mean")
    """
    x, w = promoted(_NAME, x=x, w=w).values()
    check_factors(_NAME, x, w)
    if reduction is not None and not (isinstance(reduction, str) and reduction in ("sum", "mean")):
        raise ValueError(f'{_NAME}: reduction is {reduction!r}, but must be None, "sum" or "mean"')
    labels = _per_row("integer_labels", integer_labels, x)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{_NAME}: integer_labels is {labels.dtype}, but must hold class numbers. "
            "For one-hot labels, pass their argmax"
        )
    mask = jnp.ones_like(labels, bool) if where is None else _per_row("where", where, x)
    if mask.dtype != bool:
        raise TypeError(f"{_NAME}: where is {mask.dtype}, but must be bool, as `labels >= 0` is")
    return _jitted_loss(x, w, labels, mask, reduction)


def _per_row(name: str, value: ArrayLike, x: Array) -> Array:
    array = _products.as_array(_NAME, name, value)
    if array.shape != x.shape[:-1]:
        raise ValueError(
            f"{_NAME}: {name} has shape {array.shape}, but x has shape {x.shape}. "
            "Give one value for each row of x"
        )
    return array


def _loss(x: Array, w: Array, labels: Array, mask: Array, reduction: str | None) -> Array:
    if labels.dtype.itemsize > 4:
        labels = jnp.where((labels < 0) | (labels >= 2**31), 2**31 - 1, labels)
    labels = jnp.where(mask, labels.astype(jnp.int32), 0)
    x = jnp.where(mask[..., None], x, 0)
    shares = mask.astype(_dtypes.compute(x.dtype))
    if reduction == "mean":
        shares /= jnp.maximum(shares.sum(), 1)
    if isinstance(w.shape[1], int) and 0 < w.shape[1] <= _FEW_CLASSES:
        logits = linear(x.astype(shares.dtype), w.astype(shares.dtype))
        losses = softmax_cross_entropy(logits, labels)
    # A loss scale comes after the reduction, too late to keep float16 gradients from underflow.
    elif reduction and x.dtype != jnp.float16:
        # Inside shard_map, the gradient of each device's total must stay that device's own.
        arrays = x, w, labels, shares
        axes = frozenset().union(*(_jax.varying_axes(jax.typeof(array)) for array in arrays))
        total = Switch(_NAME, _total, _differentiated)
        return total(*(_jax.vary(array, axes) for array in arrays))[0]
    else:
        losses = _products.ops().linear_cross_entropy(x, w, labels)
    return _weighted(losses, shares) if reduction else jnp.where(mask, losses, 0)


_jitted_loss = jax.jit(_loss, static_argnums=4, inline=True)


def _weighted(losses: Array, shares: Array) -> Array:
    return (jnp.where(shares == 0, 0, losses) * shares).sum()


def _total(x: Array, w: Array, labels: Array, shares: Array) -> Arrays:
    return [_weighted(_products.ops().linear_cross_entropy(x, w, labels), shares)]


def _differentiated(active: tuple[bool, ...]) -> Pass:
    """The total is a scalar, so its tangent is its gradient times the tangents of x and w.

    That gradient needs no cotangent, and one kernel finds it with the losses while it has the
    logits. The gradient's own derivatives are XLA's.
    """
    moved = tuple(k for k in (0, 1) if active[k])

    def by_kernel(*arrays: Array) -> Arrays:
        gradient = _products.ops().linear_cross_entropy_grad
        losses, *grads = gradient(*arrays, for_x=active[0], for_w=active[1])
        return [
            _weighted(losses, arrays[3]),
            *(_products.sharded_as(grads[k], arrays[k]) for k in moved),
        ]

    def by_xla(*arrays: Array) -> Arrays:
        def total(x: Array, w: Array, labels: Array, shares: Array) -> Array:
            return _weighted(_products.cross_entropy_reference(x, w, labels), shares)

        return jax.tree.leaves(jax.value_and_grad(total, moved)(*arrays))

    def tangent(grads: Arrays, dots: Gaps) -> Arrays:
        wide = _dtypes.compute(grads[0].dtype)
        pairs = zip(grads, jax.tree.leaves(dots))
        return [jnp.asarray(sum((g.astype(wide) * dot.astype(wide)).sum() for g, dot in pairs))]

    anywhere = partial(jax.lax.platform_dependent, cpu=by_kernel, default=by_xla)
    return Pass(Switch(_NAME, anywhere, lambda _: Pass(by_xla)), rule=tangent)
