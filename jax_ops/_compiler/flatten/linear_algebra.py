"""Factorisations and solves of small matrices, written in simpler primitives.

Each step works on the whole matrix under a mask. Where the loop is unrolled the masks are
constants, and the work that they hide is never emitted.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._compiler.flatten.compounds import Compound, over_leading, repeat

State = tuple[Array, Array, Array]
Row = list[Array]
T = TypeVar("T")
Step = Callable[[Array, Any], Any]


def on_matrices(function: Compound) -> Compound:
    """A function of one matrix, for any leading axes."""
    return lambda a, *others: over_leading(function, a.ndim - 2)(a, *others)


def row_of(x: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)


def _magnitude(x: Array) -> Array:
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def pivot_of(column: Array, rows: Array, k: Array) -> Array:
    """From row k on, with LAPACK's choice among equal or complex candidates."""
    sizes = jnp.where(rows >= k, _magnitude(column), -1)
    is_best = (rows >= k) & ((sizes == sizes.max()) | jnp.isnan(sizes))
    return jnp.where(is_best, rows, len(rows) - 1).min()


def lu(a: Array) -> State:
    rows, columns = (jnp.arange(size, dtype=np.int32) for size in a.shape)

    def step(k: Array, state: State) -> State:
        a, pivots, order = state
        pivot = pivot_of(row_of(a.T, k), rows, k)
        is_pivot = (rows > k) & (rows == pivot)

        def swapped(x: Array) -> Array:
            def expand(mask: Array) -> Array:
                return jnp.expand_dims(mask, range(1, x.ndim))

            lower = jnp.where(expand(is_pivot), row_of(x, k), x)
            return jnp.where(expand(rows == k), row_of(x, pivot), lower)

        a = swapped(a)
        top, column = row_of(a, k), row_of(a.T, k)
        head = row_of(top, k)
        factors = (column * (1 / jnp.where(head == 0, 1, head)))[:, None]
        lower = jnp.where(columns == k, factors, jnp.where(columns > k, a - factors * top, a))
        pivots = jnp.where(rows[: len(pivots)] == k, pivot, pivots)
        return jnp.where((rows > k)[:, None], lower, a), pivots, swapped(order)

    return repeat(min(a.shape), step, (a, rows[: min(a.shape)], rows), a.size)


def cholesky(a: Array) -> Array:
    """Reads the lower triangle. A matrix that is not positive definite gives NaN, as in JAX."""
    places = jnp.arange(len(a), dtype=np.int32)
    is_lower = places[:, None] >= places

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, is_definite = state
        column = row_of(a.T, k)
        square = row_of(column, k).real
        root = jnp.sqrt(square)
        column = jnp.where(places == k, root, column * (1 / root))[:, None]
        a = jnp.where(is_lower & (places > k), a - column * column.T.conj(), a)
        return jnp.where(is_lower & (places == k), column, a), is_definite & (square > 0)

    a, is_definite = repeat(len(a), step, (a, jnp.ones((), bool)), a.size)
    return jnp.where(is_definite, jnp.where(is_lower, a, 0), jnp.nan)


def triangular_solve(a: Array, b: Array, **params: bool) -> Array:
    return oriented(_substitute, a, b, **params)


def _substitute(a: Array, b: Array, is_lower: bool, has_unit_diagonal: bool) -> Array:
    places = jnp.arange(len(a), dtype=np.int32)[:, None]

    def step(done: Array, x: Array) -> Array:
        k = done if is_lower else len(a) - 1 - done
        column = row_of(a.T, k)
        row = row_of(x, k) if has_unit_diagonal else row_of(x, k) / row_of(column, k)
        is_open = places > k if is_lower else places < k
        return jnp.where(places == k, row, jnp.where(is_open, x - column[:, None] * row, x))

    return repeat(len(a), step, b, a.size)


def oriented(
    substitute: Callable[[Array, Array, bool, bool], Array],
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Any triangular solve, by one that has a single matrix on the left."""

    def solve(a: Array, b: Array) -> Array:
        # x a = b is a' x' = b'.
        flips = transpose_a == left_side
        a = a.conj() if conjugate_a else a
        x = substitute(a.T if flips else a, b if left_side else b.T, lower != flips, unit_diagonal)
        return x if left_side else x.T

    if b.ndim < a.ndim:  # A vector, which stands on the side that a does not.
        axis = -1 if left_side else -2
        return over_leading(solve, a.ndim - 2)(a, jnp.expand_dims(b, axis)).squeeze(axis)
    return over_leading(solve, a.ndim - 2)(a, b) if b.size else b


def _tridiagonal_solve(lower: Array, middle: Array, upper: Array, b: Array) -> Array:
    """With LAPACK's pivoting: a row may change places with the next, and so gain a third entry."""

    def eliminate(row: Row, below: Row) -> tuple[Row, Row]:
        swaps = _magnitude(row[0]) < _magnitude(below[0])
        top = [jnp.where(swaps, y, x) for x, y in zip(row, below)]
        other = [jnp.where(swaps, x, y) for x, y in zip(row, below)]
        first, second, right = (x - other[0] / top[0] * y for x, y in zip(other[1:], top[1:]))
        return [first, second, zero, right], top

    def substitute(known: Row, row: Row) -> tuple[Row, Array]:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return [x, known[0]], x

    zero, upper = jnp.zeros((), b.dtype), upper.at[-1].set(0)
    rows = [lower[1:], middle[1:], upper[1:], b[1:]]
    end, tops = lax.scan(eliminate, [middle[0], upper[0], zero, b[0]], rows)
    last = end[3] / end[0]
    others = lax.scan(substitute, [last, jnp.zeros_like(last)], tops, reverse=True)[1]
    return jnp.concatenate([others, last[None]])


def tridiagonal(*arrays: Array, **_: object) -> Array:
    solve = over_leading(_tridiagonal_solve, arrays[0].ndim - 1)
    return solve(*arrays) if arrays[3].size else arrays[3]


def _reflect(a: Array, column: Array, k: Array, tau: Array) -> Array:
    """(I - tau v v*) a, where v is 1 at k and is `column` below that."""
    rows = jnp.arange(len(a), dtype=np.int32)
    v = jnp.where(rows > k, column, rows == k)[:, None]
    below = jnp.where((rows >= k)[:, None], v.conj() * a, 0)
    return jnp.where((rows >= k)[:, None], a - tau * v * below.sum(0), a)


def geqrf(a: Array) -> tuple[Array, Array]:
    """Householder's QR, with LAPACK's signs: R, the reflectors below it, and their scales."""
    rows, columns = (jnp.arange(size, dtype=np.int32) for size in a.shape)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        column = row_of(a.T, k)
        head, sizes = row_of(column, k), jnp.where(rows >= k, abs(column), 0)
        is_done = (jnp.where(rows > k, sizes, 0).max() == 0) & (head.imag == 0)
        scale = sizes.max()  # So that the squares neither overflow nor vanish.
        norm = scale * jnp.sqrt(jnp.square(sizes / scale).sum())
        beta = jnp.where(is_done, head, -jnp.copysign(norm, head.real))
        tau = jnp.where(is_done, 0, (beta - head) / beta)
        reflector = column / jnp.where(is_done, 1, head - beta)
        column = jnp.where(rows > k, reflector, jnp.where(rows == k, beta, column))
        a = jnp.where(columns > k, _reflect(a, column, k, tau.conj()), a)
        taus = jnp.where(rows[: len(taus)] == k, tau, taus)
        return jnp.where(columns == k, column[:, None], a), taus

    return repeat(min(a.shape), step, (a, jnp.zeros(min(a.shape), a.dtype)), a.size)


def householder_product(a: Array, taus: Array) -> Array:
    def step(done: Array, q: Array) -> Array:
        k = len(taus) - 1 - done
        return _reflect(q, row_of(a.T, k), k, row_of(taus, k))

    return repeat(len(taus), step, jnp.eye(len(a), len(a.T), dtype=a.dtype), a.size)
