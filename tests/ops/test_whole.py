from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, normal

ops = kernels("calls")


def test_batch_axes_merge_and_a_broadcast_one_has_stride_zero():
    assert ops.strides(np.ones((2, 3, 5)), np.ones(5))[0, 0].tolist() == [1, 5, 0, 1]
    assert ops.strides(np.ones((2, 1, 5)), np.ones((3, 5)))[0, 0].tolist() == [2, 0, 5, 0]


def test_a_like_result_starts_at_zero_and_sums_halves_in_float32():
    total = ops.weigh(jnp.ones((1024, 11), jnp.bfloat16), jnp.ones(11, jnp.bfloat16))
    assert (total.dtype, total.tolist()) == (jnp.bfloat16, [1024] * 11)


def test_whole_arrays_have_any_rank_and_a_result_may_be_absent():
    a, b = normal(2, 3), normal()
    assert_close(ops.concat([a, b]), (np.append(a, b), 2))
    assert ops.concat([a]).count is None


def test_sizes_are_computed_from_the_schema():
    assert ops.half(np.arange(7.0)).tolist() == [0, 1, 2, 3]


def test_a_python_shape_function_gives_sizes_and_constraints():
    head = kernels("calls").head

    @head.def_shape
    def shape(x):
        if x.shape[0] < 2:
            raise ValueError("too short")
        return {"m": x.shape[0] - 2}

    assert_close(head(normal(3, 5)), normal(3, 5)[:, :3])
    with pytest.raises(ValueError, match="too short"):
        head(normal(1))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "nothing gives m, a size of out"),
        ({"m": -1}, "gives -1 for m"),
        ({"m": 1, "n": 9}, "gives n=9, but it is 3"),
        ({"q": 1}, "'q', which is no size or result"),
        ({"m": 1, "out": None}, "leaves out out"),
    ],
)
def test_a_bad_shape_function_is_named(answer, message):
    head = kernels("calls").head
    head.def_shape(lambda x: answer)
    with pytest.raises(ValueError, match=f"head: .*{message}"):
        head(normal(3))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("text", "it broke"),
        ("bytes", r"bad \?\? bytes é"),
        ("int", "the kernel threw something that is not a std::exception"),
        ("memory", "out of memory"),
        ("negative", "the kernel asked for a workspace of -1"),
        ("range", "in a range"),
    ],
)
def test_a_kernel_that_throws_raises_and_the_process_goes_on(how, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"fail: {message}"):
        ops.fail(1.0, how=how).block_until_ready()
    assert ops.half(np.ones(1)) == 1


def test_items_run_on_several_threads():
    assert ops.meet(np.ones((8, 100_000))).all()


def test_nested_and_overlapping_loops_cover_each_index_once():
    independent = jax.jit(lambda start: [ops.cover(start + k) for k in range(16)])

    def work(thread):
        return all(
            (y == thread + k + 1).all() for k, y in enumerate(jax.device_get(independent(thread)))
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(64), timeout=120))
