"""The ops of xla_ffi/kernels/products, with their derivative rules and references.

The gradient ops have no rules of their own, so forward mode, higher orders and platforms without a
kernel all go through the references.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._native.builtin import load_builtin
from jax_ops._native.library import Library
from jax_ops.nn import _rows

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda z: z,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


@cache
def ops() -> Library:
    library = load_builtin("products")
    library.linear.def_shape(lambda *_, keep_slope, **__: _absent(slope=not keep_slope))
    library.linear.def_reference(linear_reference)
    library.linear.def_vjp(_linear_vjp, symbolic_zeros=True)

    library.linear_packed.def_reference(_packed_reference)

    library.linear_cross_entropy.def_reference(cross_entropy_reference)
    library.linear_cross_entropy.def_vjp(_cross_entropy_vjp, symbolic_zeros=True)
    library.linear_cross_entropy_grad.def_shape(
        lambda *_, for_x, for_w: _absent(dx=not for_x, dw=not for_w)
    )

    library.attention.def_shape(_attention_shapes)
    library.attention.def_reference(attention_reference)
    library.attention.def_vjp(_attention_vjp, symbolic_zeros=True)
    library.attention_grad.def_shape(
        lambda *_, for_bias, **__: _absent(dbias=not for_bias, dshared_bias=not for_bias)
    )
    return library


def as_array(op: str, name: str, value: Any) -> jax.Array:
    return value if isinstance(value, jax.Array) else jnp.asarray(_rows.array(op, name, value))


def _absent(**results: bool) -> dict[str, None]:
    return {name: None for name, is_absent in results.items() if is_absent}


def linear_reference(
    x: jax.Array, w: jax.Array, b: jax.Array | None, *, activation: str, keep_slope: bool = False
) -> jax.Array:
    z = jnp.matmul(x, w)
    if b is not None:
        # Broadcast in full, the bias would have an unsharded gradient for each row.
        z += jnp.expand_dims(b, range(z.ndim - b.ndim))
    return ACTIVATIONS[activation](z)


def _packed_reference(
    x: jax.Array, packed: jax.Array, b: jax.Array | None, *, n: int, activation: str
) -> jax.Array:
    w = packed.swapaxes(0, 1).reshape(x.size, -1)[:, :n]
    return linear_reference(x, w, b, activation=activation)


def _linear_vjp(
    inputs: Any, outputs: Any, dy: jax.Array, *, wanted: Any, activation: str, keep_slope: bool
) -> Any:
    x, w, b = inputs
    for_x, for_w, for_b = wanted
    if activation == "none":
        dz, db = dy, ops().linear_bias_grad(dy, b) if for_b else None
    else:
        if keep_slope:
            slope = outputs.slope
        else:
            z = ops().linear(x, w, b, activation="none", keep_slope=False)
            slope = jax.jvp(ACTIVATIONS[activation], (z,), (jnp.ones_like(z),))[1]
        dz, db = ops().linear_activation_grad(dy, slope, b) if for_b else (dy * slope, None)
    dx = ops().linear_input_grad(dz, w) if for_x else None
    dw = _weight_grad(x, dz, w) if for_w else None
    return dx, dw, db


def _weight_grad(x: jax.Array, dz: jax.Array, w: jax.Array) -> jax.Array:
    """The leading axes that share a weight become the rows of one product."""
    batch = dz.shape[:-1]
    shared = [axis for axis in range(len(batch)) if w.shape[axis] == 1]
    own = [axis for axis in range(len(batch)) if axis not in shared]
    count = math.prod(batch[axis] for axis in shared)

    def as_rows(array: jax.Array) -> jax.Array:
        sizes = [array.shape[axis] for axis in own]
        array = array.transpose(*own, *shared, -1)
        array = jnp.broadcast_to(array, (*sizes, *(batch[a] for a in shared), array.shape[-1]))
        return array.reshape(*sizes, count, array.shape[-1])

    # The plain result is quicker for few rows, but needs them all on one device.
    if isinstance(count, int) and count < 512 and jax.device_count() == 1:
        return ops().linear_weight_grad(as_rows(x), as_rows(dz)).reshape(w.shape)
    return ops().linear_weight_grad_sum(as_rows(x), as_rows(dz), w.squeeze(shared)).reshape(w.shape)


def cross_entropy_reference(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.matmul(x, w, preferred_element_type=_dtypes.compute(x.dtype))
    is_label = jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    is_label = is_label == labels[..., None]
    loss = -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)
    return jnp.where((labels >= 0) & (labels < w.shape[-1]), loss, jnp.nan)


def _cross_entropy_vjp(inputs: Any, outputs: Any, dloss: jax.Array, *, wanted: Any) -> Any:
    _, dx, dw = ops().linear_cross_entropy_grad(*inputs, dloss, for_x=wanted[0], for_w=wanted[1])
    return dx, dw, None


def _attention_shapes(q: Any, k: Any, v: Any, *others: Any, **_: Any) -> dict[str, None]:
    if any(own is not None and shared is not None for own, shared in (others[:2], others[2:4])):
        raise ValueError("attention: give a bias or a mask for each head or for all, not both")
    due = q.shape[0], k.shape[0]
    for grid in others[:4]:
        if grid is not None and any(n not in (1, size) for n, size in zip(grid.shape[-2:], due)):
            raise ValueError(f"attention: a bias or mask of shape {grid.shape} does not fit {due}")
    return _absent(unrounded=q.dtype not in _dtypes.HALVES)


def attention_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    shared_bias: jax.Array | None,
    mask: jax.Array | None,
    shared_mask: jax.Array | None,
    q_length: jax.Array | None,
    kv_length: jax.Array | None,
    *,
    scale: float,
    before: int,
    after: int,
) -> tuple[jax.Array, jax.Array]:
    """One sequence's attention, and each query's largest score and sum of weights."""
    wide = _dtypes.compute(q.dtype)
    scores = jnp.einsum("thgd,shd->hgts", q, k, preferred_element_type=wide) * scale
    for term in (bias, shared_bias):
        scores = scores if term is None else scores + jnp.broadcast_to(term, scores.shape)
    position, key = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
    seen = (position - key <= before) & (key - position <= after)
    for term in (mask, shared_mask):
        seen = seen if term is None else seen & jnp.broadcast_to(term, scores.shape)
    seen = seen if q_length is None else seen & (position < q_length)
    seen = seen if kv_length is None else seen & (key < kv_length)
    scores = jnp.where(seen, scores, -jnp.inf)

    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    is_blind = top == -jnp.inf
    weights = jnp.exp(jnp.where(is_blind, 0, scores - top))
    total = weights.sum(-1, keepdims=True)
    out = jnp.einsum("hgts,shd->thgd", (weights / total).astype(v.dtype), v)
    if q_length is not None:
        out = jnp.where(jax.lax.broadcasted_iota(jnp.int32, out.shape, 0) < q_length, out, 0)
    normalizer = jnp.concatenate([top, jnp.where(is_blind, 0, total)], -1).transpose(2, 0, 1, 3)
    return out, jax.lax.stop_gradient(normalizer)


def _attention_vjp(inputs: Any, outputs: Any, cotangents: Any, *, wanted: Any, **attrs: Any) -> Any:
    if cotangents.out is None:
        return (None,) * len(inputs)
    positions, _, groups, _ = inputs[0].shape[-4:]
    if positions * groups == 1:
        return _single_query_vjp(inputs, cotangents.out, attrs)
    for_bias = bool(wanted[3] or wanted[4])
    out = outputs.out if outputs.unrounded is None else outputs.unrounded
    grads = ops().attention_grad(
        *inputs, out, outputs.normalizer, cotangents.out, for_bias=for_bias, **attrs
    )
    return (*grads, None, None, None, None)


def _single_query_vjp(inputs: Any, dout: jax.Array, attrs: dict[str, Any]) -> Any:
    """One query fills one lane of the kernel's tiles, and has few scores, so XLA is faster."""

    def pull(dout: jax.Array, *arrays: Any) -> Any:
        def attend(*moved: Any) -> jax.Array:
            return attention_reference(*moved, *arrays[5:], **attrs)[0]

        return jax.vjp(attend, *arrays[:5])[1](dout)

    batch = dout.shape[:-4]
    for _ in batch:
        pull = jax.vmap(pull)
    spread = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(batch) :]), inputs)
    return (*pull(dout, *spread), None, None, None, None)
