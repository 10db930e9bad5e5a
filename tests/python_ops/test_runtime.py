"""Memory, threads, caches and exit."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_python

import jax_ops as jo


def test_the_function_sees_xlas_own_buffer():
    addresses = []
    op = jo.op("f(x: T[n]) -> T")(lambda x: addresses.append(x.ctypes.data) or x[0])
    x = jnp.ones(1 << 20)
    op(x).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer()]


def test_denormals_are_not_flushed():
    op = jo.op("f(x: T) -> bool")(lambda x: x / 1024 > 0)
    assert op(np.finfo(np.float32).tiny)


def test_threads_queue_a_hundred_large_calls():
    op = jo.op("f(x: T[m, n]) -> T[m, n]")(lambda x: x + 1)
    step = jax.jit(lambda x: op(x * 1.0))

    def chain(start):
        x = jnp.full((500, 500), float(start))
        for _ in range(25):
            x = step(x)
        return x[0, 0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chain, range(4), timeout=120)) == [25, 26, 27, 28]


def test_equal_names_and_schemas_run_their_own_functions():
    class Scale:
        def __call__(self, x):
            return x * self.factor

    ops = []
    for factor in (2, 3):
        scale = Scale()
        scale.factor = factor
        ops.append(jo.op("scale(x: T) -> T")(scale))
    assert_close(jax.jit(lambda x: [op(x) for op in ops])(1.0), [2, 3])


def test_an_exported_program_finds_its_function_among_namesakes():
    def make(factor):
        return jo.op("scale(x: T) -> T")(lambda x: x * factor)

    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_ops")]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(make(2)), disabled_checks=allowed)(spec)
    make(3)
    assert_close(exported.call(normal(5)), 2 * normal(5))


@pytest.mark.slow
def test_the_persistent_cache_hits_and_runs_this_processs_function(tmp_path):
    code = """
        import sys, jax, jax_ops as jo
        hits = []
        jax.monitoring.register_event_listener(lambda e, **_: hits.append("cache_hits" in e))
        def make(name):
            return jo.op("f(x: T) -> T")(lambda x: x * float(sys.argv[name]))
        print([make(k)(1.0).item() for k in (1, 2)], sum(hits))
    """
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(code, 2, 3, **env) == "[2.0, 3.0] 0\n"
    assert run_python(code, 3, 5, **env) == "[3.0, 5.0] 2\n"


@pytest.fixture(scope="module")
def ordeal():
    """What a process prints that calls JAX from ops, and then exits with two calls running."""
    code = """
        import threading, time, jax, jax.numpy as jnp, numpy as np, jax_ops as jo
        jax.config.update("jax_num_cpu_devices", 2)
        x = jnp.ones((500, 500))
        jitted = jax.jit(lambda x: x @ x)
        compiled = jitted.lower(x).compile()
        jax.block_until_ready((jitted(x), compiled(x)))
        for inner in (jitted, compiled):
            op = jo.op("f(x: T[m, n]) -> T[m, n]")(lambda _: inner(x))
            try:
                outer = jax.jit(lambda x: op(x @ x))
                jax.block_until_ready([outer(x) for _ in range(10)])
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                print("Use NumPy" in str(error))

        running = threading.Semaphore(0)

        @jo.op("endless(x: T[m, n]) -> T[m, n]")
        def endless(x):
            running.release()
            while True:
                time.sleep(0.01)

        small = jax.device_put(np.ones((1, 1)), jax.devices("cpu")[1]).block_until_ready()
        threading.Thread(target=endless, args=[small], daemon=True).start()
        print(running.acquire(timeout=30))
        outer = jax.jit(lambda x: endless(x @ x))
        queued = [outer(x) for _ in range(3)]
        print(running.acquire(timeout=30))
    """
    return run_python(code, timeout=180, JAX_PLATFORMS="cpu").split()


def test_calling_jax_with_calls_queued_fails_and_does_not_hang(ordeal):
    assert ordeal[:2] == ["True", "True"]


def test_exit_is_clean_in_mid_call_on_a_daemon_thread_and_on_xlas(ordeal):
    assert ordeal[2:] == ["True", "True"]


def test_ctrl_c_in_the_function_reaches_the_caller(request):
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    @jo.op("f(x: T) -> T")
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        try:
            interrupted(1.0).block_until_ready()
        finally:
            sum(k for k in range(100))  # Python looks for signals between instructions.
