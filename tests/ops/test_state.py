import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import ROOT, kernels

import jax_ops as jo

ops = kernels("calls")


def census():
    gc.collect()
    return np.array(ops.census(0))


@pytest.mark.slow
def test_state_is_made_once_and_freed_with_the_executable():
    before = census()
    compiled = jax.jit(lambda x: ops.tagged(x, tag=5)).lower(0).compile()
    assert (census() == before).all()
    assert [int(compiled(k)) for k in range(1000)] == list(range(5, 1005))
    assert (census() - before).tolist() == [1, 1]
    del compiled
    assert (census() - before).tolist() == [1, 0]


def test_two_calls_keep_separate_state():
    assert jax.jit(lambda x: (ops.tagged(x, tag=1), ops.tagged(x, tag=2)))(10) == (11, 12)


def test_calls_that_overlap_never_share_a_state():
    ops.tagged(0, tag=1, hold=500)  # Threads that race to compile would each get an executable.
    before = census()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda k: int(ops.tagged(k, tag=1, hold=500)), range(200))
        assert list(results) == list(range(1, 201))
    assert 0 < (census() - before)[0] <= 8


def test_each_device_has_its_own_state():
    mesh = jax.make_mesh((4,), "x", devices=jax.devices("cpu")[:4])
    x = jax.device_put(np.arange(4), jax.NamedSharding(mesh, jax.P("x")))
    before = census()
    assert np.asarray(ops.tagged(x, tag=7)).tolist() == [7, 8, 9, 10]
    assert (census() - before)[0] == 4


def test_a_constructor_that_throws_raises_in_every_call():
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match="tagged: tag -1 is negative"):
            ops.tagged(0, tag=-1).block_until_ready()


@pytest.mark.slow
def test_constructors_and_destructors_of_all_libraries_take_turns_and_may_nest():
    source = ROOT / "tests/kernels/plans.cc"
    libraries = [jo.load(source, cflags=["-O0", f"-D{name}"]) for name in ("AA", "BB")]
    counter = np.zeros(3, np.int32)

    def run_and_drop(k):
        plan = libraries[k % 2].plan
        compiled = jax.jit(lambda x: plan(x, counter=counter.ctypes.data)).lower(0).compile()
        return int(compiled(k))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_and_drop, range(12))) == list(range(12))
    jax.clear_caches()
    gc.collect()
    _, overlaps, visits = counter
    assert (overlaps, visits) == (0, 12 * 6 * 2)


def test_other_arguments_give_another_state():
    assert ops.two_states() == 35
