"""The CUDA side: each thread's work and the lowering anywhere, and the kernels on a GPU."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from sparse.cases import FAILED, A, untidy
from support import EXAMPLES, assert_close, lowered, needs_gpu, needs_nvcc, normal

import jax_ops as jo
from jax_ops._base import _jax
from jax_ops.sparse import CSR, _kernels, adam_update, embedding, embedding_grad, sampled_matmul


@pytest.fixture(scope="module")
def threads():
    return jo.load(Path(__file__).with_name("cuda_on_host.cc"))


def test_products(threads):
    a, twin = untidy(9, 6, 50)
    x, y, coo = normal(2, 6, 5), normal(9, 5), twin.tocoo()
    dense, dots = twin.toarray(), (y[coo.row] * x[:, coo.col]).sum(-1)
    rows = np.append(coo.row, [9] * 3)
    expected = dense @ x, [dense.T @ y] * 2, np.pad(dots, [(0, 0), (0, 3)]), [rows] * 2
    assert_close(threads.products(a.data, a.indices, a.indptr, x, y), list(map(np.array, expected)))


@pytest.mark.parametrize("csr", [True, False])
def test_check_of_every_small_structure(threads, csr):
    cases = np.array(list(itertools.product(range(-1, 4), repeat=5 if csr else 3)), np.int32)
    indices, ends = cases[:, :2], cases[:, 2:]
    count = ends[:, -1:]
    in_range = ((indices >= 0) & (indices < 3) | (np.arange(2) >= count)).all(1)
    ordered = (ends[:, 0] == 0) & (np.diff(ends) >= 0).all(1) if csr else count[:, 0] >= 0
    expected = in_range & ordered & (count[:, 0] <= 2)
    np.testing.assert_array_equal(threads.sound(indices, ends, csr=csr), expected)


def test_update(threads):
    tables = [normal(2, 5, 3, seed=seed) ** 2 for seed in range(3)]
    rest = normal(3, 3), np.int32([3, 0, 5]), np.float32([0.1, 0.9, 0.99, 1e-8, 2, 3])
    expected = jax.vmap(lambda *xs: _kernels._adam(*xs, *map(jax.numpy.asarray, rest)))(*tables)
    assert_close(threads.adam(*tables, *rest), expected)


def test_merge_by_sorting_agrees_with_the_cpu_kernel():
    args = normal(6, 3), np.int32([3, 5, 0, 3, 5, 4])
    merged = jax.jit(lambda *args: _kernels.merge_rows(*args, m=5))(*args)
    assert_close(merged, _kernels.ops().merge_rows(*args, m=5))


@pytest.mark.parametrize("empty", [False, True])
def test_transpose_by_sorting_agrees_with_the_cpu_kernel(empty):
    a = CSR(np.float32([]), [], [0, 0], (1, 6)) if empty else untidy(9, 6, 50)[0]
    reference = _kernels.ops().csr_transpose._definition.reference
    assert_close(jax.jit(lambda *parts: reference(*parts, n=6))(a.data, a.indices, a.indptr), a.T)


def built_in(a, x, table):
    grads = jax.grad(lambda d, x: ((a.with_data(d).T.T @ x) ** 2).sum(), (0, 1))(a.data, x)
    ids = np.array([3, 1, 3])
    grad = embedding_grad(table, ids, embedding(table, ids))
    updated = adam_update(table, 0 * table, table**2, grad, 1, 0.1)
    return grads, a @ x[:, 0], sampled_matmul(a, table, x).data, updated, CSR.from_dense(x, 30)


def test_built_in_kernels_lower_for_cuda():
    if "cuda" not in _kernels.ops().csr_matmul.platforms:
        pytest.skip("jax_ops was built without CUDA")
    text = lowered(built_in, untidy(9, 6, 50)[0], normal(6, 5), normal(9, 5), platform="cuda")
    names = {op.name for op in _kernels.ops() if f'op = "{op.name}"' in text}
    unused = {"csr_transpose", "merge_rows", "sgd_update"}
    assert names == {op.name for op in _kernels.ops()} - unused


@needs_gpu
def test_a_gpu_computes_what_the_cpu_does():
    args = untidy(9, 6, 50)[0], normal(6, 5), normal(9, 5)
    cpu, gpu = (jax.device_put(args, jax.devices(name)[0]) for name in ("cpu", "cuda"))
    assert_close(jax.jit(built_in)(*gpu), jax.jit(built_in)(*cpu), 1e-3)
    with pytest.raises(FAILED, match="out of range for 1 columns"):
        jax.device_put(
            CSR([1.0], [1], [0, 1], (1, 1)), gpu[1].device
        ).to_dense().block_until_ready()


@needs_nvcc
@pytest.mark.slow
def test_a_users_kernels_build_for_cuda(monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    if not _jax.has_cuda_device():
        monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "80")
    ops, a = jo.load(EXAMPLES / "sparse_transpose.cc"), CSR.from_dense(A)
    assert 'op = "transpose"' in lowered(ops.transpose, a, platform="cuda")
    assert_close(ops.transpose(a).to_dense(), A.T)
