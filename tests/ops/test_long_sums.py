"""Hand-written sums of millions of equal float32 terms, which a plain loop gets 9% wrong."""

import jax
import numpy as np
import pytest
from support import kernels

from jax_ops.nn import _rows
from jax_ops.sparse import CSR, RowSparse, matmul, sampled_matmul

N = 10_000_000
TERM = np.float32(0.1)


def assert_is_sum(actual, count=N):
    np.testing.assert_allclose(actual, count * np.float64(TERM), rtol=2e-6)


def test_the_sum_of_a_kernel():
    assert_is_sum(kernels("items").total(np.full(N, TERM)))


def test_the_sum_of_a_row_kernel():
    # jo.nn leaves so long a row to XLA, unless there are hundreds.
    y = _rows.library().rms_norm(np.full(N, TERM), np.ones(N, np.float32), eps=0.0)
    np.testing.assert_allclose(y[0], 1, rtol=2e-6)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_a_long_sparse_row_and_a_long_column(k):
    count = N // 8
    data, zeros = np.full(count, TERM), np.zeros(count, np.int32)
    row = CSR(data, zeros, np.int32([0, count]), (1, 1))
    assert_is_sum(row @ np.ones((1, k), np.float32), count)
    # The long column is one of many, as a regression's intercept is.
    columns = np.stack([zeros, np.arange(1, count + 1, dtype=np.int32)], 1).ravel()
    ends = 2 * np.arange(count + 1, dtype=np.int32)
    design = CSR(np.repeat(data, 2), columns, ends, (count, count + 1))
    sums = np.asarray(matmul(design, np.ones((count, k), np.float32), transpose=True))
    assert_is_sum(sums[0], count)
    assert (sums[1:] == TERM).all()


def test_a_sampled_product_and_merged_rows():
    count = N // 8
    terms, one = np.full((1, count), TERM), CSR.from_dense(np.ones((1, 1), np.float32))
    assert_is_sum(jax.jit(sampled_matmul)(one, terms, np.ones_like(terms)).data, count)
    rows = RowSparse(terms.T, np.zeros(count, np.int32), (3, 1))
    assert_is_sum(rows.sum_duplicates().data[0], count)
