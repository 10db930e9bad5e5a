import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_close, normal

import jax_ops as jo

ops = jo.load(ROOT / "tests/kernels/libraries.cc", cflags=["-O0"])


def test_a_matrix_arrives_and_leaves_by_columns():
    a = normal(4, 2, 3)
    expected = a.swapaxes(1, 2).reshape(4, 6), a + np.arange(2)[:, None]
    assert_close(ops.by_columns(a), expected)
    assert_close(jax.vmap(ops.by_columns, 2)(np.moveaxis(a, 0, 2)), expected)


def test_a_matrix_passes_between_such_ops_with_no_copy():
    chain = jax.jit(lambda a: ops.by_columns(ops.by_columns(a.T).b).stored)
    text = chain.lower(normal(30, 20)).compile().as_text()
    assert " transpose(" not in text and " copy(" not in text


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_consumed_argument_stays_whole_for_the_caller_and_for_other_items(dtype):
    x, scale = jnp.arange(4, dtype=dtype), jnp.array([1, 2, 3], dtype)
    calls, total = ops.spend(x, jnp.zeros(3, np.int32), scale)
    assert (calls.tolist(), total.tolist(), x.tolist()) == ([1] * 3, [6, 12, 18], [0, 1, 2, 3])


def test_a_consumed_temporary_is_not_copied():
    x = normal(100_000)
    compiled = jax.jit(lambda x: ops.spend(2 * x, 0, 1.0).total).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * x.nbytes


@pytest.mark.parametrize(("shape", "run"), [((), 6), ((2, 1), 3), ((3,), 1), ((2, 3), 1)])
def test_a_kernel_sees_how_many_items_share_an_array(shape, run):
    assert (ops.repeats(normal(*shape), normal(2, 3)) == run).all()


def test_a_cache_makes_one_object_for_equal_values_and_is_bounded():
    def made_by(function, *args):
        before = np.asarray(ops.census())[0]
        result = np.asarray(function(*args))
        return result, np.asarray(ops.census())[0] - before

    five = jax.jit(lambda a, b: sum(ops.solve(a, b + k) for k in range(5)))
    a, b = np.float32([1, 3]), normal(40)
    for values, count in [(a, 1), (a.copy(), 0), (2 * a, 1), (a, 0)]:
        assert_close(made_by(five, values, b), ((5 * b + 10) / values.sum(), count))
    many = np.arange(10.0, 30)[:, None]
    assert_close(made_by(ops.solve, many, 1.0), (1 / many[:, 0], 20))
    assert ops.census()[1] == 3
    for _ in range(2):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="it is singular"):
            ops.solve(0 * a, 1.0).block_until_ready()
