import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, lowered, normal

from jax_ops._native.builtin import load_builtin
from jax_ops.nn import Int8Weight, linear


def rounded(w):
    scales = abs(w).max(0) / np.float32(127)
    return np.round(w / np.where(scales, scales, 1)).astype(np.float64) * scales


def weights(k, n):
    """Their columns differ in size, one is zero, and no element is near a tie in rounding."""
    integers = np.random.default_rng(k).integers(-126, 127, (k, n))
    integers[0] = 127
    w = (integers + normal(k, n).clip(-1, 1) * 0.4 * (integers != 127)) * normal(n) / 127 / k**0.5
    w[:, n // 2] = 0
    return w.astype(np.float32)


W, B = weights(40, 70), normal(70)
SMALL = Int8Weight.quantize(W)


# Each height that is read in place, then widened blocks: one, and several of depth and of width.
@pytest.mark.parametrize(("k", "n"), [(2, 1), (40, 70), (801, 600)])
def test_a_product_is_that_with_the_rounded_weights(k, n):
    w, b, xs = weights(k, n), normal(n), [normal(rows, k) for rows in (0, 1, 2, 3, 4, 5, 300)]
    ys = jax.jit(lambda w, xs: [linear(x, w, b, activation="relu") for x in xs])(
        Int8Weight.quantize(w), xs
    )
    assert_close(ys, [np.maximum(x @ rounded(w) + b, 0) for x in xs])


@pytest.mark.parametrize(("dtype", "tol"), [("bfloat16", 1e-2), ("float64", 1e-6)])
def test_the_result_has_the_dtype_of_x(dtype, tol, x64):
    x = jnp.asarray(normal(2, 3, 40), dtype)
    y = jax.jit(linear)(x, SMALL)
    assert y.dtype == dtype
    assert_close(y, np.asarray(x, np.float64) @ rounded(W), tol)


def test_derivatives_are_those_of_the_rounded_layer():
    def derivatives(layer):
        def loss(x, b):
            return layer(x, b).sum()

        x = normal(3, 40)
        return jax.jvp(jax.grad(loss, (0, 1)), (x, B), (x[::-1], B[::-1]))

    ours = jax.jit(lambda: derivatives(lambda x, b: linear(x, SMALL, b, activation="silu")))()
    assert_close(ours, jax.jit(lambda: derivatives(lambda x, b: jax.nn.silu(x @ rounded(W) + b)))())


def test_a_stack_of_weights_under_vmap():
    stack, x = np.stack([W, -2 * W]), normal(2, 3, 40)
    y = jax.jit(jax.vmap(lambda x, w: linear(x, Int8Weight.quantize(w))))(x, stack)
    assert_close(y, x @ np.stack([rounded(w) for w in stack]))


def test_columns_are_rounded_alike():
    found = jax.jit(SMALL.columns)(np.int8([[0, 69], [-1, 64], [70, -71]]))
    assert_close(found[:2], rounded(W).T[[[0, 69], [-1, 64]]])
    assert np.isnan(found[2]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_column_alone(value):
    w = W.copy()
    w[3, 5] = value
    y = linear(normal(40), Int8Weight.quantize(w))
    assert np.flatnonzero(~np.isfinite(y)).tolist() == [5]


def test_a_weight_is_never_widened_whole():
    w = jax.eval_shape(Int8Weight.quantize, jax.ShapeDtypeStruct((1024, 32768), jnp.float32))
    x = normal(2, 1024)
    gradient = jax.grad(lambda x, w: linear(x, w, activation="gelu").sum())
    memory = jax.jit(gradient).lower(x, w).compile().memory_analysis()
    assert memory.temp_size_in_bytes < w.panels.size
    assert "linear_int8" in lowered(linear, x, w)
    on_gpu = lowered(linear, x, w, platform="cuda")
    assert "@jax_ops" not in on_gpu and "stablehlo.while" in on_gpu


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Int8Weight.quantize(B), ValueError, r"w has shape \(70,\), but must be \(k, n\)"),
        (lambda: Int8Weight.quantize(W > 0), TypeError, "w is bool, but must be of real floats"),
        (lambda: linear(B, SMALL), ValueError, r"x has shape \(70,\) and w has \(40, 70\)"),
        (lambda: linear(W.T, SMALL, B[:3]), ValueError, r"b has shape \(3,\)"),
        (lambda: linear(W.T, SMALL, transposed=True), ValueError, "Give no packed or transposed"),
        (lambda: linear(W.T, Int8Weight(SMALL.panels, 200)), ValueError, "matrix of width 200"),
        (lambda: SMALL.columns(B), TypeError, "indices is float32, but must be integers"),
    ],
)
def test_errors(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_the_kernel_refuses_panels_of_another_shape():
    op = load_builtin("products").linear_int8
    with pytest.raises(jax.errors.JaxRuntimeError, match="not the panels of a matrix"):
        op(normal(41), SMALL.panels, None, n=70, activation="none").block_until_ready()
