"""The CUDA lowering and each CUDA thread's work, run on the CPU through the bridge's CUDA path."""

import jax
import pytest
from support import assert_close, kernels, normal

from jax_ops import _bridge
from jax_ops._native import kernel

KEY = jax.random.key(3)


@pytest.fixture(scope="module", autouse=True)
def target():
    jax.ffi.register_ffi_target("emulated_cuda", _bridge.handlers(2), platform="cpu")


def as_on_a_gpu(function, *args):
    """Lowers for CUDA, and runs that program on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "TARGET", "emulated_cuda")
        lowered = (
            jax.jit(lambda *xs: function(*xs)).trace(*args).lower(lowering_platforms=("cuda",))
        )
    assert "@emulated_cuda" in lowered.as_text()
    device = jax.devices("cpu")[0]
    program = device.client.compile_and_load(lowered.as_text(), [device])
    return program.execute([jax.device_put(x, device) for x in args])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("xs", "ws"), [((), ()), ((1003,), ()), ((5, 16), (16,)), ((5, 7), (5, 1)), ((3, 1, 9), (4, 1))]
)
def test_elementwise_threads_equal_the_cpu_kernel(xs, ws, dtype):
    body = kernels("threads").body

    def everything(x, w):
        f = lambda x, w: body(x, KEY, w, shift=2.0)
        y, pullback = jax.vjp(f, x, w)
        return y, pullback(y), jax.jvp(lambda w: f(x, w), (w,), (w,))[1]

    x, w = normal(*xs, dtype=dtype), normal(*ws, seed=1, dtype=dtype)
    assert_close(
        as_on_a_gpu(everything, x, w), everything(x, w), 1e-4 if dtype == "float32" else 2e-2
    )


def test_each_threads_equal_the_reference():
    row, a, b = kernels("threads").row, normal(4, 1, 5), normal(6, 5)
    assert_close(as_on_a_gpu(lambda a, b: row([a, b]), a, b), [(a + b)[..., ::-1]])
