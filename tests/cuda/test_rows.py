"""Every CUDA kernel of the row ops, against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from simulator import fresh_builtins, on_gpu, simulated
from support import assert_close, needs_nvcc, normal

import jax_ops as jo
from jax_ops.nn import _rows

pytestmark = [needs_nvcc, pytest.mark.slow]

TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
# The shape of x, and the leading shape of the weights.
LAYOUTS = {
    "one element": ((1, 1), ()),
    "several teams a warp": ((70, 64), ()),
    "several warps a team": ((9, 768), ()),
    "no packets, and a weight a head": ((5, 3, 333), (3,)),
    "longer than the registers": ((3, 8200), ()),
    "several rows a block": ((2, 3, 2051), (2, 1)),
}


@pytest.fixture(scope="module")
def ops():
    with fresh_builtins():
        with on_gpu():
            library = _rows.library()
        assert all("cuda" in op.platforms for op in library)
        yield library


def every_op(ops, x, dy, scale, where, labels):
    calls = {
        "rms_norm": (partial(ops.rms_norm, eps=1e-6), x, scale),
        "layer_norm": (partial(ops.layer_norm, eps=1e-6), x, scale, -scale),
        "softmax": (partial(ops.softmax, where=None), x),
        "masked softmax": (partial(ops.softmax, where=where), x),
        "log_softmax": (partial(ops.log_softmax, where=where), x),
        "cross entropy": (partial(ops.softmax_cross_entropy, labels=labels), x),
        "gelu_tanh": (ops.gelu_tanh, x),
        "gelu_erf": (ops.gelu_erf, x),
    }
    found = {}
    for name, (function, *args) in calls.items():
        y, pull = jax.vjp(function, *args)
        found[name] = y, *pull(dy if y.shape == dy.shape else dy[..., 0].astype(y.dtype))
    return found


def in_numpy(x, dy, scale, where, labels):
    """Each op's result and gradients."""
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    total = partial(np.sum, axis=-1, keepdims=True)
    mean = partial(np.mean, axis=-1, keepdims=True)

    def as_weight(terms):
        shape = (1,) * (x.ndim - scale.ndim) + scale.shape
        return terms.sum(tuple(k for k, n in enumerate(shape) if n == 1)).reshape(scale.shape)

    def norm(center):
        spread = np.sqrt(mean(center(x) ** 2) + 1e-6)
        unit, pulled = center(x) / spread, dy * scale
        dx = (center(pulled) - unit * mean(pulled * unit)) / spread
        return unit * scale, dx, as_weight(dy * unit)

    def softmax(mask):
        p = np.exp(x) * mask / np.maximum(total(np.exp(x) * mask), 1e-300)
        return p, p * (dy - total(p * dy))

    def gelu(cdf):
        # A step along the imaginary axis gives the derivative, with no cancellation.
        y = (x + 1e-20j) * cdf(x + 1e-20j)
        return y.real, dy * y.imag * 1e20

    centered, *norm_gradients = norm(lambda v: v - mean(v))
    p, masked = softmax(True)[0], softmax(where)[0]
    is_label, counts = labels[..., None] == np.arange(x.shape[-1]), labels >= 0
    with np.errstate(divide="ignore"):
        log_masked = np.log(masked)
    return {
        "rms_norm": norm(lambda v: v),
        "layer_norm": (centered - scale, *norm_gradients, as_weight(dy)),
        "softmax": softmax(True),
        "masked softmax": softmax(where),
        "log_softmax": (log_masked, where * (dy - masked * total(dy * where))),
        "cross entropy": (
            np.where(counts, -(np.log(p) * is_label).sum(-1), np.nan),
            (p - is_label) * dy[..., :1] * counts[..., None],
        ),
        "gelu_tanh": gelu(lambda z: (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2),
        "gelu_erf": gelu(lambda z: (1 + scipy.special.erf(z / np.sqrt(2))) / 2),
    }


def arguments(dtype, shape, weights):
    x, dy = (normal(*shape, seed=seed, dtype=jnp.dtype(dtype)) for seed in (0, 1))
    where, scale = normal(*shape[-2:], seed=2) > -1, normal(*weights, shape[-1], seed=3)
    where[0] = False
    labels = np.random.default_rng(0).integers(-1, shape[-1], shape[:-1], np.int32)
    return x, dy, scale, where, labels


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_and_gradients(ops, layout, dtype):
    args = arguments(dtype, *LAYOUTS[layout])
    with on_gpu():
        found = jax.jit(partial(every_op, ops))(*args)
    for name, due in in_numpy(*args).items():
        assert_close(found[name], due, TOLERANCES[dtype])


def test_small_arrays_reach_every_kernel_and_no_result_depends_on_the_order_of_threads(ops):
    with simulated() as device:
        for dtype in TOLERANCES:
            for size in (7, 16):
                args, run = arguments(dtype, (70, size), ()), jax.jit(partial(every_op, ops))
                forwards = jax.block_until_ready(run(*args))
                with device.backwards():
                    assert_close(run(*args), forwards, 0)
        activity = device.activity()
        launched = {launch.kernel for launch in activity.launches}
        assert launched == device.kernels("4rows")
        assert activity.waits == 0


def test_gelu_with_a_broadcast_argument(ops):
    with on_gpu():
        x = normal(16)
        assert_close(jax.jacrev(ops.gelu_tanh)(x), jax.jacrev(jax.nn.gelu)(x))


def test_the_public_functions_take_the_kernels(ops):
    x, w = normal(8, 64), normal(64)
    with simulated() as device:
        y = jo.nn.rms_norm(x, w, eps=1e-6)
        assert_close(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w)
        assert len(device.activity().launches) == 1
