"""Dense layers: a matrix product fused with what follows it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core.derivatives.passes import Pass, Switch
from jax_ops.nn import _products
from jax_ops.nn._int8 import Int8Weight
from jax_ops.nn._products import Item


def linear(
    x: ArrayLike,
    w: ArrayLike | Int8Weight,
    b: ArrayLike | None = None,
    *,
    activation: str | None = None,
    packed: Array | None = None,
    transposed: bool = False,
) -> Array:
    """`activation(x @ w + b)`, for `x` of shape (..., k), `w` of (k, n) and `b` of (n,).

    `activation` is None, "relu", "gelu" (the tanh form, which is `jax.nn.gelu`'s default),
    "gelu_exact" or "silu". `w` may be an `Int8Weight`.

    Two options speed up inference on a few rows, and change no result or derivative.
    `packed=pack_weight(w)` saves a pass over constant weights. `transposed=True` takes `w` of shape
    (n, k), such as an embedding table, and computes `x @ w.T` without copying it.

    Example:
        y = jo.nn.linear(jnp.ones((8, 64)), jnp.ones((64, 256)), activation="gelu")
    """
    names = [name for name in _products.ACTIVATIONS if name != "none"]
    if activation is not None and not (isinstance(activation, str) and activation in names):
        raise ValueError(
            f"linear: activation is {activation!r}, but must be None or one of the strings {names}"
        )
    name, bias = activation or "none", {} if b is None else {"b": b}
    if isinstance(w, Int8Weight):
        if packed is not None or transposed:
            raise ValueError("linear: an Int8Weight has its layout. Give no packed or transposed")
        return _int8(promoted("linear", x=x, **bias), w, name)
    arrays = promoted("linear", x=x, w=w, **bias)
    x, w, b = arrays["x"], arrays["w"], arrays.get("b")
    _check_layer(x, Item(w.shape[::-1], w.dtype) if transposed else w, b)
    if transposed:
        if packed is not None:
            raise ValueError("linear: give packed or transposed, not both. Pack w.T instead")
        return _transposed(x, w, b, name)
    if packed is None or (packed.ndim, packed.dtype) != (3, w.dtype):
        return _linear(x, w, b, name)
    panels, depth, width = packed.shape
    if depth != w.shape[0] or not 0 <= panels * width - w.shape[1] < width:
        raise ValueError(
            f"linear: packed has shape {packed.shape}, so is not pack_weight(w) for w of {w.shape}"
        )
    return _packed(x, w, packed, b, name)


def _check_layer(x: Array, w: Array | Item, b: Array | None) -> None:
    check_factors("linear", x, w)
    if b is not None and b.shape != w.shape[1:]:
        raise ValueError(f"linear: b has shape {b.shape}, but w makes it {w.shape[1:]}")


def _int8(arrays: dict[str, Array], w: Int8Weight, activation: str) -> Array:
    dtype = arrays["x"].dtype
    wide = {name: array.astype(_dtypes.compute(dtype)) for name, array in arrays.items()}
    x, b = wide["x"], wide.get("b")
    _check_layer(x, Item(w.shape, dtype), b)
    layer = _products.ops().linear_int8 if x.dtype == jnp.float32 else _products.int8_reference
    return layer(x, w.panels, b, n=w.width, activation=activation).astype(dtype)


def _linear(x: Array, w: Array, b: Array | None, activation: str) -> Array:
    if _prefers_xla(x, w):
        return _plain_linear(x, w, b, activation=activation)
    return _products.ops().linear(x, w, b, activation=activation, keep_slope=False)


@jax.jit(static_argnums=4, inline=True)
def _packed(x: Array, w: Array, packed: Array, b: Array | None, activation: str) -> Array:
    def fast(x: Array, w: Array, packed: Array, b: Array | None = None) -> list[Array]:
        return [_products.ops().linear_packed(x, packed, b, n=w.shape[1], activation=activation)]

    def plain(x: Array, w: Array, packed: Array, b: Array | None = None) -> list[Array]:
        return [_linear(x, w, b, activation)]

    return Switch("linear", fast, lambda _: Pass(plain))(*jax.tree.leaves((x, w, packed, b)))[0]


@jax.jit(static_argnums=3, inline=True)
def _transposed(x: Array, w: Array, b: Array | None, activation: str) -> Array:
    def in_place(x: Array, w: Array, b: Array | None = None) -> list[Array]:
        return [_products.finished(_products.ops().linear_input_grad(x, w), b, activation)]

    def plain(x: Array, w: Array, b: Array | None = None) -> list[Array]:
        return [_linear(x, w.T, b, activation)]

    # The kernel would gather a `w` that a mesh splits.
    if any(jax.typeof(array).sharding.mesh.size > 1 for array in (x, w)):
        return plain(x, w, b)[0]
    fast = partial(jax.lax.platform_dependent, cpu=in_place, default=plain)
    return Switch("linear", fast, lambda _: Pass(plain))(*jax.tree.leaves((x, w, b)))[0]


def pack_weight(w: ArrayLike) -> Array:
    """Lays constant weights out as the kernel reads them, for the `packed` of `linear`.

    That saves each call a pass over the weights, which counts for a few dozen rows at most. Where
    it cannot gain, the result is `w` itself. The layout is fast on this instruction set alone.

    Example:
        w = jnp.ones((512, 512))
        y = jo.nn.linear(jnp.ones((4, 512)), w, packed=jo.nn.pack_weight(w))
    """
    w = _products.as_array("pack_weight", "w", w)
    if w.ndim != 2:
        raise ValueError(f"pack_weight: w has shape {w.shape}, but must be (k, n)")
    gains = w.dtype == jnp.float32 and min(w.shape) >= 16 and w.size > 1 << 16
    if not gains or _is_partitioned(w) or jax.default_backend() != "cpu":
        return w
    return _products.ops().linear_pack(w)


def promoted(op: str, **given: ArrayLike) -> dict[str, Array]:
    arrays = {name: _products.as_array(op, name, value) for name, value in given.items()}
    dtype = jnp.result_type(*arrays.values())
    if dtype not in _dtypes.FLOATS:
        found = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise TypeError(f"{op}: {found}. Convert with .astype to float32 or another real float")
    return {name: a if a.dtype == dtype else a.astype(dtype) for name, a in arrays.items()}


def check_factors(op: str, x: Array, w: Array | Item) -> None:
    if x.ndim == 0 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"{op}: x has shape {x.shape} and w has {w.shape}, but they must be (..., k) and "
            "(k, n). For a stack of weights, use jax.vmap"
        )


def _prefers_xla(x: Array, w: Array) -> bool:
    rows, (k, n) = math.prod(x.shape[:-1]), w.shape
    # Tiles are mostly padding where the weights are narrow, and a small product is over before a
    # custom call has paid for itself. Sizes are symbolic under jax.export.
    if all(isinstance(size, int) for size in (rows, k, n)) and (
        min(k, n) < 16 or k * n <= 1 << 12 or (k * n <= 1 << 16 and rows * k * n < 1 << 19)
    ):
        return True
    # XLA's partitioner can split its own product along any axis, and ours only through copies.
    return _is_partitioned(x) or _is_partitioned(w)


def _is_partitioned(array: Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return any(kind == AxisType.Auto and n > 1 for kind, n in zip(mesh.axis_types, mesh.axis_sizes))


_plain_linear = jax.jit(_products.linear_reference, static_argnames="activation", inline=True)
