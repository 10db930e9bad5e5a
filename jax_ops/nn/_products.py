"""The ops of xla_ffi/kernels/products, with their derivative rules and references.

The gradient ops have no rules of their own, so forward mode, higher orders and platforms without a
kernel all go through the references.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._base import _dtypes
from jax_ops._core.definition import Arrays, Gaps
from jax_ops._native.builtin import load_builtin
from jax_ops._native.library import Library
from jax_ops.nn import _attention_reference, _int8, _row_references, _rows
from jax_ops.nn._int8 import Int8Weight

Item = jax.ShapeDtypeStruct

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda z: z,
    "relu": jax.nn.relu,
    "gelu": _row_references.gelu_tanh,
    "gelu_exact": _row_references.gelu_erf,
    "silu": jax.nn.silu,
}


class _Activated(Protocol):
    slope: Array


class _Attended(Protocol):
    out: Array
    normalizer: Array
    unrounded: Array | None


@cache
def ops() -> Library:
    library = load_builtin("products")
    library.linear.def_shape(lambda *_, keep_slope, **__: _absent(slope=not keep_slope))
    library.linear.def_reference(linear_reference)
    library.linear.def_forward(_linear_forward)
    library.linear.def_vjp(_linear_vjp, symbolic_zeros=True)

    library.linear_packed.def_reference(_packed_reference)
    library.linear_int8.def_reference(int8_reference)

    library.linear_cross_entropy.def_reference(cross_entropy_reference)
    library.linear_cross_entropy.def_vjp(_cross_entropy_vjp, symbolic_zeros=True)
    library.linear_cross_entropy_grad.def_shape(
        lambda *_, for_x, for_w: _absent(dx=not for_x, dw=not for_w)
    )

    for name in ("attention", "attention_plus"):
        library[name].def_shape(_attention_shapes)
        library[name].def_reference(_attention_reference.attend)
        library[name].def_forward(_attention_forward)
        library[name].def_vjp(_attention_vjp, symbolic_zeros=True)
        library[f"{name}_grad"].def_shape(
            lambda *_, for_bias, **__: _absent(dbias=not for_bias, dshared_bias=not for_bias)
        )
    return library


def as_array(op: str, name: str, value: object) -> Array:
    return value if isinstance(value, Array) else jnp.asarray(_rows.array(op, name, value))


def sharded_as(y: Array, x: Array) -> Array:
    """Splits a result over explicit mesh axes as x is, where the op had to gather them."""
    sharding = jax.typeof(x).sharding
    return y if jax.typeof(y).sharding.spec == sharding.spec else jax.sharding.reshard(y, sharding)


def _absent(**results: bool) -> dict[str, None]:
    return {name: None for name, is_absent in results.items() if is_absent}


def linear_reference(
    x: Array, w: Array, b: Array | None, *, activation: str, keep_slope: bool = False
) -> Array:
    return finished(jnp.matmul(x, w), b, activation)


def finished(z: Array, b: Array | None, activation: str) -> Array:
    if b is not None:
        # Broadcast in full, the bias would have an unsharded gradient for each row.
        z += jnp.expand_dims(b, range(z.ndim - b.ndim))
    return ACTIVATIONS[activation](z)


def _packed_reference(
    x: Array, packed: Array, b: Array | None, *, n: int, activation: str
) -> Array:
    w = packed.swapaxes(0, 1).reshape(x.size, -1)[:, :n]
    return linear_reference(x, w, b, activation=activation)


def int8_reference(x: Array, w: Array, b: Array | None, *, n: int, activation: str) -> Array:
    return finished(_int8.multiply(x, Int8Weight(w, n)), b, activation)


def _linear_forward(*inputs: Array | None, activation: str, keep_slope: bool) -> Array | None:
    """Only a call that is differentiated writes the activation's slope."""
    if keep_slope or activation == "none":
        return None
    return ops().linear(*inputs, activation=activation, keep_slope=True)


def _linear_vjp(
    inputs: tuple[Array, Array, Array | None],
    outputs: _Activated,
    dy: Array,
    *,
    wanted: Sequence[bool],
    activation: str,
    keep_slope: bool,
) -> Gaps:
    x, w, b = inputs
    for_x, for_w, for_b = wanted
    if activation == "none":
        dz, db = dy, ops().linear_bias_grad(dy, b) if for_b else None
    elif for_b:
        dz, db = ops().linear_activation_grad(dy, outputs.slope, b)
    else:
        dz, db = dy * outputs.slope, None
    dx = ops().linear_input_grad(dz, w) if for_x else None
    dw = _weight_grad(x, dz, w) if for_w else None
    return dx, dw, db


def _weight_grad(x: Array, dz: Array, w: Array) -> Array:
    """The leading axes that share a weight become the rows of one product."""
    batch = dz.shape[:-1]
    shared = [axis for axis in range(len(batch)) if w.shape[axis] == 1]
    own = [axis for axis in range(len(batch)) if axis not in shared]
    count = math.prod(batch[axis] for axis in shared)

    def as_rows(array: Array) -> Array:
        sizes = [array.shape[axis] for axis in own]
        array = array.transpose(*own, *shared, -1)
        array = jnp.broadcast_to(array, (*sizes, *(batch[a] for a in shared), array.shape[-1]))
        return array.reshape(*sizes, count, array.shape[-1])

    # The plain result is quicker for few rows, but needs them all on one device.
    if isinstance(count, int) and count < 512 and jax.device_count() == 1:
        return ops().linear_weight_grad(as_rows(x), as_rows(dz)).reshape(w.shape)
    return ops().linear_weight_grad_sum(as_rows(x), as_rows(dz), w.squeeze(shared)).reshape(w.shape)


def cross_entropy_reference(x: Array, w: Array, labels: Array) -> Array:
    logits = jnp.matmul(x, w, preferred_element_type=_dtypes.compute(x.dtype))
    is_label = jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    is_label = is_label == labels[..., None]
    loss = -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)
    return jnp.where((labels >= 0) & (labels < w.shape[-1]), loss, jnp.nan)


def _cross_entropy_vjp(
    inputs: Arrays, loss: Array, dloss: Array, *, wanted: Sequence[bool]
) -> Gaps:
    _, dx, dw = ops().linear_cross_entropy_grad(*inputs, dloss, for_x=wanted[0], for_w=wanted[1])
    return dx, dw, None


def _attention_shapes(
    q: Item, k: Item, v: Item, *others: Item | None, **_: float
) -> dict[str, None]:
    grids = others[:4] + others[6:]
    if any(own is not None and shared is not None for own, shared in zip(grids[::2], grids[1::2])):
        raise ValueError("attention: give a bias or a mask for each head or for all, not both")
    due = q.shape[0], k.shape[0]
    for grid in grids:
        if grid is not None and any(n not in (1, size) for n, size in zip(grid.shape[-2:], due)):
            raise ValueError(f"attention: a bias or mask of shape {grid.shape} does not fit {due}")
    return _absent(unrounded=q.dtype not in _dtypes.HALVES)


def _attention_forward(
    q: Array, k: Array, v: Array, *others: Array | None, **attrs: float
) -> Arrays | None:
    """Few queries leave the backward kernel's tiles empty, and have few scores for XLA to keep."""
    length, key_length = q.shape[-4], k.shape[-3]
    if not isinstance(length * key_length, int) or (length > 2 and length * key_length > 36):
        return None
    attend: Callable[..., Arrays] = _attention_reference.attend
    results = attend(q, k, v, *others, **attrs)
    batch = results[0].shape[:-4]
    return tuple(jnp.broadcast_to(y, batch + y.shape[-4:]) for y in results)


def _attention_vjp(
    inputs: Gaps,
    outputs: _Attended,
    cotangents: _Attended,
    *,
    wanted: Sequence[bool],
    **attrs: float,
) -> Gaps:
    if cotangents.out is None:
        return (None,) * len(inputs)
    for_bias = bool(wanted[3] or wanted[4])
    out = outputs.out if outputs.unrounded is None else outputs.unrounded
    pull_back = ops().attention_plus_grad if "cap" in attrs else ops().attention_grad
    grads = pull_back(*inputs, out, outputs.normalizer, cotangents.out, for_bias=for_bias, **attrs)
    return (*grads, *[None] * (len(inputs) - len(grads)))
