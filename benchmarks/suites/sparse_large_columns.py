"""Sparse products with 64 columns at ten million entries.

The method is that of the [suite at a million entries](sparse.md). The peers take seconds, so
each is timed for one call, after one that warms up. The fastest peer and jax_ops are then timed
again, for the median of three calls.
"""

from collections.abc import Iterator

from benchmarks import sparse_matrices as sparse
from benchmarks.harness import Row


def run() -> Iterator[Row]:
    for kind in sparse.KINDS:
        a = sparse.matrix(10**7, kind)
        yield sparse.product_row(a, kind, 64, turns=1)
