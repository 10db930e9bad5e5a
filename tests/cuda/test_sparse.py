"""jo.sparse on a GPU against NumPy: with its CUDA kernels, and as XLA runs it without them."""

import contextlib
import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from simulator import fresh_builtins, on_gpu, simulated
from sparse.cases import FAILED, untidy, untidy_rows
from support import assert_close, needs_nvcc, normal

from jax_ops._build import nvrtc
from jax_ops._native.kernel import BridgeKernel
from jax_ops.sparse import (
    CSR,
    RowSparse,
    _kernels,
    adam_update,
    embedding,
    embedding_grad,
    sampled_matmul,
    sgd_update,
)

needs_nvrtc = pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed")
WAYS = [
    pytest.param("nvcc", marks=[needs_nvcc, pytest.mark.slow]),
    pytest.param("no nvcc", marks=needs_nvrtc),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=WAYS)
def library(request):
    with_nvcc = request.param == "nvcc"
    with fresh_builtins():
        with on_gpu() if with_nvcc else mock.patch.dict("os.environ", JAX_OPS_CUDA="0"):
            ops = _kernels.ops()
        kernels = ops.csr_matmul._definition.kernels
        ours = [isinstance(k, BridgeKernel) for (on, _), k in kernels.items() if on == "cuda"]
        assert ours == [with_nvcc] * 4
        yield ops


@pytest.fixture(autouse=True)
def gpu(library):
    with on_gpu():
        yield


@pytest.mark.parametrize(
    "dtype, index, columns",
    [("f4", "i4", 1), ("f4", "i4", 17), ("f8", "i4", 5), ("f4", "i8", 5), ("f8", "i8", 70)],
)
@pytest.mark.slow
def test_products_and_their_gradients(dtype, index, columns, x64):
    a, twin = untidy(9, 6, 50, dtype, np.dtype(index).type)
    x, dy = normal(2, 6, columns, dtype=dtype), normal(2, 9, columns, dtype=dtype)
    coo, dense = twin.tocoo(), twin.toarray()

    @jax.jit
    def ours(a, x, dy):
        y, pull = jax.vjp(lambda data, x: jax.vmap(a.with_data(data).__matmul__)(x), a.data, x)
        return y, pull(dy), sampled_matmul(a, dy[0], x[0]).data, a.T.to_dense()

    dots = np.pad((dy[:, coo.row] * x[:, coo.col]).sum(-1), [(0, 0), (0, 3)])
    due = dense @ x, (dots.sum(0), dense.T @ dy), dots[0] * np.pad(coo.data, (0, 3)), dense.T
    assert_close(ours(a, x, dy), due, 1e-4 if dtype == "f4" else 1e-12)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_matrices_with_no_entries(shape):
    a, x = untidy(*shape, 0)[0], normal(shape[1], 2)
    y, pull = jax.vjp(lambda data, x: a.with_data(data) @ x, a.data, x)
    assert_close((y, pull(y)), (np.zeros((shape[0], 2)), np.zeros(3), 0 * x))


def test_conversions():
    rows, dense = untidy_rows()
    assert_close(jax.jit(RowSparse.to_dense)(rows), dense)
    assert_close(jax.jit(lambda x: CSR.from_dense(x, 8).to_dense())(dense), dense)
    with pytest.raises(FAILED, match="needs a capacity"):
        jax.jit(lambda x: CSR.from_dense(x, 2).to_dense())(dense).block_until_ready()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_embeddings_updates(dtype, x64):
    table, ids = normal(5, 3, dtype=jax.numpy.dtype(dtype)), np.int32([3, 1, 3])
    zeros = np.zeros((5, 3), "f8" if dtype == "float64" else "f4")
    grad = embedding_grad(table, ids, embedding(table, ids))
    wide = table.astype(np.float64)
    dense = wide * np.bincount(ids, minlength=5)[:, None]
    tol = 2e-2 if table.itemsize == 2 else 1e-5
    assert_close(sgd_update(table, grad, 0.5), wide - 0.5 * dense, tol)
    due = wide - 0.5 * np.sign(dense), 0.1 * dense, 0.001 * dense**2
    assert_close(adam_update(table, zeros, 0 * zeros, grad, 1, 0.5), due, tol)
    with pytest.raises(FAILED, match="step counts from 1"):
        step = jax.jit(lambda step: adam_update(table, zeros, 0 * zeros, grad, step, 0.5))
        jax.block_until_ready(step(0))


def test_a_bad_id_gives_nan_or_else_an_error():
    table, ids = normal(5, 3), np.int32([[3, -1], [5, 0]])
    rows, pull = jax.vjp(lambda table: embedding(table, ids), table)
    assert_close(rows, np.array([[table[3], [np.nan] * 3], [[np.nan] * 3, table[0]]]), 0)
    assert_close(pull(np.ones_like(rows))[0][:, 0], np.float32([1, 0, 0, 1, 0]))
    with pytest.raises(FAILED, match="out of range"):
        sgd_update(table, embedding_grad(table, ids, rows), 0.5).block_until_ready()
    with pytest.raises(FAILED, match=r"embedding: .* out of range"):
        embedding(table.astype(np.int32), ids).block_until_ready()


def test_a_lookup_does_not_wait():
    table, ids = normal(5, 3), np.int32([[3, 1], [4, 3]])
    with simulated() as device:
        assert_close(jax.jit(jax.vmap(embedding, (None, 0)))(table, ids), table[ids], 0)
        assert device.activity().waits == 0


@pytest.mark.parametrize("csr", [True, False])
def test_every_small_structure_is_judged_rightly(library, csr):
    check = jax.jit(lambda *a: library.csr_rows(*a, n=2) if csr else library.row_sparse(*a, m=2))
    for *ends, first, second in itertools.product(range(-1, 3), repeat=5 if csr else 3):
        ordered = ends[0] == 0 and sorted(ends) == ends if csr else ends[0] >= 0
        sound = ordered and all(index in (0, 1) for index in (first, second)[: ends[-1]])
        with contextlib.nullcontext() if sound else pytest.raises(FAILED):
            check(np.int32([first, second]), np.int32(ends)).block_until_ready()
