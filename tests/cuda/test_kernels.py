"""Builds with nvcc and checks the lowering anywhere, and runs the kernels where there is a GPU."""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EXAMPLES, ROOT, assert_close, lowered, needs_gpu, needs_nvcc, normal

import jax_ops as jo
from jax_ops._base import _jax

pytestmark = [needs_nvcc, pytest.mark.slow]

KEY = jax.random.key(0)
X, W = normal(33, 70), normal(70, seed=1)
SOURCES = [EXAMPLES / name for name in ("relu.cc", "relu.cu", "rms_norm.cc", "kepler.cc")]


@functools.cache
def ops():
    # Without a GPU, one architecture shows that the code compiles.
    archs = {} if _jax.has_cuda_device() else {"JAX_OPS_CUDA_ARCHS": "80"}
    with mock.patch.dict(os.environ, JAX_OPS_CUDA="1", **archs):
        return jo.load([ROOT / "tests/kernels/device.cu", *SOURCES])


def both_ways(function, *args):
    y, pullback = jax.vjp(function, *args)
    return y, pullback(y)


CASES = {
    "hand-written": lambda x, w: both_ways(ops().relu, x),
    "elementwise": lambda x, w: both_ways(lambda x, w: ops().noisy(x, KEY, w, terms=[1, 2]), x, w),
    "each, like": lambda x, w: both_ways(ops().rms_norm, x, w),
    "each, half": lambda x, w: ops().rms_norm(x.astype(jnp.float16), w.astype(jnp.float16)),
    "each, checks": lambda x, w: ops().kepler(x, 0.5),
    "each, lists": lambda x, w: ops().gather_up(x, [w, x]),
    "each, duals": lambda x, w: jax.jvp(ops().length, (x,), (x,)),
    "complex": lambda x, w: ops().rotate(x + 1j * w),
}


@pytest.mark.parametrize("name", CASES)
def test_the_cuda_lowering_calls_kernels(name):
    cpu, cuda = (lowered(CASES[name], X, W, platform=p).count("@jax_ops(") for p in ("cpu", "cuda"))
    assert cuda == cpu > 0


def test_cpu_kernels_work_in_a_library_that_nvcc_built():
    assert_close(ops().rms_norm(X, W), X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * W)
    assert_close(jax.grad(lambda x: ops().relu(x).sum())(X), X > 0)


def test_a_platform_without_a_kernel_is_named():
    assert (ops().host.platforms, ops().device.platforms) == (("cpu",), ("cuda",))
    with pytest.raises(
        NotImplementedError, match=r"device: it has no kernel for cpu.*only for cuda"
    ):
        ops().device(1.0, block=32)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_computes_what_the_cpu_does(name):
    on_gpu = jax.jit(CASES[name])(*jax.device_put((X, W), jax.devices("cuda")[0]))
    assert_close(on_gpu, CASES[name](X, W), 2e-3)


@needs_gpu
def test_a_gpu_draws_the_bits_that_the_cpu_does():
    x = np.zeros(100_003, np.uint32)
    np.testing.assert_array_equal(
        ops().bits(jax.device_put(x, jax.devices("cuda")[0]), KEY), ops().bits(x, KEY)
    )


@needs_gpu
def test_failed_checks_and_launches_reach_python():
    one = jax.device_put(np.float32(1), jax.devices("cuda")[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="kepler: ecc must lie in"):
        jax.block_until_ready(ops().kepler(one, 2 * one))
    with pytest.raises(jax.errors.JaxRuntimeError, match="device: launching the kernel failed"):
        ops().device(one, block=4096).block_until_ready()
    assert ops().device(one, block=32) == 1
