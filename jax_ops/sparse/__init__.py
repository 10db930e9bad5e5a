"""Sparse matrices, for custom ops and with kernels of their own. See docs/sparse.md."""

from jax_ops._core.overloads import overloaded
from jax_ops.sparse._csr import CSR, sampled_matmul
from jax_ops.sparse._embedding import adam_update, embedding, embedding_grad, sgd_update
from jax_ops.sparse._matrix import matmul
from jax_ops.sparse._rows import RowSparse

__all__ = [
    "CSR",
    "RowSparse",
    "adam_update",
    "embedding",
    "embedding_grad",
    "matmul",
    "overloaded",
    "sampled_matmul",
    "sgd_update",
]
