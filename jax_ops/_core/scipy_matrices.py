"""Between the parts of one matrix and SciPy. It uses NumPy alone, so a running op may call it."""

from typing import Any

import numpy as np

from jax_ops._base import _dtypes


def _module() -> Any:
    import scipy.sparse  # type: ignore[import-untyped]  # Slow to import, and seldom needed.

    return scipy.sparse


def is_sparse(value: object) -> bool:
    return _module().issparse(value)


def _check_indices(label: str, indices: np.ndarray, bound: int, unit: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < bound:
        at = int(np.argmax((indices < 0) | (indices >= bound)))
        raise ValueError(
            f"{label}: indices[{at}] is {indices[at]}, which is out of range for {bound} {unit}"
        )


def _check_compressed(
    label: str, indices: np.ndarray, indptr: np.ndarray, bound: int, unit: str = "columns"
) -> int:
    """Returns the count. SciPy's own routines follow indices unchecked."""
    if indptr[0] != 0:
        raise ValueError(f"{label}: indptr[0] is {indptr[0]}, but must be 0")
    for at in np.flatnonzero(indptr[1:] < indptr[:-1])[:1] + 1:
        raise ValueError(
            f"{label}: indptr decreases from {indptr[at - 1]} to {indptr[at]} at indptr[{at}]"
        )
    count = int(indptr[-1])
    if count > len(indices):
        raise ValueError(f"{label}: indptr ends at {count}, but the capacity is {len(indices)}")
    _check_indices(label, indices[:count], bound, unit)
    return count


def _copied(data: np.ndarray) -> np.ndarray:
    """SciPy has no half types, and sorts a matrix in place when it sees fit."""
    return data.astype(_dtypes.compute(data.dtype))


def from_csr(
    label: str, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, ...]
) -> Any:
    count = _check_compressed(label, indices, indptr, shape[1])
    parts = _copied(data[:count]), indices[:count].copy(), indptr.copy()
    return _module().csr_array(parts, shape=shape)


def from_rows(
    label: str, data: np.ndarray, indices: np.ndarray, count: np.ndarray, shape: tuple[int, ...]
) -> Any:
    """A COO array, since no other format's size is free of the number of rows."""
    if not 0 <= count <= len(indices):
        raise ValueError(f"{label}: count is {count}, but the capacity is {len(indices)}")
    _check_indices(label, indices[:count], shape[0], "rows")
    places = np.repeat(indices[:count], shape[1]), np.tile(np.arange(shape[1]), int(count))
    return _module().coo_array((_copied(data[:count]).ravel(), places), shape=shape)


def _checked(label: str, matrix: Any) -> Any:
    if not is_sparse(matrix):
        raise TypeError(f"{label} must be a scipy.sparse matrix, not {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"{label} has shape {matrix.shape}, but must have two dimensions")
    m, n = matrix.shape
    if matrix.format == "csr":
        _check_compressed(label, matrix.indices, matrix.indptr, n)
    elif matrix.format == "csc":
        _check_compressed(label, matrix.indices, matrix.indptr, m, "rows")
    elif matrix.format == "bsr":
        _check_compressed(label, matrix.indices, matrix.indptr, n // matrix.blocksize[1], "blocks")
    elif matrix.format == "coo":
        _check_indices(label, matrix.row, m, "rows")
        _check_indices(label, matrix.col, n, "columns")
    return matrix


def _padded(label: str, array: np.ndarray, capacity: int | None) -> np.ndarray:
    if capacity is None:
        return array.copy()
    if len(array) > capacity:
        raise ValueError(f"{label} needs a capacity of {len(array)}, but has {capacity}")
    return np.pad(array, [(0, capacity - len(array))] + [(0, 0)] * (array.ndim - 1))


def to_csr(label: str, matrix: object, capacity: int | None) -> tuple[np.ndarray, ...]:
    csr = _checked(label, matrix).tocsr()
    entries = (_padded(label, x[: csr.indptr[-1]], capacity) for x in (csr.data, csr.indices))
    return *entries, csr.indptr.copy()


def to_rows(label: str, matrix: object, capacity: int | None) -> tuple[np.ndarray, ...]:
    coo = _checked(label, matrix).tocoo()
    indices, slots = np.unique(coo.row, return_inverse=True)
    data = np.zeros((len(indices), coo.shape[1]), coo.dtype)
    np.add.at(data, (slots, coo.col), coo.data)
    count = np.array(len(indices), indices.dtype)
    return _padded(label, data, capacity), _padded(label, indices, capacity), count
