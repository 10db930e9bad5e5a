import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from simulator import on_cpu, on_gpu
from support import assert_close, kernels, normal

import jax_ops as jo

ops = kernels("bodies")
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-13}
# Sizes on either side of a vector, a long row, a block and a thread's range.
SIZES = [1, 2, 3, 31, 33, 255, 300, 1025, 5000]


def random_shapes(seed, count):
    rng = np.random.default_rng(seed)
    while np.prod(full := rng.choice(SIZES, rng.integers(1, 5)), dtype=float) > 400_000:
        pass
    masks = [rng.random(len(full)) < 0.65 for _ in range(count)]
    return [tuple(map(int, np.where(mask, full, 1)))[rng.integers(2) :] for mask in masks]


@pytest.mark.parametrize("seed", range(40))
def test_broadcasting_equals_numpy(seed, x64):
    dtype = list(TOLERANCES)[seed % 4]
    arrays = [
        normal(*s, seed=k, dtype=jnp.dtype(dtype)) for k, s in enumerate(random_shapes(seed, 3))
    ]
    a, x, y = (array.astype(np.float64) for array in arrays)
    result = ops.axpy(*arrays)
    assert result.dtype == dtype
    assert_close(result, a * x + y, TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(40))
def test_a_like_result_sums_where_its_argument_is_broadcast(seed):
    dtype = jnp.dtype(["float32", "bfloat16"][seed % 2])
    x, w = (normal(*s, seed=k, dtype=dtype) for k, s in enumerate(random_shapes(seed, 2)))
    full = x.astype(np.float64) * w.astype(np.float64)
    padded = (1,) * (full.ndim - w.ndim) + w.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    assert_close(ops.weigh(x, w), full.sum(axes).reshape(w.shape), [2e-4, 1e-2][seed % 2])


def test_a_long_sum_does_not_stall_in_float32():
    assert (
        ops.weigh(np.full((2**24 + 2**22, 2), 1, np.float32), jnp.ones(2)).tolist()
        == [20971520] * 2
    )


def test_empty_arrays_give_empty_results_and_zero_sums():
    assert ops.axpy(1.0, np.ones((0, 3)), np.ones(3)).shape == (0, 3)
    assert ops.weigh(np.ones((0, 3)), np.ones(3)).tolist() == [0, 0, 0]


def test_half_types_round_once():
    x = jnp.array([257.0], jnp.float16)
    assert ops.axpy(x, x, -jnp.array([65504.0], jnp.float16)) == 257 * 257 - 65504


def test_a_literal_keeps_each_dtypes_precision(x64):
    assert ops.tenth(np.float64(3)) == 0.1 * 3
    x = normal(100)
    np.testing.assert_array_equal(ops.tenth(x), np.float32(0.1) * x)


def test_integer_division_follows_xla_and_never_traps():
    a, b = np.array([7, -7, 5, -(2**31)], np.int32), np.array([2, 2, 0, -1], np.int32)
    np.testing.assert_array_equal(ops.divide(a, b), jax.lax.div(a, b))
    assert ops.divide(np.int8(100), np.int8(7)).dtype == np.int8


def test_complex_bodies_have_values_and_gradients():
    a, b = (normal(37, seed=k) + 1j * normal(37, seed=k + 2) for k in range(2))
    assert_close(ops.divide(a, b), a / b)
    loss = lambda f: jax.grad(lambda a, b: jnp.abs(f(a, b) + 1).sum(), (0, 1))(a, b)
    assert_close(loss(ops.divide), loss(jnp.divide), 1e-4)


def test_mixed_dtypes_compute_in_a_common_one():
    assert ops.greater(np.array([1.0, 3.0]), 2.0).tolist() == [False, True]
    y = ops.times(jnp.bfloat16(3), 259)
    assert (y.dtype, y) == (jnp.bfloat16, jnp.bfloat16(777))


def test_several_results_are_a_named_tuple():
    u, v = result = ops.polar(2.0, 0.5)
    assert result._fields == ("u", "v")
    assert_close((u, v), (2 * np.exp(0.5), 1.0))


def test_a_body_may_be_a_lambda_or_loop_over_an_attribute():
    assert ops.twice(4.0) == 8
    assert_close(ops.horner(normal(9), coefficients=[2, 0, 1]), np.polyval([2, 0, 1], normal(9)))


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 8 << 30, reason="needs 8 GiB"
)
@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    rows = (np.arange(2**16 + 1) % 100 + 20).astype(np.int8)[:, None]
    columns = (np.arange(2**15) % 7 + 1).astype(np.int8)
    # The first call broadcasts, and the second runs over one axis of that many elements.
    result = np.asarray(jax.jit(lambda a, b: ops.divide(ops.divide(a, b), 2))(rows, columns))
    assert result.size > 2**31
    for row in (0, 2**15, 2**16 - 1, 2**16):
        np.testing.assert_array_equal(result[row], rows[row] // columns // 2)


@pytest.mark.slow
@pytest.mark.parametrize("place", [on_cpu, on_gpu])
def test_a_string_body_may_return_a_complex_number(place):
    with place():
        body = "return exp(x * complex64(0, 1));"
        turn = jo.elementwise("turn(x: T) -> complex[T]", body, dtypes=["float32"])
        assert_close(jax.jvp(turn, (0.5,), (1.0,)), (np.exp(0.5j), 1j * np.exp(0.5j)))
