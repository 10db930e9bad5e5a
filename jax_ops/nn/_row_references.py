"""The row ops in plain JAX, along the last axis. Half types are computed in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._base import _dtypes

_WIDEST = 2.0**16


def _widened(x: Array) -> Array:
    return x.astype(_dtypes.compute(x.dtype))


def is_split(x: Array, axes: int = 1) -> bool:
    """Whether the type of x says that one of its last axes is sharded."""
    return any(entry is not None for entry in tuple(jax.typeof(x).sharding.spec)[-axes:])


def _unit(spread: Array) -> Array:
    """A factor that keeps the squares of a row's deviations in range. It is 1 for usual rows."""
    return _WIDEST / jnp.clip(spread, _WIDEST, jnp.finfo(spread.dtype).max)


def _normalised(scaled: Array, unit: Array, eps: float) -> Array:
    return scaled * jax.lax.rsqrt(jnp.mean(scaled * scaled, -1, keepdims=True) + eps * unit * unit)


def rms_norm(x: Array, scale: Array, *, eps: float) -> Array:
    wide = _widened(x)
    unit = _unit(jnp.abs(jax.lax.stop_gradient(wide)).max(-1, keepdims=True, initial=0))
    return (_normalised(wide * unit, unit, eps) * scale).astype(x.dtype)


def layer_norm(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    wide = _widened(x)
    low = jax.lax.stop_gradient(wide).min(-1, keepdims=True, initial=jnp.inf)
    high = jax.lax.stop_gradient(wide).max(-1, keepdims=True, initial=-jnp.inf)
    # The point of the row's range that is nearest to 0. Taking it off removes a large mean
    # exactly, and cannot overflow.
    origin = jnp.clip(0, low, high)
    unit = _unit(jnp.maximum(high - origin, origin - low))
    scaled = (wide - origin) * unit
    deviation = scaled - jnp.mean(scaled, -1, keepdims=True)
    return (_normalised(deviation, unit, eps) * scale + bias).astype(x.dtype)


def softmax(x: Array, where: Array | None) -> Array:
    return jax.nn.softmax(_widened(x), where=where).astype(x.dtype)


def softmax_grad(y: Array, where: Array | None, dy: Array) -> Array:
    p, given = _widened(y), _widened(dy if where is None else jnp.where(where, dy, 0))
    return (p * (given - jnp.sum(p * given, -1, keepdims=True))).astype(y.dtype)


def log_softmax(x: Array, where: Array | None) -> Array:
    return jax.nn.log_softmax(_widened(x), where=where).astype(x.dtype)


def softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    size, labels = logits.shape[-1], labels[..., None]
    is_class = (labels >= 0) & (labels < size)
    # A padded row's logits may be anything, and a cotangent of 0 would keep their NaN.
    wide = _widened(logits)
    wide = jnp.where(is_class, wide, jax.lax.stop_gradient(wide))
    peak = jax.lax.stop_gradient(jnp.max(wide, -1, keepdims=True))
    if is_split(logits):
        classes = jnp.arange(size).reshape((1,) * (labels.ndim - 1) + (size,))
        chosen = jnp.sum(jnp.where(classes == labels, wide, 0), -1, keepdims=True)
    else:
        chosen = jnp.take_along_axis(wide, labels, -1, mode="clip")
    loss = (peak - chosen) + jnp.log(jnp.sum(jnp.exp(wide - peak), -1, keepdims=True))
    return jnp.where(is_class, loss, jnp.nan)[..., 0]


def gelu_tanh(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jax.nn.gelu(x)
    # The tanh is 1 or -1 long before the bound. Far beyond it, the cubic's slope would overflow.
    wide = _widened(x)
    is_far = jnp.abs(wide) > 100
    near = jax.nn.gelu(jnp.where(is_far, 0, wide))
    return jnp.where(is_far, jnp.maximum(wide, 0), near).astype(x.dtype)


def gelu_erf(x: Array) -> Array:
    return jax.nn.gelu(_widened(x), approximate=False).astype(x.dtype)


def _pullback(function: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, dy: jax.vjp(function, x)[1](dy)[0]


BY_OP: dict[str, Callable[..., Array]] = {
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "softmax": softmax,
    "softmax_grad": softmax_grad,
    "log_softmax": log_softmax,
    "softmax_cross_entropy": softmax_cross_entropy,
    "gelu_tanh": gelu_tanh,
    "gelu_tanh_grad": _pullback(gelu_tanh),
    "gelu_erf": gelu_erf,
    "gelu_erf_grad": _pullback(gelu_erf),
}
