"""Sparse products with a vector, and transposition, at ten million entries.

The method is that of the [suite at a million entries](sparse.md).
"""

from collections.abc import Iterator

from benchmarks import sparse_matrices as sparse
from benchmarks.harness import Row


def run() -> Iterator[Row]:
    for kind in sparse.KINDS:
        a = sparse.matrix(10**7, kind)
        yield sparse.product_row(a, kind, 1, turns=5)
        yield sparse.gradient_row(a, kind, 1, turns=2)
        yield sparse.transpose_row(a, kind, turns=3)
