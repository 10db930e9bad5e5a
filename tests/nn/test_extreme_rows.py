"""Rows with a huge mean, with no spread and near overflow, against NumPy in extended precision."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from simulator import on_gpu
from support import lowered, needs_nvcc, normal

from jax_ops import nn
from jax_ops.nn import _row_references, _rows

WIDE = np.longdouble


def extreme_rows(length, dtype):
    """Usual rows stand among them, since short rows are taken several at once."""
    info = jnp.finfo(dtype)
    largest, ulp = WIDE(info.max), WIDE(info.eps)
    noise, first = WIDE(normal(length)).clip(-3, 3), np.arange(length) == 0
    rows = [noise]
    for size in largest ** np.array([0.1, 0.2, 0.26, 0.32, 0.45, 0.5, 0.55, 0.8, 0.97], WIDE):
        rows += [size + 0 * noise, -size * (1 + ulp * first), size * (1 + 9 * ulp * noise)]
        rows += [size / 3 * noise, noise + size * first, noise]
    rows += [largest + 0 * noise, -largest + 0 * noise, largest * np.sign(noise), 0 * noise]
    rows += [largest / 3 * noise, largest * (1 - 2 * first), largest * (0.9 + noise / 100)]
    return np.float64(rows).astype(dtype)


def assert_rows_close(actual, expected, size, dtype):
    """Within a few roundings of `size`, which is a number for each row."""
    info, wide = jnp.finfo(dtype), jnp.finfo(jnp.promote_types(dtype, np.float32))
    actual = WIDE(np.float64(actual))
    overflows = (
        np.isinf(actual) & (actual * np.sign(expected) > 0) & (abs(expected) > float(info.max))
    )
    # Kernels and XLA flush subnormal numbers to 0, before a factor of up to some tens.
    allowed = (float(info.eps) + 30 * float(wide.eps)) * size + 64 * WIDE(float(info.tiny))
    wrong = ~(overflows | (abs(actual - expected) <= allowed))
    assert not wrong.any(), np.flatnonzero(wrong.reshape(len(wrong), -1).any(1))


def peak(x):
    return abs(x).max(-1, keepdims=True)


def with_gradients(function, dy, *args):
    y, pull = jax.vjp(function, *args)
    return y, *pull(dy.astype(y.dtype))


def check_norm(function, is_centred, length, dtype):
    x = extreme_rows(length, dtype)
    dy = normal(*x.shape, dtype=dtype)
    scale = normal(length, dtype=jnp.promote_types(dtype, np.float32))
    y, dx, dscale = jax.jit(partial(with_gradients, function))(dy, x, scale)

    n, dy = WIDE(np.float64(x)), WIDE(np.float64(dy))
    mean = partial(np.mean, axis=-1, keepdims=True)
    if is_centred:
        n -= n[:, -1:].copy()
        n -= mean(n)
    rstd = 1 / np.sqrt(mean(n * n) + 1e-6)
    n, g = n * rstd, dy * scale
    assert_rows_close(y, n * scale, np.maximum(peak(n), 1) * peak(scale), dtype)
    due = rstd * (g - is_centred * mean(g) - n * mean(g * n))
    assert_rows_close(dx, due, rstd * peak(g), dtype)
    assert_rows_close(dscale, (dy * n).sum(0), abs(dy * n).sum(0), scale.dtype)


# Rows in columns, with a tail, and whole vectors.
each_row = pytest.mark.parametrize(
    "length, dtype",
    [
        *((length, "float32") for length in (1, 3, 7, 30, 173, 1000, 8192)),
        *((length, dtype) for length in (13, 768) for dtype in ("bfloat16", "float16", "float64")),
    ],
)
pytestmark = pytest.mark.skipif(np.finfo(WIDE).maxexp <= 1024, reason="no extended precision")


@each_row
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_norms(name, length, dtype, x64):
    check_norm(getattr(nn, name), name == "layer_norm", length, jnp.dtype(dtype))


@pytest.mark.parametrize("length, dtype", [(1000, "float32"), (30, "bfloat16"), (173, "float64")])
def test_the_references_of_norms(length, dtype, x64):
    layer_norm = partial(_row_references.layer_norm, bias=0, eps=1e-6)
    check_norm(layer_norm, True, length, jnp.dtype(dtype))
    check_norm(partial(_row_references.rms_norm, eps=1e-6), False, length, jnp.dtype(dtype))


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("length, dtype", [(3, "float32"), (173, "float32"), (64, "bfloat16")])
def test_the_cuda_kernels_of_norms(length, dtype):
    """Teams with usual rows share a block, and its barriers, with the others."""
    with on_gpu():
        ops = _rows._load.__wrapped__()
        assert "cuda" in ops.layer_norm.platforms
        layer_norm = lambda x, scale: ops.layer_norm(x, scale, jnp.zeros(length), eps=1e-6)
        check_norm(layer_norm, True, length, jnp.dtype(dtype))
        check_norm(partial(ops.rms_norm, eps=1e-6), False, length, jnp.dtype(dtype))


def test_a_row_does_not_depend_on_its_neighbours():
    x = extreme_rows(30, np.float32)
    usual = np.broadcast_to(x[0], x.shape)
    assert "@jax_ops" in lowered(nn.layer_norm, x)
    np.testing.assert_array_equal(nn.layer_norm(x)[::6][:10], nn.layer_norm(usual)[:10])


@each_row
def test_the_softmaxes(length, dtype, x64):
    x = extreme_rows(length, dtype := jnp.dtype(dtype))
    dy, labels = normal(*x.shape, dtype=dtype), np.arange(len(x)) % length

    @jax.jit
    def run(dy, x):
        loss = partial(nn.softmax_cross_entropy, integer_labels=labels)
        pairs = (nn.softmax, dy), (nn.log_softmax, dy), (loss, dy[:, 0])
        return [y for f, cotangent in pairs for y in with_gradients(f, cotangent, x)]

    found = run(dy, x)
    x, dy, hot = WIDE(np.float64(x)), WIDE(np.float64(dy)), labels[:, None] == np.arange(length)
    log_p = x - x.max(-1, keepdims=True)
    log_p -= np.log(np.exp(log_p).sum(-1, keepdims=True))
    p, total = np.exp(log_p), partial(np.sum, axis=-1, keepdims=True)
    expected = [
        (p, peak(p)),
        (p * (dy - total(p * dy)), 2 * peak(p) * peak(dy)),
        (log_p, 1 - log_p),
        (dy - p * total(dy), peak(dy) + p * total(abs(dy))),
        (-log_p[hot], 1 - log_p[hot]),
        (dy[:, :1] * (p - hot), abs(dy[:, :1])),
    ]
    for y, (due, size) in zip(found, expected, strict=True):
        assert_rows_close(y, due, size, dtype)


@pytest.mark.parametrize("reduction", [None, "sum"])
@pytest.mark.parametrize("classes", [40, 1100])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fused_loss_on_extreme_logits(dtype, classes, reduction):
    w = extreme_rows(classes, dtype := jnp.dtype(dtype))
    x, labels = np.eye(len(w), dtype=dtype), np.float64(w).argmax(-1)
    loss = lambda w: nn.linear_cross_entropy(x, w, labels, reduction=reduction).sum()
    total, dw = jax.jit(jax.value_and_grad(loss))(w)
    log_p, hot = special.log_softmax(np.float64(w), -1), np.eye(classes, dtype=bool)[labels]
    np.testing.assert_allclose(total, -log_p[hot].sum(), 1e-5)
    assert_rows_close(dw, np.exp(log_p) - hot, 1, dtype)


@pytest.mark.parametrize("classes", [40, 1100])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_fused_loss_does_not_round_logits_to_a_half_type(dtype, classes):
    x, w = normal(70, 20, dtype=jnp.dtype(dtype)), normal(20, classes, dtype=jnp.dtype(dtype))
    x[:, 0], w[0] = 256, 256
    log_p = special.log_softmax(np.float64(x) @ np.float64(w), -1)
    losses = nn.linear_cross_entropy(x, w, np.zeros(70, np.int32))
    np.testing.assert_allclose(losses, -log_p[:, 0], atol=0.1)


@pytest.mark.parametrize("approximate", [True, False])
@pytest.mark.parametrize("copies", [1, 64], ids=["plain", "kernel"])
def test_gelu_in_both_modes(approximate, copies):
    x = np.tile(np.float32([-3e38, -1e20, -1e13, -200, 200, 1e13, 1e20, 3e38]), copies)
    gelu, ones = partial(nn.gelu, approximate=approximate), np.ones_like(x)
    found = *with_gradients(gelu, ones, x), jax.jvp(gelu, (x,), (ones,))[1]
    np.testing.assert_allclose(found, [np.maximum(x, 0), x > 0, x > 0], 1e-6, 1e-30)
