"""Ops that users write on sparse matrices."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sparse.cases import FAILED, A, R
from support import EXAMPLES, assert_close

import jax_ops as jo
from jax_ops.sparse import CSR, RowSparse

SOURCE = """
#include <jax_ops/sparse.h>

struct Matvec {
  template <class T, class I>
  JO_FN void operator()(jo::CsrIn<T, I> a, jo::In<T, 1> x, jo::Out<T, 1> y) const {
    for (int64_t i = 0; i < a.dim(0); ++i) {
      y[i] = 0;
      for (I e = a.indptr[i]; e < a.indptr[i + 1]; ++e) y[i] += a.data[e] * x[a.indices[e]];
    }
  }
};
void positive(jo::In<float, 2> x, int64_t, jo::CsrOut<float> result) {
  int64_t count = 0;
  for (float value : x) count += value > 0;
  auto out = result.reserve(count);
  for (int i = 0, e = 0; i < x.dim(0); out.indptr[++i] = e) {
    for (int j = 0; j < x.dim(1); ++j) {
      if (x(i, j) > 0) out.indices[e] = j, out.data[e++] = x(i, j);
    }
  }
}
void scale(jo::CsrIn<float> a, jo::In<float> s, jo::Acc<float, 1> out) {
  for (int64_t e = 0; e < a.count(); ++e) out[e] += a.data[e] * *s;
}
void add_rows(jo::Batch<jo::Mut<float, 2>> table, jo::Batch<jo::RowsIn<float>> g) {
  for (int64_t item = 0; item < g.count(); ++item) {
    for (int64_t e = 0; e < g[item].count(); ++e) {
      for (int j = 0; j < g.dim(1); ++j) table[item](g[item].indices[e], j) += g[item].data(e, j);
    }
  }
}
void total_dense(jo::In<float, 2>, jo::Out<float> y) { *y = 1; }
void total_csr(jo::CsrIn<float>, jo::Out<float> y) { *y = 2; }

JO_LIBRARY(m) {
  m.op("matvec(a: csr[I] T[m, n], x: T[n]) -> T[m]")
      .each<jo::With<float, int32_t>, jo::With<float, int64_t>>(Matvec{}).autodiff();
  m.op("positive(x: float32[m, n], *, room: int) -> csr(room) float32[m, n]").each(positive);
  m.op("scale(a: csr float32[m, n], s: float32) -> like a").each(scale);
  m.op("add_rows(table: mut float32[m, n], g: rows float32[m, n])").cpu(add_rows);
  m.op("which(a: float32[m, n]) -> float32");
  m.op("which(a: csr float32[m, n]) -> float32");
  m.op("which").each(total_csr);
  m.op("which").each(total_dense);
}
"""


@pytest.fixture(scope="module")
def example():
    return jo.load(EXAMPLES / "sparse_transpose.cc")


@pytest.fixture
def ops():
    return jo.load_inline(SOURCE)


def test_storage_picks_the_kernel(example):
    csr, rows = example.transpose(CSR.from_dense(A)), example.transpose(RowSparse.from_dense(R))
    expected = scipy.sparse.csr_array(A).T.tocsr()
    assert_close(csr, (expected.data, expected.indices, expected.indptr))
    assert (type(csr), csr.shape, type(rows), rows.shape) == (CSR, (5, 3), RowSparse, (3, 5))
    assert_close(rows.to_dense(), R.T)
    assert_close(example.transpose(a=A), A.T)


@pytest.mark.parametrize(("kind", "dense"), [(CSR, A), (RowSparse, R)])
def test_state_and_attributes(example, kind, dense):
    result = jax.jit(lambda a: example.decayed_transpose(a, decay=0.5))(kind.from_dense(dense, 12))
    assert_close(result.to_dense(), (dense * 0.5 ** np.arange(dense.shape[1])).T)


def test_rule_in_cpp_follows_unsorted_entries(example):
    a = CSR([2.0, 5.0, 1.0, 7.0, 9.0], [1, 0, 1, 2, 0], [0, 3, 4], (2, 3))
    weights = np.arange(6.0, dtype=np.float32).reshape(3, 2)
    grad = jax.grad(lambda d: (example.transpose(a.with_data(d)).to_dense() * weights).sum())
    assert_close(grad(a.data), np.array([2, 0, 2, 5, 0]))


def test_vmap_over_values_and_over_structures(example):
    a = CSR.from_dense(A)
    scaled = jax.vmap(lambda s: example.transpose(a * s))(jnp.array([1.0, 2.0]))
    assert_close(scaled.to_dense(), np.stack([A.T, 2 * A.T]))
    stack = np.stack([A, A[::-1] * (A[::-1] > 1)])
    assert_close(jax.vmap(example.transpose)(CSR.from_dense(stack)).to_dense(), stack.mT)


def test_half_values_and_wide_indices(example, x64):
    a = CSR.from_dense(A.astype(jnp.bfloat16))
    wide = CSR(a.data, a.indices.astype(np.int64), a.indptr, a.shape)
    assert_close(example.transpose(wide).to_dense(), A.T)
    wrapping = CSR([1.0], np.array([2**32]), [0, 1], (1, 3))
    with pytest.raises(FAILED, match="out of range for 3 columns"):
        jax.block_until_ready(example.transpose(wrapping))
    with pytest.raises(ValueError, match=r"a is too large for int32 indices. Declare it as csr\["):
        example.transpose(CSR([1.0], [0], [0, 1], (1, 2**32)))


@pytest.mark.parametrize(
    ("matrix", "text"),
    [
        (lambda: CSR([1.0, 1.0], [0, 3], [0, 1, 2], (2, 3)), r"indices\[1\] is 3, .* 3 columns"),
        (lambda: CSR([1.0, 1.0], [0, 1], [0, 2, 1], (2, 3)), "indptr decreases from 2 to 1"),
        (lambda: RowSparse([[1.0]], [-1], (2, 1)), r"indices\[0\] is -1, .* 2 rows"),
        (lambda: RowSparse([[1.0]], [0], (2, 1), count=2), "count is 2, but the capacity is 1"),
    ],
)
def test_structure_is_checked_before_the_kernel(example, matrix, text):
    with pytest.raises(FAILED, match=f"argument 1 is malformed: {text}"):
        jax.block_until_ready(jax.jit(example.transpose)(matrix()))


def test_a_result_may_use_less_than_its_capacity_but_not_more(ops):
    result = ops.positive(A - 2, room=6)
    assert (result.capacity, result.count) == (6, 4)
    assert_close(result.to_dense(), np.maximum(A - 2, 0))
    with pytest.raises(FAILED, match="needs a capacity of 9, but has 6"):
        jax.block_until_ready(ops.positive(A, room=6))


def test_index_dtype_variable_and_autodiff(ops, x64):
    a, x = CSR.from_dense(A), np.arange(5, dtype=np.float32)
    wide = CSR(a.data, a.indices.astype(np.int64), a.indptr, a.shape)
    for matrix in (a, wide):
        product = lambda d, x: ops.matvec(matrix.with_data(d), x)  # noqa: B023
        assert_close(jax.jvp(product, (a.data, x), (a.data, x)), (A @ x, 2 * A @ x))


def test_mut_beside_a_sparse_argument(ops):
    assert_close(ops.add_rows(np.ones_like(R), RowSparse.from_dense(R, 4)), R + 1)


def test_bare_name_finds_the_overload_by_its_kernel(ops):
    assert (ops.which(A), ops.which(CSR.from_dense(A))) == (1, 2)


def test_python_rules_see_matrices(ops):
    @ops.scale.def_vjp
    def _(inputs, _, dout):
        a, s = inputs
        return dout * s, (dout.data * a.data).sum(-1)

    ops.matvec.def_transpose(lambda inputs, dy: dy @ inputs[0], "x")
    a, x = CSR.from_dense(A), np.arange(5, dtype=np.float32)
    grads = jax.grad(lambda d, s: ops.scale(a.with_data(d), s).data.sum(), (0, 1))(a.data, 3.0)
    assert_close(grads, (np.full(9, 3), A.sum()))
    assert_close(jax.grad(lambda x: ops.matvec(a, x).sum())(x), A.sum(0))


def test_jvp_rule_and_reference(ops):
    ops.scale.def_jvp(lambda xs, y, ds: y.with_data(ds[0].data * xs[1] + xs[0].data * ds[1]))
    ops.matvec.def_reference(lambda a, x: a @ x)
    a, x = CSR.from_dense(A), np.arange(5, dtype=np.float32)
    assert_close(jax.jacfwd(lambda s: ops.scale(a, s).to_dense())(2.0), A)
    assert_close(jax.hessian(lambda x: (ops.matvec(a, x) ** 2).sum())(x), 2 * A.T @ A)


def test_a_cotangent_of_another_structure_is_refused(ops):
    ops.scale.def_vjp(lambda inputs, _, dout: (dout.T.T, None))
    a = CSR.from_dense(A)
    with pytest.raises(TypeError, match=r"Return a.with_data\(values\)"):
        jax.grad(lambda d: ops.scale(a.with_data(d), 2.0).data.sum())(a.data)


def test_bad_calls(ops):
    a = CSR.from_dense(A)
    assert list(inspect.signature(ops.matvec).parameters) == ["a", "x"]
    with pytest.raises(ValueError, match=r"x has n=4, but a has n=5. Schema: matvec\(a: csr\[I\]"):
        ops.matvec(a, np.ones(4, np.float32))
    with pytest.raises(TypeError, match=r"a must be a jax_ops\.sparse\.CSR, not ndarray"):
        ops.matvec(A, A[0])
    with pytest.raises(TypeError, match="x must be dense, not CSR"):
        ops.matvec(a, a)
    with pytest.raises(TypeError, match=r"which: no overload takes \(rows\)"):
        ops.which(RowSparse.from_dense(R))
    with pytest.raises(TypeError, match="it is overloaded, so choose one"):
        ops.which.def_reference(jnp.sum)
    assert ops.which.overload("csr").schema == "which(a: csr float32[m, n]) -> float32"


def test_kernel_must_take_the_schemas_storage():
    source = """#include <jax_ops/sparse.h>
    void f(jo::RowsIn<float>, jo::Out<float>) {}
    JO_LIBRARY(m) { m.op("f(a: csr float32[m, n]) -> float32").each(f); }"""
    with pytest.raises(jo.SchemaError, match=r"must take a, which is csr .* as jo::CsrIn<T>"):
        jo.load_inline(source)


def seven(inputs, outputs, dy):
    return inputs[0].with_data(7 * jnp.ones_like(inputs[0].data))


def test_a_pickle_keeps_the_rules_of_overloads(ops):
    one, a = ops.which.overload("csr"), CSR.from_dense(A)
    one.def_vjp(seven)
    joined = jo.sparse.overloaded(one, ops.which.overload("dense"))
    for which in pickle.loads(pickle.dumps([ops.which, one, joined])):
        gradient = jax.grad(lambda data, which: which(a.with_data(data)))
        assert_close(gradient(a.data, which), np.full(9, 7))


def thrice(inputs, *_):
    return inputs[0].with_data(3 * jnp.ones(9))


def times_tangent(inputs, outputs, tangents):
    return 3 * tangents[0]


def times_cotangent(inputs, dy):
    return 3 * dy.data


def tripled(a):
    return 3 * a


def tripled_values(a):
    return 3 * a.data


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        ("def_jvp", times_tangent),
        ("def_vjp", thrice),
        ("def_transpose", times_cotangent),
        ("def_reference", tripled),
    ],
)
def test_a_pickle_keeps_each_kind_of_rule(method, rule):
    op, a = jo.op("triple(a: csr float32[m, n]) -> like a")(tripled_values), CSR.from_dense(A)
    getattr(op, method)(rule)
    for _ in range(2):
        op = pickle.loads(pickle.dumps(op))
    assert_close(jax.grad(lambda data: op(a.with_data(data)).data.sum())(a.data), np.full(9, 3))


def test_an_example_may_end_with_attributes(ops):
    ops.positive.def_example(lambda rng: (A, {"room": 9}))
    assert "bounds" in jo.testing.opcheck(ops.positive).passed
