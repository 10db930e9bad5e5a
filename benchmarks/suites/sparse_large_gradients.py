"""Gradients of sparse products with 64 columns at ten million entries.

The method is that of the [suite at a million entries](sparse.md). There are two turns.
"""

from collections.abc import Iterator

from benchmarks import sparse_matrices as sparse
from benchmarks.harness import Row


def run() -> Iterator[Row]:
    for kind in sparse.KINDS:
        a = sparse.matrix(10**7, kind)
        yield sparse.gradient_row(a, kind, 64, turns=2)
