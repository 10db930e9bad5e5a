"""Matrices that the sparse tests share."""

import jax
import numpy as np
import scipy.sparse

from jax_ops.sparse import CSR, RowSparse

A = np.array([[1, 3, 0, 2, 1], [0, 1, 0, 0, 0], [0, 2, 4, 5, 3]], np.float32)
R = np.array([[1, 2, 3], [0, 0, 0], [4, 0, 5], [0, 0, 0], [0, 0, 0]], np.float32)

# A kernel's error is a ValueError where JAX has run the program before.
FAILED = (jax.errors.JaxRuntimeError, ValueError)


def untidy(m, n, entries, dtype=np.float32, index=np.int32):
    """A CSR and its SciPy twin, with rows that are long, empty or unsorted, duplicates, an explicit
    zero, and padding that would spoil any result that read it."""
    rng = np.random.default_rng([m, n, entries])
    rows = np.sort((m * rng.random(entries) ** 3).astype(int) // 2 * 2)
    data = rng.integers(-4, 5, entries).astype(dtype)
    data[:1] = 0
    indices = rng.integers(0, max(n, 1), entries).astype(index)
    indptr = np.searchsorted(rows, np.arange(m + 1)).astype(index)
    poison = np.full(3, 1 if np.dtype(dtype).kind in "ib" else np.nan).astype(dtype)
    ours = CSR(np.append(data, poison), np.append(indices, index([-7, n, 0])), indptr, (m, n))
    wide = data.astype(np.complex128 if np.iscomplexobj(data) else np.float64)
    return ours, scipy.sparse.csr_array((wide, indices.copy(), indptr.copy()), shape=(m, n))


def untidy_rows():
    """The same for a RowSparse, whose twin is dense."""
    data = np.array([[1, 2, 0], [3, -1, 4], [5, 1, 2], [np.nan] * 3], np.float32)
    dense = np.zeros((5, 3), np.float32)
    np.add.at(dense, [3, 0, 3], data[:3])
    return RowSparse(data, [3, 0, 3, -9], (5, 3), count=3), dense
