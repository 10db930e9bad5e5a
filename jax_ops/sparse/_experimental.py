"""Between CSR and jax.experimental.sparse, whose padding has indices past the end."""

from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_ops.sparse import _indices

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

Parts = tuple[jax.Array, jax.Array, jax.Array, tuple[int, ...]]  # The arguments of CSR.


def module() -> ModuleType:
    from jax.experimental import sparse  # Slow to import, and seldom needed.

    return sparse


def _require(owner: str, matrix: "BCOO | BCSR", kind: type) -> None:
    if not isinstance(matrix, kind):
        raise TypeError(f"{owner}: expected a {kind.__name__}, not {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"{owner}: {matrix} must have two dimensions. Use jax.vmap for a batch")


def from_bcoo(owner: str, matrix: "BCOO") -> Parts:
    _require(f"{owner}.from_bcoo", matrix, module().BCOO)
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
    return matrix.data[order], columns[order], indptr, (m, n)


def from_bcsr(owner: str, matrix: "BCSR") -> Parts:
    _require(f"{owner}.from_bcsr", matrix, module().BCSR)
    return matrix.data, matrix.indices, matrix.indptr, matrix.shape
