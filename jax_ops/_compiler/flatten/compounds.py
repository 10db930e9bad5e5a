"""Primitives written in simpler ones. Each function takes a primitive's operands and parameters."""

from collections.abc import Callable
from math import log
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.tensor.flow import Shape

Compound = Callable[..., Any]  # Returns an array or several, as its primitive does.


def repeat(count: int, step: Callable[[Array, Any], Any], state: Any, size: int) -> Any:
    """A fori_loop over arrays of `size` elements. Over those in registers, it is unrolled."""
    return lax.fori_loop(
        0, count, step, state, unroll=size <= thresholds.IN_REGISTERS and count > 0
    )


def over_leading(function: Compound, rank: int) -> Compound:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def integer_pow(x: Array, *, y: int) -> Array:
    if y <= 1:
        return x if y == 1 else lax.full_like(x, 1) if y == 0 else 1 / integer_pow(x, y=-y)
    root = integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def round_away(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    """Halves go away from zero. The other method is an operation of its own."""
    whole = lax.floor(abs(x))
    return jnp.copysign(jnp.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def widened(function: Compound) -> Compound:
    """Computes a half type in float32, so that only the result is rounded."""
    return lambda *xs, **_: function(*(x.astype(_dtypes.compute(x.dtype)) for x in xs)).astype(
        xs[0].dtype
    )


def _half_turns(x: Array) -> tuple[Array, Array]:
    """x less the nearest integer, which is exact, and -1 to the power of that integer."""
    whole = jnp.round(x)
    return x - whole, jnp.where(whole == 2 * jnp.floor(whole / 2), 1, -1).astype(x.dtype)


def sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(rest == 0, x * 0, sign * jnp.sin(np.pi * rest))


def cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(abs(rest) == 0.5, 0, sign * jnp.sin(np.pi * (0.5 - abs(rest))))


def exp2m1(x: Array) -> Array:
    return jnp.where(abs(x) < 1, jnp.expm1(x * log(2)), jnp.exp2(x) - 1)


def select_n(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = lax.select(which >= k, case, chosen)
    return chosen


def population_count(x: Array) -> Array:
    bits, width = x.view(_unsigned(x.dtype)), 1
    while width < 8 * x.dtype.itemsize:
        mask = bits.dtype.type(np.iinfo(bits.dtype).max // (2**width + 1))
        bits, width = (bits & mask) + (bits >> width & mask), 2 * width
    return bits.view(x.dtype)


def clz(x: Array) -> Array:
    bits = x.view(_unsigned(x.dtype))
    for power in range((8 * x.dtype.itemsize).bit_length() - 1):
        bits |= bits >> 2**power
    return population_count(~bits).view(x.dtype)


def mulhi(x: Array, y: Array) -> Array:
    half, unsigned = 4 * x.dtype.itemsize, _unsigned(x.dtype)
    mask = unsigned.type(2**half - 1)
    a, b = x.view(unsigned), y.view(unsigned)
    cross = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    carry = ((a & mask) * (b >> half) + (cross & mask)) >> half
    high = ((a >> half) * (b >> half) + (cross >> half) + carry).view(x.dtype)
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0)


def bitcast(x: Array, *, new_dtype: np.dtype) -> Array:
    """Between types of different sizes. The low bits come first."""
    source, target = _unsigned(x.dtype), _unsigned(np.dtype(new_dtype))
    narrow, wide = sorted((source, target), key=lambda dtype: dtype.itemsize)
    shifts = jnp.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    bits = x.view(source).astype(wide)
    if wide == source:
        return (bits[..., None] >> shifts).astype(target).view(new_dtype)
    return jnp.bitwise_or.reduce(bits << shifts, axis=-1).view(new_dtype)


def nextafter(x: Array, toward: Array) -> Array:
    x, toward = jnp.broadcast_arrays(x, toward)
    bits = x.view(_unsigned(x.dtype))
    moved = jnp.where((x < toward) == (x > 0), bits + 1, bits - 1)
    least = jnp.copysign(jnp.zeros_like(x), toward).view(bits.dtype) + 1
    stepped = jnp.where(x == 0, least, moved).view(x.dtype)
    return jnp.where(
        jnp.isnan(x) | jnp.isnan(toward), jnp.nan, jnp.where(x == toward, toward, stepped)
    )


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Even where it drops no bits, it rounds a half type that was computed in float32."""
    info, bits = jnp.finfo(x.dtype), x.view(_unsigned(x.dtype))
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return lax.optimization_barrier(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits += (bits >> dropped & 1) + bits.dtype.type(2 ** (dropped - 1) - 1)
        bits = bits >> dropped << dropped
    y = bits.view(x.dtype)
    if exponent_bits < info.nexp:
        top = 2 ** (exponent_bits - 1)
        y = jnp.where(
            abs(y) >= 2.0**top, y * jnp.inf, jnp.where(abs(y) < 2.0 ** (2 - top), y * 0, y)
        )
    return jnp.where(jnp.isnan(x), x, y)


def tile(x: Array, *, reps: Shape) -> Array:
    spaced = jnp.expand_dims(x, range(0, 2 * x.ndim, 2))
    copies = jnp.broadcast_to(spaced, [n for pair in zip(reps, x.shape) for n in pair])
    return copies.reshape([count * size for count, size in zip(reps, x.shape)])
