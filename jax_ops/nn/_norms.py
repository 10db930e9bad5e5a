"""Normalisation along the last axis."""

import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _row_references, _rows


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x**2) + eps) * scale` along the last axis, in the dtype of x.

    `scale` broadcasts against x. Half types are computed in float32, and rounded once.

    Example:
        y = jo.nn.rms_norm(jnp.ones((8, 128)), scale=jnp.full(128, 0.5))
    """
    return _normalise("rms_norm", x, eps, scale=scale)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
) -> jax.Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * scale + bias` along the last axis, in the dtype of x.

    `scale` and `bias` broadcast against x. Half types are computed in float32, and rounded once.

    Example:
        y = jo.nn.layer_norm(jnp.eye(8, 128), scale=jnp.ones(128), bias=jnp.zeros(128))
    """
    return _normalise("layer_norm", x, eps, scale=scale, bias=bias)


def _normalise(op: str, x: ArrayLike, eps: float, **weights: ArrayLike | None) -> jax.Array:
    if not isinstance(eps, numbers.Real):
        raise TypeError(
            f"{op}: eps is a {type(eps).__name__}, but is compiled into the program. "
            "Give a Python number"
        )
    if not float(eps) >= 0:
        raise ValueError(f"{op}: eps is {eps}, but must be 0 or more")
    given = {name: None if w is None else _rows.array(op, name, w) for name, w in weights.items()}
    return _run(op, float(eps), _rows.array(op, "x", x), given)


@jax.jit(static_argnums=(0, 1), inline=True)
def _run(op: str, eps: float, x: jax.Array, given: dict[str, jax.Array | None]) -> jax.Array:
    x = _rows.real_rows(op, "x", x)
    shapes = {name: w.shape for name, w in given.items() if w is not None}
    if _rows.broadcast(op, x=x.shape, **shapes)[-1] != x.shape[-1]:
        raise ValueError(f"{op}: x has rows of length 1, but its weights are longer: {shapes}")

    def weight(name: str, default: float) -> jax.Array:
        w = given[name]
        if w is not None and jnp.iscomplexobj(w):
            raise TypeError(f"{op}: {name} is {w.dtype}, but must be real")
        w = jnp.asarray(default if w is None else w).astype(_dtypes.compute(x.dtype))
        return jnp.broadcast_to(w, ((1,) * (x.ndim - w.ndim) + w.shape)[:-1] + x.shape[-1:])

    weights = [weight(name, value) for name, value in (("scale", 1), ("bias", 0)) if name in given]
    if _rows.needs_xla(x):
        return _row_references.BY_OP[op](x, *weights, eps=eps)
    return _rows.library()[op](x, *weights, eps=eps)
