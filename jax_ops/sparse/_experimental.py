"""Between CSR and jax.experimental.sparse, whose padding has indices past the end."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from jax_ops.sparse import _indices, _kernels
from jax_ops.sparse._csr import CSR, take
from jax_ops.sparse._matrix import follows_structure


def _require(owner: str, matrix: Any, kind: type) -> None:
    if not isinstance(matrix, kind):
        raise TypeError(f"{owner}: expected a {kind.__name__}, not {type(matrix).__name__}")
    if matrix.ndim != 2:  # type: ignore[attr-defined]
        raise ValueError(f"{owner}: {matrix} must have two dimensions. Use jax.vmap for a batch")


def from_bcoo(owner: str, matrix: Any) -> CSR:
    _require(f"{owner}.from_bcoo", matrix, sparse.BCOO)
    if matrix.n_batch or matrix.n_dense:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    m, n = matrix.shape
    dtype = _indices.dtype_for(owner, m, n, matrix.nse, wide=_indices.is_wide(matrix.indices))
    rows, columns = _indices.convert(matrix.indices, dtype).T
    # A negative row is passed on as a negative column, which the first use reports.
    columns = jnp.where(rows < 0, rows, columns)
    rows = jnp.where(columns < n, rows.clip(0, m), m)
    rows, order = jax.lax.sort_key_val(rows, jnp.arange(rows.size, dtype=dtype))
    indptr = jnp.searchsorted(rows, jnp.arange(m + 1, dtype=dtype))
    return CSR(matrix.data[order], columns[order], indptr, (m, n))


def from_bcsr(owner: str, matrix: Any) -> CSR:
    _require(f"{owner}.from_bcsr", matrix, sparse.BCSR)
    return _without_padding(CSR(matrix.data, matrix.indices, matrix.indptr, matrix.shape))


@follows_structure
def _without_padding(a: CSR) -> CSR:
    """A BCSR may have padding within its rows."""
    m, n = a.shape
    # This checks indptr alone. A negative index is kept, and the first use reports it.
    rows = _kernels.ops().csr_rows(jnp.zeros_like(a.indices), a.indptr, n=1)
    kept = (rows < m) & (a.indices < n)
    order = jnp.flatnonzero(kept, size=a.capacity, fill_value=a.capacity)
    before = jnp.cumulative_sum(kept, dtype=a.indptr.dtype, include_initial=True)
    parts = take(a.data, order), take(a.indices, order), before[a.indptr]
    return CSR.tree_unflatten(a.shape, parts)


def to_bcoo(matrix: CSR) -> Any:
    places = jnp.stack(matrix._places(), axis=-1)
    return sparse.BCOO((matrix._used_data(), places), shape=matrix.shape)


def to_bcsr(matrix: CSR) -> Any:
    parts = matrix._used_data(), matrix._places()[1], matrix.indptr
    return sparse.BCSR(parts, shape=matrix.shape)
