"""The CUDA row kernels against the CPU's: on a simulated GPU, and on a real one if there is one."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_close, inline, needs_gpu, normal

from jax_ops.nn import _rows

HEADERS = """
#include "tests/nn/simulated_gpu.h"
#include "cuda/map.cuh"
#include "xla_ffi/kernels/rows/gelu.h"
#include "xla_ffi/kernels/rows/norms.h"
#include "xla_ffi/kernels/rows/softmax.h"
"""


@pytest.fixture(scope="module")
def simulated():
    """The kernels that cuda/rows.cu registers, under the built-in schemas, as CPU kernels."""
    lines = ["using namespace rows; using Gpu = SimulatedGpu; using On = Grid<Gpu>;"]
    for name, kernel in re.findall(
        r'op\("(\w+)"\)\.cuda<.*?>(.*);', (ROOT / "cuda/rows.cu").read_text()
    ):
        rule = "" if name.endswith("_grad") else f'.vjp("{name}_grad")'
        schema = _rows.library()[name].schema
        lines.append(f'm.op("{schema}").cpu<float, jo::bfloat16>{kernel}{rule};')
    source = HEADERS + "JO_LIBRARY(m) {\n" + "\n".join(lines) + "\n}"
    # The sanitizer ends the process at a packet that is not aligned, where a GPU would fault.
    flags = ["-Og", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    return inline(source, include_dirs=[ROOT], cflags=flags)


def every_op(ops, x, dy, scale, where, labels):
    """Results and gradients."""
    calls = [
        (partial(ops.rms_norm, eps=1e-6), x, scale),
        (partial(ops.layer_norm, eps=1e-6), x, scale, -scale),
        (partial(ops.softmax, where=None), x),
        (partial(ops.softmax, where=where), x),
        (partial(ops.log_softmax, where=where), x),
        (partial(ops.softmax_cross_entropy, labels=labels), x),
        (ops.gelu_tanh, x),
        (ops.gelu_erf, x),
    ]
    found = []
    for function, *args in calls:
        y, pull = jax.vjp(function, *args)
        found.append((y, pull(dy if y.shape == dy.shape else dy[..., 0].astype(y.dtype))))
    return found


def compare(ops, device, dtype, shape, weights):
    x, dy = (normal(*shape, seed=seed, dtype=jnp.dtype(dtype)) for seed in (0, 1))
    where, scale = normal(*shape[-2:], seed=2) > -1, normal(*weights, shape[-1], seed=3)
    where[0] = False
    labels = np.random.default_rng(0).integers(-1, shape[-1], shape[:-1], np.int32)
    args = x, dy, scale, where, labels
    expected = jax.jit(partial(every_op, _rows.library()))(
        *jax.device_put(args, jax.devices("cpu")[0])
    )
    actual = jax.jit(partial(every_op, ops))(*jax.device_put(args, device))
    assert_close(actual, expected, 2e-5 if dtype == "float32" else 1e-2)


each_layout = pytest.mark.parametrize(
    "dtype, shape, weights",
    [
        pytest.param("float32", (70, 64), (), id="several teams a warp"),
        pytest.param("bfloat16", (9, 768), (), id="several warps a team"),
        pytest.param("float32", (5, 3, 333), (3,), id="no packets, and a weight a head"),
        pytest.param("float32", (3, 8204), (), id="longer than the registers"),
        pytest.param("bfloat16", (2, 5, 2051), (2, 1), id="several rows a block"),
    ],
)


@each_layout
@pytest.mark.slow
def test_on_a_simulated_gpu(simulated, dtype, shape, weights):
    compare(simulated, jax.devices("cpu")[0], dtype, shape, weights)


def test_gelu_with_a_broadcast_argument(simulated):
    with jax.default_device(jax.devices("cpu")[0]):
        x = normal(16)
        assert_close(jax.jacrev(simulated.gelu_tanh)(x), jax.jacrev(jax.nn.gelu)(x))


@needs_gpu
@each_layout
def test_on_a_gpu(dtype, shape, weights):
    assert "cuda" in _rows.library().rms_norm.platforms
    compare(_rows.library(), jax.devices("cuda")[0], dtype, shape, weights)
