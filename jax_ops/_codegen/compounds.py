"""Primitives written in simpler ones. Each function takes a primitive's operands and parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._codegen.graph import Shape

Compound = Callable[..., Any]  # Returns an array or several, as its primitive does.

_WRITTEN_OUT = 16  # Arrays this small are in registers, so a loop over one is better unrolled.


def repeat(count: int, step: Callable[[Array, Any], Any], state: Any, size: int) -> Any:
    """A fori_loop over arrays of `size` elements."""
    return lax.fori_loop(0, count, step, state, unroll=size <= _WRITTEN_OUT and count > 0)


def over_leading(function: Compound, rank: int) -> Compound:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _integer_pow(x: Array, *, y: int) -> Array:
    if y <= 1:
        return x if y == 1 else lax.full_like(x, 1) if y == 0 else 1 / _integer_pow(x, y=-y)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    """Halves go away from zero. The other method is an operation of its own."""
    whole = lax.floor(abs(x))
    return jnp.copysign(jnp.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _widened(function: Compound) -> Compound:
    """Computes a half type in float32, so that only the result is rounded."""
    return lambda *xs, **_: function(*(x.astype(_dtypes.compute(x.dtype)) for x in xs)).astype(
        xs[0].dtype
    )


def _half_turns(x: Array) -> tuple[Array, Array]:
    """x less the nearest integer, which is exact, and -1 to the power of that integer."""
    whole = jnp.round(x)
    return x - whole, jnp.where(whole == 2 * jnp.floor(whole / 2), 1, -1).astype(x.dtype)


def _sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(rest == 0, x * 0, sign * jnp.sin(np.pi * rest))


def _cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(abs(rest) == 0.5, 0, sign * jnp.sin(np.pi * (0.5 - abs(rest))))


def _exp2m1(x: Array) -> Array:
    return jnp.where(abs(x) < 1, jnp.expm1(x * log(2)), jnp.exp2(x) - 1)


def _select_n(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = lax.select(which >= k, case, chosen)
    return chosen


def _population_count(x: Array) -> Array:
    bits, width = x.view(_unsigned(x.dtype)), 1
    while width < 8 * x.dtype.itemsize:
        mask = bits.dtype.type(np.iinfo(bits.dtype).max // (2**width + 1))
        bits, width = (bits & mask) + (bits >> width & mask), 2 * width
    return bits.view(x.dtype)


def _clz(x: Array) -> Array:
    bits = x.view(_unsigned(x.dtype))
    for power in range((8 * x.dtype.itemsize).bit_length() - 1):
        bits |= bits >> 2**power
    return _population_count(~bits).view(x.dtype)


def _mulhi(x: Array, y: Array) -> Array:
    half, unsigned = 4 * x.dtype.itemsize, _unsigned(x.dtype)
    mask = unsigned.type(2**half - 1)
    a, b = x.view(unsigned), y.view(unsigned)
    cross = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    carry = ((a & mask) * (b >> half) + (cross & mask)) >> half
    high = ((a >> half) * (b >> half) + (cross >> half) + carry).view(x.dtype)
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0)


def _bitcast(x: Array, *, new_dtype: np.dtype) -> Array:
    """Between types of different sizes. The low bits come first."""
    source, target = _unsigned(x.dtype), _unsigned(np.dtype(new_dtype))
    narrow, wide = sorted((source, target), key=lambda dtype: dtype.itemsize)
    shifts = jnp.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    bits = x.view(source).astype(wide)
    if wide == source:
        return (bits[..., None] >> shifts).astype(target).view(new_dtype)
    return jnp.bitwise_or.reduce(bits << shifts, axis=-1).view(new_dtype)


def _nextafter(x: Array, toward: Array) -> Array:
    x, toward = jnp.broadcast_arrays(x, toward)
    bits = x.view(_unsigned(x.dtype))
    moved = jnp.where((x < toward) == (x > 0), bits + 1, bits - 1)
    least = jnp.copysign(jnp.zeros_like(x), toward).view(bits.dtype) + 1
    stepped = jnp.where(x == 0, least, moved).view(x.dtype)
    return jnp.where(
        jnp.isnan(x) | jnp.isnan(toward), jnp.nan, jnp.where(x == toward, toward, stepped)
    )


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info, bits = jnp.finfo(x.dtype), x.view(_unsigned(x.dtype))
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return x  # As a checkpoint asks for what it keeps. A half type stays in float32 meanwhile.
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


def ordered(x: Array) -> Array:
    """Integers in the total order of floats, from -NaN to NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sorting_order(keys: Sequence[Array]) -> Array:
    """Of vectors, by a bitonic network, so that every item makes the same comparisons."""
    size = len(keys[0])
    places = jnp.arange(size, dtype=np.int32)
    # Each pass compares every place with its own XOR a mask. One past the end is taken as largest.
    masks = [
        2**level - 1 if step == level else 2 ** (step - 1)
        for level in range(1, (size - 1).bit_length() + 1)
        for step in range(level, 0, -1)
    ]

    def exchange(k: Array, columns: list[Array]) -> list[Array]:
        other = places ^ jnp.asarray(masks, np.int32)[k]
        other = jnp.where(other < size, other, places)
        low, high = jnp.minimum(places, other), jnp.maximum(places, other)
        swaps = jnp.zeros(size, bool)
        for column in reversed(columns):
            swaps = (column[high] < column[low]) | ((column[high] == column[low]) & swaps)
        return [jnp.where(swaps, column[other], column) for column in columns]

    # The place, as the last key, makes the sort stable.
    return repeat(len(masks), exchange, [*keys, places], size)[-1] if masks else places


def _sorted_by(keys: Sequence[Array], arrays: Sequence[Array], axis: int) -> list[Array]:
    def sort_vectors(keys: list[Array], arrays: list[Array]) -> list[Array]:
        order = _sorting_order(keys)
        return [array[order] for array in arrays]

    if arrays[0].size == 0:
        return list(arrays)
    rows = [[jnp.moveaxis(x, axis, -1) for x in group] for group in (keys, arrays)]
    return [jnp.moveaxis(y, -1, axis) for y in over_leading(sort_vectors, keys[0].ndim - 1)(*rows)]


def _sort(*arrays: Array, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    def canonical(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return ordered(jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, x)))

    parts = [
        p for x in arrays[:num_keys] for p in ((x.real, x.imag) if x.dtype.kind == "c" else [x])
    ]
    return _sorted_by([canonical(part) for part in parts], arrays, dimension)


def _top_k(x: Array, *, k: int, axis: int, **_: object) -> list[Array]:
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return [
        lax.slice_in_dim(y, 0, k, 1, axis) for y in _sorted_by([~ordered(x)], [x, places], axis)
    ]


def _arg_extreme(extreme: Compound, x: Array, *, axes: Shape, index_dtype: np.dtype) -> Array:
    (axis,) = axes
    is_it = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(is_it, places, x.shape[axis] - 1).min(axis).astype(index_dtype)


def _cumulative(combine: Compound, x: Array, *, axis: int, reverse: bool) -> Array:
    if x.size == 0:
        return x
    # In float32, so that the running total is not rounded to a half type at each step.
    rows = jnp.moveaxis(x, axis, 0).astype(_dtypes.compute(x.dtype))

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        is_first, total = state
        total = jnp.where(is_first, row, combine(total, row))
        return (jnp.zeros((), bool), total), total

    start = jnp.ones((), bool), jnp.zeros_like(rows[0])
    totals = lax.scan(step, start, rows, reverse=reverse, unroll=x.size <= _WRITTEN_OUT)[1]
    return jnp.moveaxis(totals, 0, axis).astype(x.dtype)


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    """In blocks, as a long sum is, to keep the rounding error small."""
    size, block = x.shape[axis], 256
    if size <= 4 * block or not _dtypes.is_inexact(x.dtype):
        return _cumulative(lax.add, x, axis=axis, reverse=reverse)
    rows = jnp.moveaxis(x, axis, 0).astype(_dtypes.compute(x.dtype))[:: -1 if reverse else 1]
    blocks = jnp.pad(rows, [(0, -size % block)] + [(0, 0)] * (x.ndim - 1))
    within = lax.cumsum(blocks.reshape(-1, block, *rows.shape[1:]), 1)
    before = jnp.concatenate([jnp.zeros_like(within[:1, -1]), lax.cumsum(within[:-1, -1])])
    totals = (within + before[:, None]).reshape(blocks.shape)[:size][:: -1 if reverse else 1]
    return jnp.moveaxis(totals, 0, axis).astype(x.dtype)


def fold(combine: Compound, arrays: Sequence[Array], starts: Sequence[Array], axes: Shape) -> Any:
    """Reduces with a function of scalars: the totals, and then the next elements."""
    kept = [size for axis, size in enumerate(arrays[0].shape) if axis not in axes]
    count = prod(arrays[0].shape[axis] for axis in axes)
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(count, *kept) for x in arrays]
    step = over_leading(combine, len(kept))
    totals = [jnp.broadcast_to(start, kept) for start in starts]
    return lax.scan(lambda totals, row: (list(step(*totals, *row)), None), totals, rows)[0]


def _reduce(*operands: Array, jaxpr: _jax.Jaxpr, dimensions: Shape, **_: object) -> list[Array]:
    count = len(operands) // 2
    return fold(as_function(jaxpr), operands[:count], operands[count:], dimensions)


def as_function(jaxpr: _jax.Jaxpr) -> Callable[..., list[Array]]:
    return partial(jax.core.eval_jaxpr, *jaxprs.unpack(jaxpr))


def _tile(x: Array, *, reps: Shape) -> Array:
    spaced = jnp.expand_dims(x, range(0, 2 * x.ndim, 2))
    copies = jnp.broadcast_to(spaced, [n for pair in zip(reps, x.shape) for n in pair])
    return copies.reshape([count * size for count, size in zip(reps, x.shape)])


COMPOUNDS: dict[str, Compound] = {
    "acospi": _widened(lambda x: lax.acos(x) / np.pi),
    "asinpi": _widened(lambda x: lax.asin(x) / np.pi),
    "atan2pi": _widened(lambda y, x: lax.atan2(y, x) / np.pi),
    "atanpi": _widened(lambda x: lax.atan(x) / np.pi),
    "cospi": _widened(_cospi),
    "exp2m1": _widened(_exp2m1),
    "log2p1": _widened(lambda x: lax.log1p(x) / log(2)),
    "sinpi": _widened(_sinpi),
    "tanpi": _widened(lambda x: _sinpi(x) / _cospi(x)),
    "argmax": partial(_arg_extreme, jnp.max),
    "argmin": partial(_arg_extreme, jnp.min),
    "bitcast_convert_type": _bitcast,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "clz": _clz,
    "cumlogsumexp": partial(_cumulative, jnp.logaddexp),
    "cummax": partial(_cumulative, lax.max),
    "cummin": partial(_cumulative, lax.min),
    "cumprod": partial(_cumulative, lax.mul),
    "cumsum": _cumsum,
    "eq_to": lambda x, y: ordered(x) == ordered(y),
    "integer_pow": _integer_pow,
    "le_to": lambda x, y: ordered(x) <= ordered(y),
    "lt_to": lambda x, y: ordered(x) < ordered(y),
    "mulhi": _mulhi,
    "nextafter": _nextafter,
    "population_count": _population_count,
    "reduce": _reduce,
    "reduce_precision": _reduce_precision,
    "round": _round,
    "select_n": _select_n,
    "sort": _sort,
    "square": lambda x: x * x,
    "tile": _tile,
    "top_k": _top_k,
}
