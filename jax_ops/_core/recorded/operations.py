"""What each operation of a recorded body computes, in JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A quotient below this has a denominator near overflow, if not a numerator of about 0.
_VANISHING = 2.0**-64
_SERIES_TERMS = 22  # Enough for a Bessel function below 8, in float64.


def _zeta(s: jax.Array, q: jax.Array) -> jax.Array:
    """XLA sums too few terms far below 0, so this reflects as gamma.h does."""
    between_poles = (q < 0) & (q != jnp.floor(q)) & (s == jnp.floor(s)) & (s > 1)
    others = lax.zeta(s, jnp.ceil(q) - q) - lax.zeta(s, 1 - q)
    positive = lax.zeta(s, jnp.where(between_poles, q - jnp.floor(q), q))
    return positive + jnp.where(between_poles, jnp.where(s % 2, -others, others), 0)


def _polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    factor = jnp.where(n % 2, 1, -1) * jnp.round(lax.exp(lax.lgamma(n + 1)))
    return jnp.where((n > 0) & (n == jnp.floor(n)), factor * _zeta(n + 1, x), lax.polygamma(n, x))


def _i_ratio(n: jax.Array, x: jax.Array) -> jax.Array:
    """exp(-|x|) I_n(x) / x^n, for n >= 1. Derivatives of i1e written with it do not cancel at 0."""
    order = n.astype(np.int32)

    def add_term(k: jax.Array, total: jax.Array) -> jax.Array:
        k = (_SERIES_TERMS - k).astype(x.dtype)
        return 1 + total * x * x / (4 * k * (k + n))

    def raise_order(k: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return pair[1], (pair[0] - 2 * k.astype(x.dtype) * pair[1]) / (x * x)

    series = lax.fori_loop(0, _SERIES_TERMS, add_term, jnp.ones_like(x))
    near = series * lax.exp(-lax.abs(x)) / (2**n * jnp.round(lax.exp(lax.lgamma(n + 1))))
    far = lax.fori_loop(1, order, raise_order, (lax.bessel_i0e(x), lax.bessel_i1e(x) / x))[1]
    return jnp.where(lax.abs(x) < 8, near, far)


_UNARY: dict[str, Callable[..., Any]] = {
    "neg": lax.neg,
    "value_of": lax.stop_gradient,
    "abs": lax.abs,
    "sign": lax.sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "trunc": jnp.trunc,
    "round": jnp.round,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "cbrt": lax.cbrt,
    "exp": lax.exp,
    "exp2": jnp.exp2,
    "expm1": lax.expm1,
    "log": lax.log,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "log1p": lax.log1p,
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "asin": lax.asin,
    "acos": lax.acos,
    "atan": lax.atan,
    "sinh": lax.sinh,
    "cosh": lax.cosh,
    "tanh": lax.tanh,
    "asinh": lax.asinh,
    "acosh": lax.acosh,
    "atanh": lax.atanh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0e": lax.bessel_i0e,
    "i1e": lax.bessel_i1e,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "isfinite": lax.is_finite,
    "signbit": jnp.signbit,
    "not": lax.bitwise_not,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "min": lax.min,
    "max": lax.max,
    "copysign": jnp.copysign,
    "hypot": jnp.hypot,
    "pow": lax.pow,
    "atan2": lax.atan2,
    "fmod": lax.rem,
    "polygamma": _polygamma,
    "zeta": _zeta,
    "eq": lax.eq,
    "ne": lax.ne,
    "lt": lax.lt,
    "le": lax.le,
    "gt": lax.gt,
    "ge": lax.ge,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
ARITY = {**dict.fromkeys(_UNARY, 1), **dict.fromkeys(_BINARY, 2), "select": 3}


def _damp(quotient: jax.Array, slope: jax.Array) -> jax.Array:
    """The product, but 0 where a vanishing quotient meets a slope that has overflowed."""
    lost = (lax.abs(quotient) < _VANISHING) & ~lax.is_finite(slope)
    return jnp.where(lost, 0, quotient * slope)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_UNARY,
    **_BINARY,
    "select": jnp.where,
    "damp": _damp,
    "i_ratio": _i_ratio,
}
