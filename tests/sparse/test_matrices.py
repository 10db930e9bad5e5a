"""CSR and RowSparse: conversions, structure and elementwise arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from sparse.cases import FAILED, A, R, untidy, untidy_rows
from support import assert_close

import jax_ops as jo
from jax_ops.sparse import CSR, RowSparse, matmul, sampled_matmul

both = pytest.mark.parametrize("kind", [CSR, RowSparse])


def untidy_of(kind):
    if kind is RowSparse:
        return untidy_rows()
    ours, twin = untidy(5, 3, 12)
    return ours, twin.toarray()


@both
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_scipy_formats(kind, format):
    for make in (scipy.sparse.coo_array, scipy.sparse.coo_matrix):
        back = kind.from_scipy(make(R).asformat(format), 16).to_scipy(format)
        assert back.format == format
        assert_close(back.toarray(), R)


@both
def test_untidy_matrix_converts_as_in_scipy(kind):
    ours, dense = untidy_of(kind)
    assert_close(ours.to_dense(), dense)
    assert_close(ours.to_scipy().toarray(), dense)
    assert_close(ours.to_csr().to_dense(), dense)
    assert_close(ours.T.to_dense(), dense.T)
    assert_close(kind.from_scipy(ours.to_scipy("coo")).to_dense(), dense)


@both
@pytest.mark.slow
def test_jax_formats(kind):
    ours, dense = untidy_of(kind)
    assert_close(
        jax.jit(lambda a: (a.to_bcoo().todense(), a.to_bcsr().todense()))(ours), [dense] * 2
    )
    assert_close(jax.jit(lambda a: kind.from_bcoo(a.to_bcoo(), 15).to_dense())(ours), dense)
    assert_close(kind.from_bcsr(BCSR.fromdense(R, nse=8)).to_scipy().toarray(), R)
    assert_close(kind.from_bcoo(BCOO.fromdense(R, n_dense=1)).to_scipy().toarray(), R)


@both
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
@pytest.mark.parametrize("capacity", [0, 2])
def test_no_entries(kind, shape, capacity):
    dense, m, n = np.zeros(shape, np.float32), *shape

    @jax.jit
    def everything(dense):
        a = kind.from_dense(dense, capacity)
        tidy = a.sum_duplicates().to_csr()
        return a, (tidy.to_dense(), a.T.to_dense(), a @ jnp.ones((n, 5)), jnp.ones(m) @ a)

    a, results = everything(dense)
    assert_close(results, (dense, dense.T, np.zeros((m, 5)), np.zeros(n)))
    assert a.to_scipy().nnz == 0


@pytest.mark.parametrize(("m", "n", "entries"), [(7, 5, 30), (3000, 70001, 150000), (9, 1, 20)])
def test_transpose_lists_entries_as_scipy_does(m, n, entries):
    ours, twin = untidy(m, n, entries)
    expected = twin.T.tocsr()
    assert_close(
        ours.T, (np.pad(expected.data, (0, 3)), np.pad(expected.indices, (0, 3)), expected.indptr)
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, np.complex64, bool])
def test_transpose_of_any_dtype(dtype):
    ours, twin = untidy(7, 5, 30, dtype)
    assert ours.T.dtype == dtype
    assert_close(ours.T.data[:30], twin.T.tocsr().data)


@pytest.mark.parametrize("n", [4, 10**6])
def test_sum_duplicates(n):
    ours, twin = untidy(6, 4, 30)
    twin.sum_duplicates()
    tidy = CSR(ours.data, ours.indices, ours.indptr, (6, n)).sum_duplicates()
    padding = (0, 33 - twin.nnz)
    assert_close(tidy, (np.pad(twin.data, padding), np.pad(twin.indices, padding), twin.indptr))


def test_sum_duplicate_rows():
    ours, dense = untidy_rows()
    expected = np.pad(dense[[0, 3]], ((0, 2), (0, 0))), np.array([0, 3, 0, 0]), 2
    assert_close(ours.sum_duplicates(), expected)


@pytest.mark.parametrize(("m", "dtype"), [(9, np.int32), (9, np.float32), (10**8, np.float32)])
def test_sum_many_duplicate_rows(m, dtype):
    rng = np.random.default_rng(0)
    indices = rng.choice(rng.integers(0, m, 9000), 20000)
    data = rng.integers(-4, 5, (20000, 3)).astype(dtype)
    distinct, slots = np.unique(indices, return_inverse=True)
    sums = np.zeros_like(data)
    np.add.at(sums, slots, data)
    expected = sums, np.pad(distinct, (0, 20000 - distinct.size)), distinct.size
    assert_close(RowSparse(data, indices, (m, 3)).sum_duplicates(), expected, tol=0)


@both
def test_bools_add_up_as_in_scipy(kind):
    twin = scipy.sparse.csr_array((np.ones(4, bool), [1, 1, 0, 2], [0, 3, 3, 4]), shape=(3, 3))
    dense, x = twin.toarray(), np.array([[1, 0], [1, 1], [0, 0]], bool)

    @jax.jit
    def everything(csr):
        a = csr if kind is CSR else RowSparse.from_csr(csr, 3)
        sparse = a.sum_duplicates(), a * a, sampled_matmul(csr, x, x)
        return a @ x, x.T @ a, a @ x[:, 0], [matrix.to_dense() for matrix in sparse]

    results = everything(CSR.from_scipy(twin))
    assert {result.dtype for result in jax.tree.leaves(results)} == {np.dtype(bool)}
    assert_close(results, (twin @ x, x.T @ twin, twin @ x[:, 0], dense, dense, dense & (x @ x.T)))


@pytest.mark.parametrize("kind", [CSR, RowSparse])
def test_rows_and_columns_are_scaled(kind):
    ours, twin = untidy(5, 3, 9) if kind is CSR else untidy_rows()
    dense = twin.toarray() if kind is CSR else twin
    rows, columns = np.arange(5.0)[:, None] + 2, np.arange(3.0) + 2

    @jax.jit
    def scaled(a):
        products = a * rows, columns * a, a * np.stack([rows, -rows])
        return [x.to_dense() for x in products], jax.grad(lambda r: (a * r).to_dense().sum())(rows)

    expected = [dense * rows, dense * columns, dense * np.stack([rows, -rows])]
    assert_close(scaled(ours), (expected, dense.sum(1, keepdims=True)))
    with pytest.raises(ValueError, match=r"for each row has shape \(5, 1\)"):
        ours * rows.ravel()


def test_duplicates_are_added_before_an_elementwise_product():
    a = CSR([2.0, 5.0, 1.0], [1, 0, 1], [0, 3], (1, 2))
    assert a.to_dense().tolist() == [[5, 3]]
    assert (a * a).to_dense().tolist() == (a**2).to_dense().tolist() == [[25, 9]]


@both
def test_elementwise_products(kind):
    ours, dense = untidy_of(kind)
    products = jax.jit(lambda a, b, c: [x.to_dense() for x in (a * R, 2 * -a, a * b, a * c, a**2)])
    expected = [dense * R, -2 * dense, dense * R, dense * R, dense**2]
    assert_close(products(ours, CSR.from_dense(R), RowSparse.from_dense(R)), expected)


@both
def test_one_capacity_is_one_compilation(kind):
    traces = []
    function = jax.jit(lambda a: traces.append(1) or a @ jnp.ones(3))
    for dense in (R, R * (R > 3)):
        assert_close(function(kind.from_dense(dense, 6)), dense.sum(1))
    assert len(traces) == 1


@pytest.mark.parametrize(("kind", "needed"), [(CSR, 5), (RowSparse, 2)])
def test_too_small_a_capacity_names_the_size(kind, needed):
    text = f"needs a capacity of {needed}, but has 1"
    with pytest.raises(ValueError, match=text):
        kind.from_dense(R, 1)
    with pytest.raises(ValueError, match=text):
        kind.from_scipy(scipy.sparse.csr_array(R), 1)
    with pytest.raises(FAILED, match=text):
        jax.block_until_ready(jax.jit(lambda x: kind.from_dense(x, 1).data)(R))
    with pytest.raises(FAILED, match=text):
        jax.block_until_ready(jax.jit(lambda b: kind.from_bcsr(b, 1))(BCSR.fromdense(R)))
    with pytest.raises(TypeError, match="Give capacity="):
        jax.jit(kind.from_dense)(R)


WITHOUT_ROOM = {
    "to_dense": lambda x: CSR.from_dense(x, 0).to_dense(),
    "with_capacity": lambda x: CSR.from_dense(x, 5).with_capacity(0),
    "sum_duplicates": lambda x: CSR.from_dense(x, 0).sum_duplicates(),
    "from_csr": lambda x: RowSparse.from_csr(CSR.from_dense(x, 0), 5).data,
    "product": lambda x: RowSparse.from_dense(x, 0) @ x.T,
    "transpose": lambda x: RowSparse.from_dense(x, 0).T,
    "update": lambda x: jo.sparse.sgd_update(x, RowSparse.from_dense(x, 0), 0.1),
}


@pytest.mark.parametrize("use", WITHOUT_ROOM)
def test_a_capacity_of_zero_is_checked_too(use):
    with pytest.raises(FAILED, match=r"needs a capacity of [25], but has 0"):
        jax.block_until_ready(jax.jit(WITHOUT_ROOM[use])(R))


def test_bcsr_with_padding_within_its_rows():
    parts = jnp.array([1.0, 9, 2, 9, 3, 9]), jnp.array([2, 3, 0, 7, 1, 0]), jnp.array([0, 3, 5])
    theirs = BCSR(parts, shape=(2, 3))
    ours = jax.jit(lambda b: CSR.from_bcsr(b, 3))(theirs)
    assert_close(ours, (np.array([1, 2, 3]), np.array([2, 0, 1]), np.array([0, 2, 3])))


def test_indices_beyond_32_bits(x64):
    columns = np.array([2**33, 5, 2**33])
    twin = scipy.sparse.csr_array((np.array([1.0, 2, 3]), columns, [0, 3, 3]), shape=(2, 2**34))
    tidy = CSR.from_scipy(twin).sum_duplicates().to_scipy()
    assert (tidy.indices.tolist(), tidy.data.tolist()) == ([5, 2**33], [2, 4])
    rows = RowSparse(twin.data[:, None], columns, (2**34, 1)).sum_duplicates()
    assert_close(rows, (np.array([[2], [4], [0]]), np.array([5, 2**33, 0]), 2), tol=0)


def test_wide_indices_without_x64_do_not_wrap():
    with pytest.raises(FAILED, match="out of range for 2 columns"):
        CSR([1.0], np.array([2**32]), [0, 1], (1, 2)).to_dense().block_until_ready()
    with pytest.raises(ValueError, match="needs int64 indices"):
        CSR([1.0], [0], [0, 1], (1, 2**32))


USES = {
    "to_dense": lambda a: a.to_dense(),
    "T": lambda a: a.T,
    "with_capacity": lambda a: a.with_capacity(2**10).data,
    "vector": lambda a: a @ jnp.ones(3),
    "matrix": lambda a: a @ jnp.ones((3, 9)),
    "transposed vector": lambda a: jnp.ones(2) @ a,
    "transposed matrix": lambda a: matmul(a, jnp.ones((2, 9)), transpose=True),
    "sampled": lambda a: sampled_matmul(a, jnp.ones((2, 4)), jnp.ones((3, 4))),
}
FLAWS = [
    ([0, 3], [0, 1, 2], r"indices\[1\] is 3, which is out of range for 3 columns"),
    ([-1, 0], [0, 1, 2], r"indices\[0\] is -1"),
    ([0, 1], [0, 2, 1], r"indptr decreases from 2 to 1 at indptr\[2\]"),
    ([0, 1], [1, 1, 2], r"indptr\[0\] is 1"),
    ([0, 1], [0, 1, 2**30], "indptr ends at 1073741824, but the capacity is 2"),
]


@pytest.mark.parametrize("use", [*USES, "to_scipy"])
def test_malformed_csr(use):
    function = jax.jit(USES[use]) if use in USES else CSR.to_scipy
    for indices, indptr, text in FLAWS:
        with pytest.raises(FAILED, match=text):
            jax.block_until_ready(function(CSR([1.0, 1.0], indices, indptr, (2, 3))))


@pytest.mark.parametrize("use", ["to_dense", "T", "matrix", "transposed vector", "to_scipy"])
def test_malformed_rows(use):
    function = jax.jit(USES[use]) if use in USES else RowSparse.to_scipy
    for index, count, text in [(2, 1, "out of range for 2 rows"), (0, -1, "count is -1")]:
        with pytest.raises(FAILED, match=text):
            jax.block_until_ready(function(RowSparse(np.ones((1, 3)), [index], (2, 3), count)))


def test_more_room_does_not_hide_a_malformed_indptr():
    with pytest.raises(FAILED, match="indptr ends at 3, but the capacity is 1"):
        CSR([1.0], [0], [0, 3], (1, 2)).with_capacity(4)
    with pytest.raises(FAILED, match="indptr ends at 3, but the capacity is 1"):
        CSR.from_bcsr(BCSR((jnp.ones(1), jnp.array([0]), jnp.array([0, 3])), shape=(1, 2)), 4)


def test_malformed_scipy_matrix_is_refused():
    twin = scipy.sparse.csc_array(A)
    twin.indices[0] = 99
    with pytest.raises(ValueError, match="out of range for 3 rows"):
        CSR.from_scipy(twin)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: CSR([1.0], [0.0], [0, 1], (1, 1)), TypeError, "indices must be integers"),
        (lambda: CSR([1.0], [0], [0, 1], (2, 1)), ValueError, r"indptr .* must end in \(3,\)"),
        (lambda: CSR([1.0], [0], [0, 1], (1,)), ValueError, r"shape must be \(rows, columns\)"),
        (lambda: RowSparse(R, [0], (5, 3)), ValueError, r"data .* must end in \(1, 3\)"),
        (lambda: CSR.from_scipy(A), TypeError, "must be a scipy.sparse matrix, not ndarray"),
        (lambda: CSR.from_dense(A) @ A, ValueError, "the inner sizes differ"),
        (lambda: CSR.from_dense(A) @ CSR.from_dense(R), TypeError, "one dense"),
        (lambda: CSR.from_dense(A) * R, ValueError, "a scalar or a matrix of shape"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_exported_program_takes_and_returns_matrices():
    a = CSR.from_dense(A)
    stored = jo.export(jax.jit(lambda a: a.T))(a).serialize()
    assert_close(jax.export.deserialize(stored).call(a).to_dense(), A.T)


def test_a_product_is_not_upset_by_an_earlier_one_of_another_dtype():
    dense = np.array([[1, 0, 2, 0, 0, 0, 7], [0, 3, 0, 0, 0, 0, 0]])
    for dtype in (np.complex64, np.float32, np.int32, bool):
        a, b = CSR.from_dense(dense.astype(dtype), capacity=6), np.full((2, 7), 2, dtype)
        assert np.array_equal((a * b).to_dense(), dense.astype(dtype) * b)
