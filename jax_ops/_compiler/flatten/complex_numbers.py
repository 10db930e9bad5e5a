"""Primitives on complex numbers, written in real ones.

What is linear, or only moves elements, works on the two parts alone, and is not here. Nor is what
operations.py takes from complex.h.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._compiler.flatten.compounds import Compound
from jax_ops._compiler.flatten.scans import fold


def product(multiply: Callable[[Array, Array], Array], z: Array, w: Array) -> Array:
    real = multiply(z.real, w.real) - multiply(z.imag, w.imag)
    return lax.complex(real, multiply(z.real, w.imag) + multiply(z.imag, w.real))


def dot(
    z: Array, w: Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: object
) -> Array:
    dtype = params["preferred_element_type"] or jnp.result_type(z, w)
    z, w = (x.astype(dtype) for x in (z, w))  # type: ignore[arg-type]
    return product(lambda x, y: lax.dot_general(x, y, dimension_numbers), z, w)


def convert(x: Array, *, new_dtype: np.dtype, **_: object) -> Array:
    if new_dtype.kind != "c":
        return x != 0 if new_dtype.kind == "b" else x.real.astype(new_dtype)
    part = np.finfo(new_dtype).dtype
    return lax.complex(x.real.astype(part), x.imag.astype(part))


def is_less(z: Array, w: Array) -> Array:
    return jnp.where(z.real == w.real, z.imag < w.imag, z.real < w.real)


def unit(z: Array) -> Array:
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


def expm1(z: Array, **_: object) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2
    return lax.complex(real, jnp.where(z.imag == 0, z.imag, jnp.exp(z.real) * jnp.sin(z.imag)))


def log1p(z: Array, **_: object) -> Array:
    x, y, far = z.real, z.imag, jnp.log(1 + z)
    return lax.complex(
        jnp.where(abs(z) < 0.5, jnp.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag
    )


def times_i(z: Array, sign: int = 1) -> Array:
    return lax.complex(-sign * z.imag, sign * z.real)


def _root(z: Array, sign: int, by: int) -> Array:
    """sqrt(sign * z + by). As in XLA, a z on the real axis counts as just above it."""
    root = jnp.sqrt(lax.complex(sign * z.real + by, abs(z.imag)))
    return lax.complex(root.real, jnp.where(z.imag < 0, -sign, sign) * root.imag)


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions".
def asin(z: Array, **_: object) -> Array:
    a, b = _root(z, -1, 1), _root(z, 1, 1)
    return lax.complex(jnp.arctan2(z.real, (a * b).real), jnp.arcsinh((a.conj() * b).imag))


def acos(z: Array, **_: object) -> Array:
    a, b = _root(z, -1, 1), _root(z, 1, 1)
    return lax.complex(2 * jnp.arctan2(a.real, b.real), jnp.arcsinh((b.conj() * a).imag))


def acosh(z: Array) -> Array:
    a, b = _root(z, 1, -1), _root(z, 1, 1)
    return lax.complex(jnp.arcsinh((a.conj() * b).real), 2 * jnp.arctan2(a.imag, b.real))


def atanh(z: Array) -> Array:
    x, y = abs(z.real), z.imag
    real = jnp.log1p(4 * x / ((1 - x) ** 2 + y * y)) / 4
    return lax.complex(
        jnp.copysign(real, z.real), jnp.arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2
    )


def reduction(combine: Compound, start: complex) -> Compound:
    def reduce(z: Array, *, axes: tuple[int, ...], **_: object) -> Array:
        return fold(lambda a, b: [combine(a, b)], [z], [jnp.asarray(start, z.dtype)], axes)[0]

    return reduce
