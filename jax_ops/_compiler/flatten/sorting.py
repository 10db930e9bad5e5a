"""Sorts and searches, written in simpler primitives."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.compounds import Compound, over_leading, repeat
from jax_ops._compiler.tensor.flow import Shape


def ordered(x: Array) -> Array:
    """Integers in the total order of floats, from -NaN to NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _masks(size: int) -> list[int]:
    """Each pass of a bitonic network compares every place with its own XOR a mask."""
    return [
        2**level - 1 if step == level else 2 ** (step - 1)
        for level in range(1, (size - 1).bit_length() + 1)
        for step in range(level, 0, -1)
    ]


def sorting_order(keys: Sequence[Array]) -> Array:
    """Of vectors, by a network, so that every item makes the same comparisons."""
    return (_order_in_rows if len(keys[0]) >= thresholds.LONG_SORT else order_in_place)(keys)


def order_in_place(keys: Sequence[Array]) -> Array:
    """A place past the end is taken as largest."""
    size = len(keys[0])
    places, masks = jnp.arange(size, dtype=np.int32), _masks(size)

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


def _order_in_rows(keys: Sequence[Array]) -> Array:
    """The network's places run down the columns of a matrix, so most passes compare whole rows."""
    size, width = len(keys[0]), thresholds.SORTED_COLUMNS
    height = (1 << (size - 1).bit_length()) // width
    rows, lanes = jnp.arange(height, dtype=np.int32), jnp.arange(width, dtype=np.int32)
    masks = _masks(size)

    def matrix(key: Array) -> Array:
        largest = key.dtype.type(True if key.dtype == bool else np.iinfo(key.dtype).max)
        return jnp.pad(key, (0, height * width - size), constant_values=largest).reshape(-1, width)

    def exchange(columns: list[Array], others: list[Array], is_low: Array) -> list[Array]:
        is_less = others[-1] < columns[-1]
        for other, column in zip(others[-2::-1], columns[-2::-1]):
            is_less = (other < column) | ((other == column) & is_less)
        return [jnp.where(is_less == is_low, *pair) for pair in zip(others, columns)]

    def within_columns(mask: Array, columns: list[Array]) -> list[Array]:
        others = [_taken(column, rows ^ mask) for column in columns]
        return exchange(columns, others, (rows < rows ^ mask)[:, None])

    def across_columns(mask: Array, columns: list[Array]) -> list[Array]:
        across = lanes ^ mask // height
        places = (rows ^ mask % height)[:, None] * width + across
        return exchange(columns, [_taken(x.ravel(), places) for x in columns], lanes < across)

    def step(k: Array, columns: list[Array]) -> list[Array]:
        mask = jnp.asarray(masks, np.int32)[k]
        return lax.cond(mask < height, within_columns, across_columns, mask, columns)

    start = [*map(matrix, keys), rows[:, None] * width + lanes]
    return lax.fori_loop(0, len(masks), step, start)[-1].T.ravel()[:size]


def _taken(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sorted_by(
    keys: Sequence[Array], arrays: Sequence[Array], axis: int, order_of: Compound
) -> list[Array]:
    def sort_vectors(keys: list[Array], arrays: list[Array]) -> list[Array]:
        order = order_of(keys)
        return [array[order] for array in arrays]

    if arrays[0].size == 0:
        return list(arrays)
    rows = [[jnp.moveaxis(x, axis, -1) for x in group] for group in (keys, arrays)]
    return [jnp.moveaxis(y, -1, axis) for y in over_leading(sort_vectors, keys[0].ndim - 1)(*rows)]


def sort(
    *arrays: Array, dimension: int, num_keys: int, order_of: Compound = sorting_order, **_: object
) -> list[Array]:
    def canonical(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return ordered(jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, x)))

    parts = [
        p for x in arrays[:num_keys] for p in ((x.real, x.imag) if x.dtype.kind == "c" else [x])
    ]
    return sorted_by([canonical(part) for part in parts], arrays, dimension, order_of)


def top_k(x: Array, *, k: int, axis: int, **_: object) -> list[Array]:
    if x.size == 0 or x.dtype == bool or not 0 < thresholds.SORTED_SHARE * k < x.shape[axis]:
        return top_by_sorting(x, k=k, axis=axis)
    rows = jnp.moveaxis(x, axis, -1)
    places = over_leading(partial(_largest, count=k), x.ndim - 1)(ordered(rows))
    return [
        jnp.moveaxis(y, -1, axis)
        for y in (jnp.take_along_axis(rows, places, -1, mode="clip"), places)
    ]


def _largest(keys: Array, count: int) -> Array:
    """Their places. Each block keeps its best, and a round searches those and then one block."""
    size, least = len(keys), keys.dtype.type(np.iinfo(keys.dtype).min)
    width = 1 << max(size.bit_length() // 2, 3)
    blocks = jnp.pad(keys, (0, -size % width), constant_values=least).reshape(-1, width)
    within = jnp.arange(width, dtype=np.int32)

    def best(keys: Array, places: Array) -> tuple[Array, Array]:
        top = keys.max(-1)
        return top, jnp.where(keys == top[..., None], places, size).min(-1)

    def take(bests: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        key, place = best(*bests)
        block, places = blocks[place // width], place // width * width + within
        is_left = (block < key) | ((block == key) & (places > place))
        key, following = best(jnp.where(is_left, block, least), jnp.where(is_left, places, size))
        return (
            bests[0].at[place // width].set(key),
            bests[1].at[place // width].set(following),
        ), place

    starts = width * jnp.arange(len(blocks), dtype=np.int32)
    return lax.scan(take, best(blocks, starts[:, None] + within), length=count)[1]


def top_by_sorting(
    x: Array, *, k: int, axis: int, order_of: Compound = sorting_order, **_: object
) -> list[Array]:
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    both = sorted_by([~ordered(x)], [x, places], axis, order_of)
    return [lax.slice_in_dim(y, 0, k, 1, axis) for y in both]


def arg_extreme(extreme: Compound, x: Array, *, axes: Shape, index_dtype: np.dtype) -> Array:
    (axis,) = axes
    is_it = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(is_it, places, x.shape[axis] - 1).min(axis).astype(index_dtype)
