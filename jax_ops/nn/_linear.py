"""Dense layers: a matrix product fused with what follows it."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _products


def linear(
    x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, activation: str | None = None
) -> jax.Array:
    """`activation(x @ w + b)`, for `x` of shape (..., k), `w` of (k, n) and `b` of (n,).

    `activation` is None, "relu", "gelu" (the tanh form, which is `jax.nn.gelu`'s default),
    "gelu_exact" or "silu".
    """
    names = [name for name in _products.ACTIVATIONS if name != "none"]
    if activation is not None and not (isinstance(activation, str) and activation in names):
        raise ValueError(
            f"linear: activation is {activation!r}, but must be None or one of the strings {names}"
        )
    arrays = promoted("linear", x=x, w=w, **({} if b is None else {"b": b}))
    x, w, b = arrays["x"], arrays["w"], arrays.get("b")
    check_factors("linear", x, w)
    if b is not None and b.shape != w.shape[1:]:
        raise ValueError(f"linear: b has shape {b.shape}, but w makes it {w.shape[1:]}")
    if _prefers_xla(x, w):
        return _plain_linear(x, w, b, activation=activation or "none")
    if activation is None:
        return _products.ops().linear(x, w, b, activation="none", keep_slope=False)
    return _jitted_activated(activation, x, w, b)


def pack_weight(w: jax.Array) -> jax.Array:
    """Lays constant weights out as the kernel reads them, for `packed_linear`. Private.

    That saves each call a pass over the weights, which counts for a few dozen rows at most. Where
    it cannot gain, the result is `w` itself. The layout is fast on this instruction set alone.
    """
    gains = w.dtype == jnp.float32 and min(w.shape) >= 16 and w.size > 1 << 16
    if not gains or _is_partitioned(w) or jax.default_backend() != "cpu":
        return w
    return _products.ops().linear_pack(w)


def packed_linear(
    x: jax.Array,
    packed: jax.Array,
    b: jax.Array | None = None,
    *,
    n: int,
    activation: str | None = None,
) -> jax.Array:
    """`linear` on what `pack_weight` made of weights with `n` columns. Private.

    It has no kernel for its gradient, which is slower than `linear`'s.
    """
    if packed.ndim == 2:
        return linear(x, packed, b, activation=activation)
    return _products.ops().linear_packed(x, packed, b, n=n, activation=activation or "none")


def promoted(op: str, **given: Any) -> dict[str, jax.Array]:
    arrays = {name: _products.as_array(op, name, value) for name, value in given.items()}
    dtype = jnp.result_type(*arrays.values())
    if dtype not in _dtypes.FLOATS:
        found = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise TypeError(f"{op}: {found}. Convert with .astype to float32 or another real float")
    return {name: a if a.dtype == dtype else a.astype(dtype) for name, a in arrays.items()}


def check_factors(op: str, x: jax.Array, w: jax.Array) -> None:
    if x.ndim == 0 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"{op}: x has shape {x.shape} and w has {w.shape}, but they must be (..., k) and "
            "(k, n). For a stack of weights, use jax.vmap"
        )


def _prefers_xla(x: jax.Array, w: jax.Array) -> bool:
    rows, (k, n) = math.prod(x.shape[:-1]), w.shape
    # Tiles are mostly padding where the weights are narrow, and a small product is over before a
    # custom call has paid for itself. Sizes are symbolic under jax.export.
    if all(isinstance(size, int) for size in (rows, k, n)) and (
        min(k, n) < 16 or k * n <= 1 << 12 or (k * n <= 1 << 16 and rows * k * n < 1 << 19)
    ):
        return True
    # XLA's partitioner can split its own product along any axis, and ours only through copies.
    return _is_partitioned(x) or _is_partitioned(w)


def _is_partitioned(array: jax.Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return any(kind == AxisType.Auto and n > 1 for kind, n in zip(mesh.axis_types, mesh.axis_sizes))


_plain_linear = jax.jit(_products.linear_reference, static_argnames="activation", inline=True)


# A saved result is computed whether or not anything reads it, so only a call that is being
# differentiated asks for the activation's slope.
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activated(activation: str, x: jax.Array, w: jax.Array, b: jax.Array | None) -> jax.Array:
    return _products.ops().linear(x, w, b, activation=activation, keep_slope=False)


@partial(_activated.defjvp, symbolic_zeros=True)
def _activated_jvp(activation: str, primals: Any, tangents: Any) -> Any:
    dots = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero | None)}

    def keeping_slope(moved: dict[int, jax.Array]) -> jax.Array:
        arrays = (moved.get(k, primal) for k, primal in enumerate(primals))
        return _products.ops().linear(*arrays, activation=activation, keep_slope=True)

    return jax.jvp(keeping_slope, ({k: primals[k] for k in dots},), (dots,))


_jitted_activated = jax.jit(_activated, static_argnums=0, inline=True)
