import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, normal

ops, calls = kernels("items"), kernels("calls")


@pytest.mark.parametrize("n", [0, 1, 7, 33, 100_003])
def test_a_lane_sum_equals_numpy_at_any_length(n):
    x = normal(3, n) + 1
    assert_close(ops.total(x), x.sum(-1, dtype=np.float64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "complex64"])
def test_every_listed_dtype_is_served_and_halves_sum_in_float32(dtype, x64):
    total = ops.total(jnp.ones((2, 4096), dtype))
    assert (total.dtype, total.tolist()) == (dtype, [4096, 4096])


@pytest.mark.parametrize(
    ("xs", "ws"),
    [((5,), ()), ((700,), ()), ((3, 1), (4,)), ((40, 1), (1, 50)), ((64, 9), (64, 1)),
     ((2, 600), (2, 1)), ((2, 3, 4), (3, 1)), ((0,), ()), ((), (0,))],
)  # fmt: skip
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_values_and_like_results_follow_broadcasting(xs, ws, dtype):
    x, w, b = (normal(*s, 70, seed=k, dtype=jnp.dtype(dtype)) for k, s in enumerate([xs, ws, ()]))
    y = ops.affine(x, w, b)
    dy = normal(*y.shape, seed=3, dtype=y.dtype)
    full = [np.broadcast_to(array, y.shape).astype(np.float64) for array in (x, w, b, dy)]

    def summed(array, like):
        shape = (1,) * (array.ndim - like.ndim) + like.shape
        return array.sum(tuple(k for k, n in enumerate(shape) if n == 1)).reshape(like.shape)

    expected = summed(full[3] * full[1], x), summed(full[3] * full[0], w), summed(full[3], b)
    tol = 1e-4 if dtype == "float32" else 1e-2
    assert_close(y, full[0] * full[1] + full[2], tol)
    assert_close(ops.affine_grad(x, w, b, dy), expected, tol)


def test_a_sum_is_the_same_in_every_run():
    x, w = normal(3000, 64), normal(64)
    assert len({np.asarray(ops.affine_grad(x, w, None, x).dw).tobytes() for _ in range(30)}) == 1


@pytest.mark.parametrize(("cells", "groups"), [(3, 1), (5000, 1), (5000, 2), (1 << 21, 1)])
def test_a_scatter_is_summed_accurately_at_any_size(cells, groups):
    where = np.random.default_rng(0).integers(0, cells, (groups, 400_000), np.int32)
    painted = ops.paint(np.zeros((groups, 1, cells), np.float32), where, 0.1)
    assert_close(painted[:, 0], 0.1 * np.array([np.bincount(w, minlength=cells) for w in where]))


def test_an_absent_argument_has_an_absent_like_result():
    x = normal(2, 3)
    assert_close(ops.affine(x, x), x * x)
    assert ops.affine_grad(x, x, None, x).db is None


def test_lists_broadcast_and_their_length_comes_from_the_shape_function():
    a, b = normal(4, 3), normal(3)
    assert_close(ops.running([a, b, a]), [a, a + b, a + b + a])
    with pytest.raises(ValueError, match="running: xs is empty"):
        ops.running([])
    with pytest.raises(ValueError, match=r"xs\[1\] has d=2, but xs\[0\] has d=3"):
        ops.running([a, b[:2]])


def test_a_filled_result_keeps_its_fill_in_every_call():
    for _ in range(2):
        keep, count = ops.positive(np.array([[1.0, -1, 2], [-1, -1, -1]]))
        assert (keep.tolist(), count.tolist()) == ([[0, 2, -1], [-1, -1, -1]], [2, 0])


def test_a_check_reaches_python_with_its_values():
    with pytest.raises(jax.errors.JaxRuntimeError, match="take: index is out of range: 5"):
        ops.take(normal(3), np.array([0, 5])).block_until_ready()
    assert ops.take(np.arange(3.0), np.array([2, 0])).tolist() == [2, 0]


def test_every_thread_has_scratch_and_workspace_of_its_own():
    x = normal(2000, 101)
    np.testing.assert_array_equal(ops.reverse(x), x[:, ::-1])
    np.testing.assert_array_equal(calls.median(x), np.median(x, -1))


def test_complex_numbers_convert_to_and_from_the_standard_ones():
    assert calls.standard(1 + 2j) == 6 + 2j
