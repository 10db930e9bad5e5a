"""Python ops, which see SciPy matrices."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from sparse.cases import FAILED, A, R
from support import assert_close

import jax_ops as jo
from jax_ops.sparse import CSR, RowSparse


@jo.op("flip(a: csr T[m, n]) -> csr T[n, m]", dtypes=["float32"])
def flip_csr(a):
    assert isinstance(a, scipy.sparse.csr_array)
    return a.T


@jo.op("flip(a: rows T[m, n]) -> rows T[n, m]", dtypes=["float32"])
def flip_rows(a):
    return a.T


@jo.op("gram(a: csr T[m, n], *, room: int) -> (product: csr(room) T[m, m], trace: T)")
def gram(a, *, room):
    return a @ a.T, (a @ a.T).trace()


def test_overloads_of_python_ops():
    flip = jo.sparse.overloaded(flip_csr, flip_rows)
    assert_close(jax.jit(flip)(CSR.from_dense(A, 12)).to_dense(), A.T)
    assert_close(flip(RowSparse.from_dense(R, 3)).to_dense(), R.T)
    stack = np.stack([A, A * (A > 2)])
    assert_close(jax.vmap(flip)(CSR.from_dense(stack)).to_dense(), stack.mT)
    with pytest.raises(ValueError, match="must share a name and differ in storage"):
        jo.sparse.overloaded(flip_csr, gram)


def test_result_is_held_to_its_capacity():
    result = gram(CSR.from_dense(A), room=11)
    assert_close((result.product.to_dense(), result.trace), (A @ A.T, (A * A).sum()))
    with pytest.raises(FAILED, match="its result product needs a capacity of 9, but has 4"):
        jax.block_until_ready(gram(CSR.from_dense(A), room=4))


def test_result_is_held_to_its_shape():
    same = jo.op("flip(a: rows float32[m, n]) -> rows float32[n, m]")(lambda a: a)
    with pytest.raises(FAILED, match=r"result out has shape \(5, 3\), where \(3, 5\) is due"):
        jax.block_until_ready(same(RowSparse.from_dense(R)))


def test_result_is_held_to_its_dtype():
    whole = jo.op("whole(a: csr float32[m, n]) -> csr float32[m, n]")(lambda a: a.astype(np.int32))
    with pytest.raises(FAILED, match="returned int32 for out, where float32 is due"):
        jax.block_until_ready(whole(CSR.from_dense(A)))


def test_scipy_never_sees_a_malformed_matrix():
    with pytest.raises(FAILED, match=r"flip: a is malformed: indices\[0\] is 9"):
        jax.block_until_ready(flip_csr(CSR([1.0], [9], [0, 1], (1, 2))))


@pytest.mark.parametrize("matrix", [CSR.from_dense(A, 12), RowSparse.from_dense(R, 3)], ids=repr)
def test_like_result_is_given_as_values(matrix):
    storage = "csr" if isinstance(matrix, CSR) else "rows"
    double = jo.op(f"double(a: {storage} float32[m, n]) -> like a")(lambda a: 2 * a.data)
    assert_close(double(matrix).to_dense(), 2 * matrix.to_dense())


@pytest.mark.parametrize(
    ("schema", "matrix"),
    [
        ("(a: csr float32[m, n]) -> like a", CSR([1.0, 4.0], [1, 0], [0, 2], (1, 2))),
        ("(a: csr(c) float32[m, n]) -> float32[c]", CSR([1.0, 4.0], [1, 0], [0, 2], (1, 2))),
        ("(a: rows float32[m, n]) -> like a", RowSparse([[1.0], [4.0]], [1, 0], (2, 1))),
    ],
)
def test_values_are_refused_after_scipy_has_sorted_the_argument(schema, matrix):
    in_place = jo.op(f"scaled{schema}")(lambda a: 1 / a.max() * a.data)
    with pytest.raises(FAILED, match=r"reordered the entries of a, .* on a.copy\(\)"):
        jax.block_until_ready(in_place(matrix))
    on_copy = jo.op(f"scaled{schema}")(lambda a: 1 / a.copy().max() * a.data)
    assert jax.tree.leaves(on_copy(matrix))[0].ravel().tolist() == [0.25, 1]
    assert jax.tree.leaves(in_place(matrix.sum_duplicates()))[0].ravel().tolist() == [1, 0.25]


def test_solver_with_an_implicit_gradient():
    @jo.op("solve(a: csr T[n, n], b: T[n]) -> T[n]", dtypes=["float32"])
    def solve(a, b):
        return scipy.sparse.linalg.spsolve(a, b)

    @solve.def_vjp
    def _(inputs, x, dx):
        a, _ = inputs
        db = solve(a.T, dx)
        ones = a.with_data(np.ones(a.capacity, a.dtype))
        return -jo.sparse.sampled_matmul(ones, db[..., None], x[..., None]), db

    a, b = CSR.from_dense(A[:, :3] + np.eye(3, dtype=np.float32)), A[0, :3]
    ours = jax.grad(lambda d, b: solve(a.with_data(d), b).sum(), (0, 1))
    dense = jax.grad(
        lambda d, b: jax.numpy.linalg.solve(a.with_data(d).to_dense(), b).sum(), (0, 1)
    )
    assert_close(ours(a.data, b), dense(a.data, b))
