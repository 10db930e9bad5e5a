"""C++ bodies of x, y and z, each with an independent reference."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special


def _of_x(f):
    return lambda x, y, z: f(x)


def _of_xy(f):
    return lambda x, y, z: f(x, y)


_UNARY = {
    **{
        name: getattr(jnp, name)
        for name in (
            *("abs", "sign", "floor", "ceil", "trunc", "round", "sqrt", "cbrt"),
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
            *("sin", "cos", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfinv", "i0e", "i1e")},
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "exp_nonpositive": jnp.exp,
    "rsqrt": jax.lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
}
_BINARY = {
    **{name: getattr(jnp, name) for name in ("copysign", "hypot", "pow", "atan2", "fmod")},
    "min": jnp.minimum,
    "max": jnp.maximum,
}


def _mixed(x, y, z):
    total = 0.1 + 2 * x - y / 3 + jnp.maximum(1, z) + 2.0**x + jnp.clip(0.5, x, 3) + 2 * y + 1
    return (total - jnp.exp(0.5) - z) * x / y


def _masks(x, y, z):
    mask = ((x < y) & ~(y >= z)) | ((x > 0) ^ jnp.signbit(z))
    return jnp.where(mask, x, 2) + jnp.where(x <= z, 1, y) + jnp.where(x != y, 3, 4)


REAL = {
    **{name: (f"return jo::{name}(x)", _of_x(f)) for name, f in _UNARY.items()},
    **{name: (f"return jo::{name}(x, y)", _of_xy(f)) for name, f in _BINARY.items()},
    "polygamma": ("return polygamma(2, x)", _of_x(lambda x: special.polygamma(2, x))),
    "zeta": ("return zeta(2.5, x)", _of_x(lambda x: special.zeta(2.5, x))),
    "clamp": ("return clamp(x, y, z)", jnp.clip),
    "fma": ("return fma(x, y, z)", lambda x, y, z: x * y + z),
    "quotient": ("return (x - z) / (y * z)", lambda x, y, z: (x - z) / (y * z)),
    "mixed": (
        "X total = 0, spare; spare = typename X::Scalar(0.1);"
        "total += spare + 2 * x - y / 3.0f + max(1, z) + pow(2.0, x) + clamp(0.5, x, 3);"
        "total += fma(2, y, 1) + -z; total -= exp(X(0.5)); total *= +x; total /= y; return total",
        _mixed,
    ),
    "masks": (
        "typename X::Mask m = (x < y && !(y >= z)) || ((x > 0) ^ signbit(z));"
        "m &= isfinite(x) || isnan(y) || isinf(z); if (!jo::any(m | true)) return 0;"
        "return select(m, x, 2) + select(x <= z, 1, y) + select(x != y, 3, 4)",
        _masks,
    ),
    "guarded_sqrt": ("return select(x > 0, sqrt(x), 0)", None),
    "square": ("return pow(x, 2.0)", None),
    "product": ("return x * y", None),
    "linear": ("X sum = 0; sum += 2 * x; return select(y > 0, sum / y, -x)", None),
}
REAL_FLOAT32 = {"swish": ("return x / (1 + exp(-y * x))", None)}

COMPLEX = {
    **{
        name: (f"return jo::{name}(x)", _of_x(getattr(np, name)))
        for name in (
            *("real", "imag", "conj", "abs", "exp", "log", "sqrt", "expm1", "log1p"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
        )
    },
    "arg": ("return arg(x)", _of_x(np.angle)),
    "pow": ("return pow(x, y)", _of_xy(np.power)),
    "whole_pow": ("return pow(x, 3) + pow(y, -2.0)", lambda x, y, z: x**3 + y**-2),
    "quotient": ("return x / y", _of_xy(np.divide)),
    "mixed": (
        "X w = 2; w *= x * y; w -= real(z) * complex128(0, 0.1); w += X(1, 2) / 4;"
        "return select(x == y || x != x, 1, -w) + imag(z) * complex64(0, 1) * z",
        lambda x, y, z: (
            np.where(x == y, 1, 0.1j * z.real - 2 * x * y - (1 + 2j) / 4) + 1j * z.imag * z
        ),
    ),
}
