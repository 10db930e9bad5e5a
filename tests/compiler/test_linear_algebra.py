"""Factorisations past the size of registers, spectra, transforms and top_k, against JAX and
NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, check, check_gradient, lanes_for, strict
from jax import lax
from support import normal

import jax_ops as jo

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("size", "lanes", "dtype"),
    [(7, "items", float), (18, "items", complex), (70, "rows", float)],
)
@pytest.mark.slow
def test_panels(size, lanes, dtype, x64):
    def solves(a, b):
        definite = a @ a.T.conj() + size * jnp.eye(size)
        # What lies in the other triangle is never read.
        factor = lax.linalg.cholesky(
            jnp.where(jnp.tri(size), definite, jnp.nan), symmetrize_input=False
        )
        spoiled = jnp.where(jnp.tri(size), factor, jnp.nan)
        solve = lambda x, **how: lax.linalg.triangular_solve(spoiled, x, lower=True, **how)
        return {
            "cholesky": (factor, jnp.linalg.cholesky(-definite)),
            "solves": (solve(b, left_side=True), solve(b.T, unit_diagonal=True, conjugate_a=True)),
            "lu": (lax.linalg.lu(a), lax.linalg.lu(a[:, :5]), lax.linalg.lu(jnp.tile(a, 2)[:-1])),
        }

    a, b = (
        normal(3, size, n, dtype=dtype) + 1j * normal(3, size, n, seed=1)
        if dtype is complex
        else normal(3, size, n, dtype=float)
        for n in (size, 2)
    )
    with lanes_for(lanes):
        check(solves, a, b, tol=1e-7)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 3e-6), slow("float64", 1e-14)])
def test_spectra_are_as_accurate_as_lapacks(dtype, tol, x64):
    a = normal(6, 7, 5, dtype=dtype)
    a[1], a[2, :, 2:], a[3], a[4] = 0, a[2, :, :1], 1e25 * a[3], a[4] * np.logspace(0, -12, 5)
    a[5, 0, 0] = np.nan
    square = a[:, :5] + a[:, :5].swapaxes(1, 2)
    spectra = lambda a, square: (
        jnp.linalg.eigh(square),
        jnp.linalg.svd(a),
        jnp.linalg.svd(a.T, full_matrices=False),
    )
    found = jax.tree.map(np.float64, jax.vmap(strict(spectra))(a, square))
    assert np.isnan(found[0][0][5]).all() and np.isnan(found[1][1][5]).all()
    for k in range(5):
        (w, v), (u, s, vt), (p, t, qt) = jax.tree.map(lambda x, k=k: x[k], found)
        close = lambda x, y, scale: np.testing.assert_allclose(x, y, rtol=0, atol=tol * scale)
        size = 4 * abs(a[k]).max()
        close(w, np.linalg.eigvalsh(np.float64(square[k])), size)
        close(s, np.linalg.svd(np.float64(a[k]), compute_uv=False), size)
        for product, matrix in (
            (v * w @ v.T, square[k]),
            (u[:, :5] * s @ vt, a[k]),
            (p * t @ qt, a[k].T),
        ):
            close(product, matrix, size)
        for basis in (v, u, vt, p, qt.T):
            close(basis.T @ basis, np.eye(basis.shape[1]), 1)


@pytest.mark.slow
def test_least_squares_and_their_gradients(x64):
    def fit(a, b):
        return jnp.linalg.lstsq(a, b)[0], jnp.linalg.pinv(a) @ b, jnp.linalg.eigvalsh(a.T @ a)

    check_gradient(fit, normal(9, 6, 3, dtype=float), normal(9, 6, dtype=float), tol=1e-8)


def test_optimize_for_keeps_the_signs_of_lapack():
    vectors, a = jax.vmap(lambda a: jnp.linalg.eigh(a + a.T)[1]), normal(2000, 3, 3)
    assert_same(jo.optimize_for(vectors)(a), jax.jit(vectors)(a), 1e-3)


@pytest.mark.slow
def test_short_fourier_transforms():
    def transforms(x):
        z = x[0] + 1j * x[1]
        half = jnp.fft.rfft(x[0])
        return (
            jnp.fft.fft(z),
            jnp.fft.ifft(z[:7]),
            half,
            jnp.fft.irfft(z[:5], 9),
            jnp.fft.irfft2(jnp.fft.rfft2(x[:, :6])),
        )

    check(transforms, normal(3, 3, 24), tol=1e-4)


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_the_top_of_a_long_row(lanes):
    def tops(x):
        integers = jnp.where(x > 2.5, 0, np.iinfo(np.int32).min)
        return lax.top_k(x, 5), lax.top_k(jnp.round(x), 30), lax.top_k(integers, 9)

    x = normal(5, 301)
    x[0, 7], x[1, -1], x[2] = np.nan, np.inf, -np.inf
    with lanes_for(lanes):
        check(tops, x)
