"""A sample of the example ops. sweep.py checks them all, and the built-in ones."""

import numpy as np
from support import EXAMPLES, example, normal

import jax_ops as jo
from jax_ops.testing import opcheck

VALUES = {"bounds", "inputs", "outputs", "determinism", "dtypes", "sizes", "vmap", "sharding"}


def test_an_op_with_a_narrow_domain():
    assert VALUES | {"jvp", "vjp", "second order"} <= set(opcheck(example("kepler").kepler).passed)


def test_a_sparse_op_with_made_and_given_matrices():
    transpose = jo.load(EXAMPLES / "sparse_transpose.cc").transpose
    report = opcheck(transpose.overload("csr"))
    assert VALUES | {"vjp"} <= set(report.passed)
    assert not report.refused
    rows = jo.sparse.RowSparse(normal(2, 3), np.array([3, 1], np.int32), (4, 3))
    assert "vmap" in opcheck(transpose, rows).passed
