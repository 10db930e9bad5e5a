"""Factorisations and solves of matrices that are too large for registers, a panel of rows at a
time.

What earlier panels contribute to one is a single product, which gets a tile of registers. Each
panel has shapes of its own, so no work is spent on the triangle of zeros.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten import linear_algebra
from jax_ops._compiler.flatten.linear_algebra import State, row_of


def _panels(size: int) -> list[tuple[int, int]]:
    width = 1 if size <= thresholds.WRITTEN_OUT_ROWS else 1 << max(size.bit_length() // 2, 2)
    return [(first, min(first + width, size)) for first in range(0, size, width)]


def _with_row(x: Array, row: Array, k: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, k, 0, allow_negative_indices=False)


def _count(steps: int, step: linear_algebra.Step, state: linear_algebra.T) -> linear_algebra.T:
    return lax.fori_loop(np.int32(0), np.int32(steps), step, state, unroll=steps == 1)


def cholesky(a: Array) -> Array:
    if a.size <= thresholds.IN_REGISTERS:
        return linear_algebra.cholesky(a)
    # Its rows are the factor's columns.
    upper, is_definite = jnp.zeros_like(a), jnp.ones((), bool)
    for first, end in _panels(len(a)):
        panel = a.T[first:end, first:] - upper[:first, first:end].conj().T @ upper[:first, first:]
        done, is_definite = _cholesky_panel(panel, is_definite)
        upper = lax.dynamic_update_slice(upper, done, (first, first))
    return jnp.where(is_definite, upper.T, jnp.nan)


def _cholesky_panel(panel: Array, is_definite: Array) -> tuple[Array, Array]:
    places = jnp.arange(panel.shape[1], dtype=np.int32)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, is_definite = state
        row = row_of(panel, k) - (row_of(done.T, k).conj() @ done if len(panel) > 1 else 0)
        square = row_of(row, k).real
        root = jnp.sqrt(square)
        row = jnp.where(places > k, row * (1 / root), jnp.where(places == k, root, 0))
        return _with_row(done, row, k), is_definite & (square > 0)

    return _count(len(panel), step, (jnp.zeros_like(panel), is_definite))


def triangular_solve(a: Array, b: Array, **params: bool) -> Array:
    if a.shape[-1] ** 2 <= thresholds.IN_REGISTERS:
        return linear_algebra.triangular_solve(a, b, **params)
    return linear_algebra.oriented(_substitute, a, b, **params)


def _substitute(a: Array, b: Array, is_lower: bool, has_unit_diagonal: bool) -> Array:
    x = jnp.zeros_like(b)
    for first, end in _panels(len(a))[:: 1 if is_lower else -1]:
        known = slice(first) if is_lower else slice(end, None)
        rest = b[first:end] - a[first:end, known] @ x[known]
        done = _substitute_panel(a[first:end, first:end], rest, is_lower, has_unit_diagonal)
        x = lax.dynamic_update_slice(x, done, (first, 0))
    return x


def _substitute_panel(a: Array, b: Array, is_lower: bool, has_unit_diagonal: bool) -> Array:
    places = jnp.arange(len(a), dtype=np.int32)

    def step(count: Array, done: Array) -> Array:
        k = count if is_lower else len(a) - 1 - count
        weights = row_of(a, k)
        known = jnp.where(places < k if is_lower else places > k, weights, 0)
        row = row_of(b, k) - (known @ done if len(a) > 1 else 0)
        return _with_row(done, row if has_unit_diagonal else row / row_of(weights, k), k)

    return _count(len(a), step, jnp.zeros_like(b))


def lu(a: Array) -> State:
    if len(a) <= thresholds.IN_REGISTERS:
        return linear_algebra.lu(a)
    rows = jnp.arange(len(a), dtype=np.int32)
    pivots, order = rows[: min(a.shape)], rows
    for first, end in _panels(min(a.shape)):
        # The panel's columns as rows, so that a search and an update both run along them.
        panel, own, moved = _lu_panel(a[first:, first:end].T)
        pivots = lax.dynamic_update_slice(pivots, own + first, (first,))
        order = lax.dynamic_update_slice(order, order[first:][moved], (first,))

        def swap(k: Array, a: Array, first: int = first, own: Array = own) -> Array:
            pivot = row_of(own, k) + first
            top, other = lax.optimization_barrier((row_of(a, k + first), row_of(a, pivot)))
            return _with_row(_with_row(a, top, pivot), other, k + first)

        a = lax.dynamic_update_slice(_count(end - first, swap, a), panel.T, (first, first))
        if end < a.shape[1]:
            right = _substitute_panel(panel.T[: end - first], a[first:end, end:], True, True)
            below = a[end:, end:] - panel.T[end - first :] @ right
            a = lax.dynamic_update_slice(
                lax.dynamic_update_slice(a, right, (first, end)), below, (end, end)
            )
    return a, pivots, order


def _lu_panel(columns: Array) -> State:
    """By Crout's method, in which a step writes one column of the factors and one row."""
    count, length = columns.shape
    places, numbers = jnp.arange(length, dtype=np.int32), jnp.arange(count, dtype=np.int32)

    def step(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, done, pivots, order = state
        column = row_of(columns, k)
        known = jnp.where(numbers < k, column[:count], 0)
        column = jnp.where(places >= k, column - known @ done, column)
        pivot = linear_algebra.pivot_of(column, places, k)
        head, low = row_of(column, pivot), row_of(column, k)
        factors = jnp.where(places == pivot, low, column) * (1 / jnp.where(head == 0, 1, head))
        column = jnp.where(places > k, factors, jnp.where(places == k, head, column))

        def pair(x: Array) -> tuple[Array, Array]:
            return lax.optimization_barrier((row_of(x.T, pivot), row_of(x.T, k)))

        def swapped(x: Array, top: Array, other: Array) -> Array:
            put = partial(
                lax.dynamic_update_index_in_dim, axis=x.ndim - 1, allow_negative_indices=False
            )
            return put(put(x, other, pivot), top, k)

        (top, other), (lower, moved) = pair(columns), pair(done)
        top = lax.optimization_barrier(top - jnp.where(numbers < k, columns[:, :count], 0) @ lower)
        done = _with_row(swapped(done, lower, moved), column, k)
        order = swapped(order, *pair(order))
        return swapped(columns, top, other), done, _with_row(pivots, pivot, k), order

    return _count(count, step, (columns, jnp.zeros_like(columns), numbers, places))[1:]
