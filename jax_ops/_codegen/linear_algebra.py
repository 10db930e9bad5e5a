"""Factorisations and solves of small matrices, written in simpler primitives.

Each step works on the whole matrix under a mask. Where the loop is unrolled the masks are
constants, and the work that they hide is never emitted.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._codegen.compounds import Compound, over_leading, repeat

State = tuple[Array, Array, Array]


def _row(x: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)


def _lu(a: Array) -> State:
    """With partial pivoting, and LAPACK's choice among equal or complex candidates."""
    rows, columns = (jnp.arange(size, dtype=np.int32) for size in a.shape)

    def step(k: Array, state: State) -> State:
        a, pivots, order = state
        column = _row(a.T, k)
        sizes = abs(column.real) + abs(column.imag) if a.dtype.kind == "c" else abs(column)
        sizes = jnp.where(rows >= k, sizes, -1)
        is_best = (rows >= k) & ((sizes == sizes.max()) | jnp.isnan(sizes))
        pivot = jnp.where(is_best, rows, len(rows) - 1).min()
        is_pivot = (rows > k) & (rows == pivot)

        def swapped(x: Array) -> Array:
            def expand(mask: Array) -> Array:
                return jnp.expand_dims(mask, range(1, x.ndim))

            lower = jnp.where(expand(is_pivot), _row(x, k), x)
            return jnp.where(expand(rows == k), _row(x, pivot), lower)

        a = swapped(a)
        top, column = _row(a, k), _row(a.T, k)
        head = _row(top, k)
        factors = (column * (1 / jnp.where(head == 0, 1, head)))[:, None]
        lower = jnp.where(columns == k, factors, jnp.where(columns > k, a - factors * top, a))
        pivots = jnp.where(rows[: len(pivots)] == k, pivot, pivots)
        return jnp.where((rows > k)[:, None], lower, a), pivots, swapped(order)

    return repeat(min(a.shape), step, (a, rows[: min(a.shape)], rows), a.size)


def _cholesky(a: Array) -> Array:
    """Reads the lower triangle. A matrix that is not positive definite gives NaN, as in JAX."""
    places = jnp.arange(len(a), dtype=np.int32)
    is_lower = places[:, None] >= places

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, is_definite = state
        column = _row(a.T, k)
        square = _row(column, k).real
        root = jnp.sqrt(square)
        column = jnp.where(places == k, root, column * (1 / root))[:, None]
        a = jnp.where(is_lower & (places > k), a - column * column.T.conj(), a)
        return jnp.where(is_lower & (places == k), column, a), is_definite & (square > 0)

    a, is_definite = repeat(len(a), step, (a, jnp.ones((), bool)), a.size)
    return jnp.where(is_definite, jnp.where(is_lower, a, 0), jnp.nan)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    def solve(a: Array, b: Array) -> Array:
        # x a = b is a' x' = b'.
        flips = transpose_a == left_side
        a = a.conj() if conjugate_a else a
        a, b = a.T if flips else a, b if left_side else b.T
        places = jnp.arange(len(a), dtype=np.int32)[:, None]

        def step(done: Array, x: Array) -> Array:
            k = done if lower != flips else len(a) - 1 - done
            column = _row(a.T, k)
            row = _row(x, k) if unit_diagonal else _row(x, k) / _row(column, k)
            is_open = places > k if lower != flips else places < k
            return jnp.where(places == k, row, jnp.where(is_open, x - column[:, None] * row, x))

        x = repeat(len(a), step, b, a.size)
        return x if left_side else x.T

    if b.ndim < a.ndim:  # A vector, which stands on the side that a does not.
        axis = -1 if left_side else -2
        return over_leading(solve, a.ndim - 2)(a, jnp.expand_dims(b, axis)).squeeze(axis)
    return over_leading(solve, a.ndim - 2)(a, b) if b.size else b


COMPOUNDS: dict[str, Compound] = {
    "cholesky": lambda a: over_leading(_cholesky, a.ndim - 2)(a),
    "lu": lambda a: over_leading(_lu, a.ndim - 2)(a),
    "triangular_solve": _triangular_solve,
}
