"""The built-in products, and the derivatives of all that is built in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sparse.cases import untidy, untidy_rows
from support import assert_close, normal

from jax_ops.sparse import CSR, matmul, sampled_matmul


def whole(*shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return np.round(2 * normal(*shape)).astype(dtype)


@jax.jit
def all_products(a, x, y):
    return a @ x, matmul(a, y, transpose=True), sampled_matmul(a, y, x).data


def assert_products_match(ours, twin, k, dtype=np.float32):
    (m, n), coo = twin.shape, twin.tocoo()
    x, y = whole(n, k, dtype=dtype), whole(m, k, dtype=dtype)
    results = all_products(ours, x, y)
    x, y = x.astype(twin.dtype), y.astype(twin.dtype)
    sampled = np.pad(coo.data * (y[coo.row] * x[coo.col]).sum(1), (0, 3))
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_close(results, (twin @ x, twin.T @ y, sampled), tol=0)


@pytest.mark.parametrize("k", [1, 3, 8, 64, 127])
def test_widths(k):
    assert_products_match(*untidy(40, 23, 1500), k)


@pytest.mark.parametrize("k", [1, 2, 9])
def test_large_enough_for_threads(k):
    assert_products_match(*untidy(20000, 3001, 150000), k)


def test_a_result_too_large_for_the_cache():
    # Only some of its rows are aligned for streaming stores.
    (ours, twin), x = untidy(120000, 50, 3000), whole(50, 72)
    assert np.array_equal(ours @ x, twin.astype(np.float32) @ x)


@pytest.mark.parametrize(
    ("dtype", "index", "k"),
    [
        (np.float64, np.int32, 1),
        (np.float64, np.int64, 37),
        (np.float32, np.int64, 1),
        (np.float16, np.int32, 2),
        (np.int32, np.int32, 2),
        (np.complex64, np.int64, 2),
    ],
)
def test_dtypes(x64, dtype, index, k):
    ours, twin = untidy(12, 7, 60, dtype, index)
    assert ours.indices.dtype == index
    assert_products_match(ours, twin, k, dtype)


def test_a_nan_stays_in_its_row():
    a = CSR([1.0, np.nan, 2.0], [0, 0, 1], [0, 1, 2, 3], (3, 2))
    np.testing.assert_array_equal(a @ jnp.ones(2), [1, np.nan, 2])


def small(kind):
    if kind == "rows":
        return untidy_rows()
    ours, twin = untidy(5, 3, 12)
    return ours, twin.toarray()


@pytest.mark.parametrize("kind", ["csr", "rows"])
def test_either_side_and_transposed(kind):
    a, dense = small(kind)
    for shape in [(), (4,)]:
        x, y = whole(3, *shape), whole(5, *shape)
        assert_close((a @ x, y.T @ a), (dense @ x, y.T @ dense))
        assert_close(jnp.asarray(y.T) @ a, y.T @ dense)
        assert_close(matmul(a, y, transpose=True), dense.T @ y)
        assert_close(matmul(x.T, a, transpose=True), x.T @ dense.T)
    assert_close(a @ whole(2, 3, 4), dense @ whole(2, 3, 4))


def densifier(a):
    """The dense matrix as a function of the values, in plain JAX."""
    count, indices = int(a.count), np.asarray(a.indices)
    at = indices[:count]
    if isinstance(a, CSR):
        at = np.repeat(np.arange(a.shape[0]), np.diff(a.indptr)), at
    return lambda data: jnp.zeros(a.shape).at[at].add(data[:count])


# The storage, the dense operand's shape, ours, and the same on a dense matrix.
FUNCTIONS = {
    "vector": ("csr", (3,), lambda a, x: a @ x, None),
    "left matrix": ("csr", (4, 5), lambda a, x: x @ a, None),
    "transpose": ("csr", (5, 2), lambda a, x: a.T @ x, None),
    "sampled": (
        "csr",
        (5, 2),
        lambda a, x: sampled_matmul(a, x, x[:3] ** 2).to_dense(),
        lambda a, x: a * (x @ (x[:3] ** 2).T),
    ),
    "rows": ("rows", (3, 2), lambda a, x: a @ x, None),
    "rows transpose": ("rows", (5,), lambda a, x: a.T @ x + x @ a, None),
}


def transformed(function):
    def loss(data, x):
        return jnp.sin(function(data, x) / 8).sum()

    def run(data, x):
        gradient = jax.grad(loss, (0, 1))
        norm = lambda *args: sum((g**2).sum() for g in gradient(*args))
        return (
            jax.jacfwd(gradient, (0, 1))(data, x),
            jax.grad(norm, (0, 1))(data, x),
            jax.vmap(gradient, (0, None))(jnp.stack([data, -2 * data]), x),
            jax.vmap(function, (None, -1))(data, jnp.stack([x, x + 1], -1)),
        )

    return jax.jit(run)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_second_order_and_vmap(name):
    kind, shape, ours, plain = FUNCTIONS[name]
    a, _ = small(kind)
    dense, x = densifier(a), normal(*shape)
    actual = transformed(lambda data, x: ours(a.with_data(data), x))(a.data, x)
    expected = transformed(lambda data, x: (plain or ours)(dense(data), x))(a.data, x)
    assert_close(actual, expected, tol=1e-4)


def test_padding_changes_nothing_and_has_no_gradient():
    tight = CSR([2.0, 3.0], [1, 0], [0, 1, 2], (2, 2))
    padded = CSR([2.0, 3.0, 7.0, 7.0], [1, 0, 1, 1], [0, 1, 2], (2, 2))
    x = jnp.array([5.0, 11.0])
    assert (padded @ x).tolist() == (tight @ x).tolist() == [22, 15]
    grad = jax.grad(lambda data: (padded.with_data(data) @ x).sum())(padded.data)
    assert grad.tolist() == [11, 5, 0, 0]


def test_gradient_at_a_million_rows_makes_nothing_dense():
    n = 10**6
    a = CSR(np.ones(n, np.float32), np.arange(n)[::-1], np.arange(n + 1), (n, n))
    x = np.arange(n, dtype=np.float32)
    grad = jax.jit(jax.grad(lambda data, x, a: (a.with_data(data) @ x).sum(), (0, 1)))
    compiled = grad.lower(a.data, x, a).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * n
    assert_close(compiled(a.data, x, a), (x[::-1], np.ones(n)))


def test_sharded_batch_of_dense_operands():
    a, dense = small("csr")
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(whole(8, 3, 2), jax.NamedSharding(mesh, jax.P("batch")))
    y = jax.jit(matmul)(a, x)
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    assert_close(y, dense @ np.asarray(x))
