"""Eigenvalues and singular values of small real matrices, by Jacobi's rotations.

Every item rotates the same rows in the same order, so a batch fills the lanes. The results are as
accurate as LAPACK's, but a vector may have the other sign.
"""

from collections.abc import Callable
from itertools import combinations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.compounds import over_leading
from jax_ops._compiler.flatten.linear_algebra import row_of
from jax_ops._compiler.refusals import Unsupported

Pair = tuple[Array, Array]

_MOST_SWEEPS = 30  # Convergence is quadratic, and takes under ten.


def _check(name: str, a: Array) -> None:
    if (
        a.dtype.kind == "c"
        or a.dtype in _dtypes.HALVES
        or not 0 < min(a.shape[-2:]) <= thresholds.LARGEST_SPECTRUM
    ):
        raise Unsupported(
            f"a kernel has {name} only of real matrices with 1 to {thresholds.LARGEST_SPECTRUM} "
            "columns"
        )


def _angle(first: Array, second: Array, between: Array, is_done: Array) -> Pair:
    """The cosine and the sine that make a symmetric 2 x 2 matrix diagonal."""
    ratio = (second - first) / (2 * jnp.where(is_done, 1, between))
    tangent = jnp.where(ratio < 0, -1, 1) / (abs(ratio) + jnp.sqrt(1 + ratio * ratio))
    tangent = jnp.where(is_done, 0, tangent)
    cosine = 1 / jnp.sqrt(1 + tangent * tangent)
    return cosine, tangent * cosine


def _rotated(x: Array, p: Array, q: Array, angle: Pair, axis: int = 0) -> Array:
    (cosine, sine), rows = angle, x.T if axis else x
    a, b = row_of(rows, p), row_of(rows, q)
    for k, row in ((p, cosine * a - sine * b), (q, sine * a + cosine * b)):
        x = lax.dynamic_update_index_in_dim(x, row, k, axis, allow_negative_indices=False)
    return x


def _sweeps(
    rotate: Callable[[Array, Array, Array, Array], tuple[Array, Array, Array]], a: Array
) -> Pair:
    """Rotates each pair of rows until none needs it. The second result has the rotations'
    product."""
    pairs = np.array(list(combinations(range(len(a)), 2)), np.int32).reshape(-1, 2)

    def turn(
        state: tuple[Array, Array, Array], pair: Array
    ) -> tuple[tuple[Array, Array, Array], None]:
        a, vectors, is_done = rotate(*state[:2], pair[0], pair[1])
        return (a, vectors, state[2] & is_done), None

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        start = state[0], state[1], jnp.ones((), bool)
        is_small = a.shape[0] ** 2 <= thresholds.IN_REGISTERS
        return *lax.scan(turn, start, jnp.asarray(pairs), unroll=is_small)[0], state[3] + 1

    start = a, jnp.eye(len(a), dtype=a.dtype), jnp.zeros((), bool), jnp.zeros((), np.int32)
    return lax.while_loop(lambda state: ~state[2] & (state[3] < _MOST_SWEEPS), sweep, start)[:2]


def _scale(a: Array) -> Array:
    """So that no square overflows. It is NaN if an element is not finite, and so is every
    result."""
    largest = abs(a).max()
    return jnp.where(largest == 0, 1, largest) + 0 * largest


def eigh(a: Array, *, lower: bool, **_: object) -> Pair:
    _check("eigh", a)
    epsilon = jnp.finfo(a.dtype).eps

    def rotate(a: Array, vectors: Array, p: Array, q: Array) -> tuple[Array, Array, Array]:
        first, second, between = (
            row_of(row_of(a, p), p),
            row_of(row_of(a, q), q),
            row_of(row_of(a, p), q),
        )
        is_done = ~(abs(between) > epsilon / 8)
        angle = _angle(first, second, between, is_done)
        return (
            _rotated(_rotated(a, p, q, angle), p, q, angle, 1),
            _rotated(vectors, p, q, angle),
            is_done,
        )

    def one(a: Array) -> Pair:
        a = jnp.where(jnp.tri(len(a), dtype=bool) == lower, a, a.T)
        a, vectors = _sweeps(rotate, a / (scale := _scale(a)))
        order = jnp.argsort(values := jnp.diagonal(a))
        return vectors[order].T + 0 * scale, values[order] * scale

    return over_leading(one, a.ndim - 2)(a)


def svd(a: Array, *, full_matrices: bool, compute_uv: bool, **_: object) -> list[Array]:
    _check("svd", a)
    epsilon = jnp.finfo(a.dtype).eps

    def rotate(rows: Array, vectors: Array, p: Array, q: Array) -> tuple[Array, Array, Array]:
        x, y = row_of(rows, p), row_of(rows, q)
        first, second, between = x @ x, y @ y, x @ y
        is_done = ~(abs(between) > 2 * epsilon * jnp.sqrt(first * second) + epsilon**3)
        angle = _angle(first, second, between, is_done)
        return _rotated(rows, p, q, angle), _rotated(vectors, p, q, angle), is_done

    def one(a: Array) -> list[Array]:
        is_tall = a.shape[0] >= a.shape[1]
        rows, vectors = _sweeps(rotate, (a.T if is_tall else a) / (scale := _scale(a)))
        lengths = jnp.sqrt(jnp.square(rows).sum(1))
        order = jnp.argsort(-lengths)
        if not compute_uv:
            return [lengths[order] * scale]
        # The rows are orthogonal. QR gives them unit length, and fills in for those that vanish.
        q, r = lax.linalg.qr(rows[order].T, full_matrices=full_matrices)
        signs = jnp.pad(
            jnp.where(jnp.diagonal(r) < 0, -1, 1), (0, q.shape[1] - len(rows)), constant_values=1
        )
        long, short = q * signs.astype(a.dtype), vectors[order] + 0 * scale
        return [lengths[order] * scale, *((long, short) if is_tall else (short.T, long.T))]

    return over_leading(one, a.ndim - 2)(a)
