"""Matrices of which a few rows are stored, each whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core import scipy_matrices
from jax_ops.sparse import _indices, _kernels
from jax_ops.sparse._csr import CSR, add_at, broadcast_index, take
from jax_ops.sparse._matrix import (
    Dense,
    Matrix,
    as_dense,
    as_size,
    fit,
    follows_structure,
    registered,
    summed_as,
)


@registered
class RowSparse(Matrix):
    """Row `indices[e]` is `data[e]`, for `e` below `count`, which by default is the capacity.

    Rows may come in any order, and those of one index add up. The structure is checked by each
    operation that follows it.

        g = RowSparse(jnp.ones((2, 8)), [7, 2], shape=(1000, 8))
    """

    __module__ = "jax_ops.sparse"
    _storage = "rows"
    _fields = ("data", "indices", "count")
    _ranks = (2, 1, 0)

    count: jax.Array

    def __init__(
        self, data: Dense, indices: Dense, shape: Sequence[int], count: Dense | None = None
    ) -> None:
        if count is None:
            count = np.shape(indices)[-1] if np.ndim(indices) else 0
            count = jnp.asarray(count, np.int32) if jax.export.is_symbolic_dim(count) else count
        self._assign(data, indices, count, shape)

    def _core_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.capacity, self.shape[1]), (self.capacity,), ()

    @classmethod
    def from_dense(cls, array: ArrayLike, capacity: int | None = None) -> Self:
        """Stores the rows that are not all zero. Under jit it needs a capacity."""
        array = as_dense("RowSparse.from_dense", "the array", array, 2)
        m, n = array.shape[-2:]
        indices, count = _listed("RowSparse.from_dense", (array != 0).any(-1), capacity)
        data = _take_rows(array, indices)
        return cls(data, jnp.where(indices < m, indices, 0), (m, n), count)

    @classmethod
    def from_scipy(cls, matrix: Any, capacity: int | None = None) -> Self:
        """Stores the rows that have entries, of a scipy.sparse array or matrix of any format."""
        owner = "RowSparse.from_scipy"
        capacity = None if capacity is None else as_size(owner, "capacity", capacity)
        data, indices, count = scipy_matrices.to_rows(f"{owner}: the matrix", matrix, capacity)
        return cls(data, indices, matrix.shape, count)

    @classmethod
    def from_csr(cls, matrix: CSR, capacity: int | None = None) -> Self:
        """Stores the rows that have entries. Under jit it needs a capacity."""
        if not isinstance(matrix, CSR):
            raise TypeError(f"RowSparse.from_csr takes a CSR, not {type(matrix).__name__}")
        m, n = matrix.shape
        indices, count = _listed("RowSparse.from_csr", jnp.diff(matrix.indptr) > 0, capacity)

        def scatter(
            data: jax.Array, rows: jax.Array, columns: jax.Array, indices: jax.Array
        ) -> jax.Array:
            return add_at((indices.size, n), (jnp.searchsorted(indices, rows), columns), data)

        each = jnp.vectorize(scatter, signature="(c),(c),(c),(r)->(r,n)")
        data = each(matrix.data, *matrix._places(), indices)
        return matrix._after_check(cls(data, jnp.where(indices < m, indices, 0), (m, n), count))

    @classmethod
    def _from_csr(cls, matrix: CSR, capacity: int | None) -> Self:
        return cls.from_csr(matrix, capacity)

    def to_scipy(self, format: str = "csr") -> Any:
        data, indices, count = self._on_host()
        coo = scipy_matrices.from_rows("RowSparse.to_scipy", data, indices, count, self.shape)
        return coo.asformat(format)

    def _rows(self) -> jax.Array:
        """The indices, checked. For padding they are the number of rows."""
        return _kernels.ops().row_sparse(self.indices, self.count[..., None], m=self.shape[0])

    @follows_structure
    def to_dense(self) -> jax.Array:
        return _add_rows(self.data, self._rows(), self.shape[0])

    def _entry_dtype(self) -> np.dtype:
        sizes = *self.shape, self.capacity * self.shape[1]
        return _indices.dtype_for("RowSparse", *sizes, wide=_indices.is_wide(self.indices))

    @follows_structure
    def to_csr(self) -> CSR:
        (m, n), dtype = self.shape, self._entry_dtype()

        def item(data: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
            order = jnp.argsort(rows)
            starts = jnp.searchsorted(rows[order], jnp.arange(m + 1, dtype=rows.dtype))
            return take(data, order).ravel(), starts.astype(dtype) * n

        each = jnp.vectorize(item, signature="(c,n),(c)->(e),(p)")
        data, indptr = each(self._used_data(), self._rows())
        return CSR(data, jnp.tile(jnp.arange(n, dtype=dtype), self.capacity), indptr, self.shape)

    @property
    def T(self) -> CSR:
        """The transpose. Its rows are no longer few, so it is a CSR."""
        return _transpose(self)

    @follows_structure
    def sum_duplicates(self) -> Self:
        data, rows = self._merged()
        live = rows < self.shape[0]
        parts = data.astype(self.dtype), jnp.where(live, rows, 0), live.sum(-1, rows.dtype)
        return self.tree_unflatten(self.shape, parts)

    @follows_structure
    def _merged(self) -> tuple[jax.Array, ...]:
        """The sums of the distinct rows, in the dtype of arithmetic, and their `_rows()`."""
        data, m = self.data.astype(summed_as(self.dtype)), self.shape[0]
        if data.dtype in _dtypes.FLOATS:
            return tuple(_kernels.ops().merge_rows(data, self._rows(), m=m))
        each = jnp.vectorize(partial(_kernels.merge_rows, m=m), signature="(c,n),(c)->(c,n),(c)")
        return each(data, self._rows())

    def _times(self, x: jax.Array, transpose: bool) -> jax.Array:
        if transpose:
            return self._used_data().mT @ _take_rows(x, self._rows())
        return _add_rows(self._used_data() @ x, self._rows(), self.shape[0])

    def _sample(self, other: Matrix | jax.Array) -> jax.Array:
        if not isinstance(other, Matrix):
            return _take_rows(other, broadcast_index(self._rows(), self.shape[0], other.shape[-2]))
        (c, n), dtype = self.data.shape[-2:], self._entry_dtype()
        rows = jnp.repeat(self._rows().astype(dtype), n, axis=-1)
        values = other.to_csr()._at(rows, jnp.tile(jnp.arange(n, dtype=dtype), c))
        return values.reshape(*values.shape[:-1], c, n)


_take_rows = jnp.vectorize(take, signature="(m,n),(c)->(c,n)")


def _add_rows(data: jax.Array, rows: jax.Array, m: int) -> jax.Array:
    def item(data: jax.Array, rows: jax.Array) -> jax.Array:
        return add_at((m, data.shape[1]), rows, data)

    return jnp.vectorize(item, signature="(c,n),(c)->(m,n)")(data, rows)


def _listed(owner: str, stored: jax.Array, capacity: int | None) -> tuple[jax.Array, jax.Array]:
    """The indices of a mask, padded with its length, and their count."""
    m = stored.shape[-1]
    count, size = fit(owner, stored.sum(-1, _indices.dtype_for(owner, m)), capacity)
    found = jnp.vectorize(lambda mask: jnp.flatnonzero(mask, size=size), signature="(m)->(c)")
    live = jnp.arange(size) < count[..., None]
    return jnp.where(live, found(stored), m).astype(count.dtype), count


@follows_structure
def _transpose(a: RowSparse) -> CSR:
    (m, n), dtype = a.shape, a._entry_dtype()

    def item(data: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
        # Each row of the result has one entry for each stored row.
        count = (rows < m).sum(dtype=dtype)
        column, slot = jnp.divmod(jnp.arange(data.size, dtype=dtype), jnp.maximum(count, 1))
        slot = jnp.where((column < n) & (count > 0), slot, rows.size)
        indptr = jnp.arange(n + 1, dtype=dtype) * count
        return take(data, slot, column), take(rows, slot).astype(dtype), indptr

    parts = jnp.vectorize(item, signature="(c,n),(c)->(e),(e),(p)")(a.data, a._rows())
    return CSR.tree_unflatten((n, m), parts)
