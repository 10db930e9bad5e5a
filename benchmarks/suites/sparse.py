"""Sparse products and transposition at a million entries.

Matrices are square and float32, with ten entries a row on average in random columns. Row lengths
are multinomial with equal weights ("uniform") or Pareto weights of shape 1.5 ("power-law"). "JAX"
is the faster of BCOO and BCSR of jax.experimental.sparse, told that their indices are sorted and
distinct. The times of jax_ops include its check of the structure. Gradients are those for the
values and the dense operand, with the product itself.

Contenders take turns. A turn is the median of at least three calls and 60 ms, but ends once it has
taken two seconds, and a figure is the median of the turns. A peer that takes 1.5 times as long as
the best peer stops after two turns, or after one if its call takes over a second.
"""

from collections.abc import Iterator

from benchmarks import sparse_matrices as sparse
from benchmarks.harness import Row


def run() -> Iterator[Row]:
    for kind in sparse.KINDS:
        a = sparse.matrix(10**6, kind)
        yield sparse.product_row(a, kind, 1, turns=7)
        yield sparse.product_row(a, kind, 64, turns=5)
        yield sparse.gradient_row(a, kind, 1, turns=5)
        yield sparse.gradient_row(a, kind, 64, turns=2)
        yield sparse.transpose_row(a, kind, turns=5)
