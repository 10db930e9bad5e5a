import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from support import EXAMPLES, assert_close, example, lowered, normal

import jax_ops as jo


def test_relu_uses_its_hand_written_backward_and_double_backward():
    relu, x = jo.load(EXAMPLES / "relu.cc").relu, jnp.array([-1.0, 0.0, 2.0, jnp.nan])
    np.testing.assert_array_equal(relu(x), [0, 0, 2, np.nan])
    second = jax.vmap(jax.grad(jax.grad(lambda x: relu(x) ** 3)))
    assert second(x[:3]).tolist() == [0, 0, 12]
    assert 'op = "relu_grad_grad"' in lowered(second, x)
    _, pullback = jax.vjp(relu, x[:3])
    assert [kept.tolist() for kept in jax.tree.leaves(pullback)] == [[0, 0, 2]]


def test_gemm():
    gemm = jo.load(EXAMPLES / "gemm.cc").gemm
    assert gemm(jnp.array([[1.0, 2, 3], [4, 5, 6]]), jnp.array([[7.0], [8], [9]])).tolist() == [
        [50],
        [122],
    ]
    a, b = normal(3, 40, 50), normal(50, 60)
    for transform in (jax.grad, lambda f, _: lambda *xs: jax.jvp(f, xs, xs)):
        run = lambda f, transform=transform: transform(lambda a, b: jnp.sin(f(a, b)).sum(), (0, 1))(
            a, b
        )
        assert_close(run(gemm), run(jnp.matmul), 1e-3)


def test_swish_has_derivatives_with_no_gradient_code():
    ours, x = jo.load(EXAMPLES / "swish.cc").swish, jnp.array([-1000.0, -100, -3, 0, 0.5, 100])
    ours, plain = lambda x, op=ours: op(x, beta=1.5), lambda x: x * jax.nn.sigmoid(1.5 * x)
    for _ in range(4):
        assert_close(jax.jit(jax.vmap(ours))(x), jax.jit(jax.vmap(plain))(x))
        ours, plain = jax.grad(ours), jax.grad(plain)


@pytest.mark.parametrize(
    ("dtype", "tol"), [("float64", 1e-11), ("float32", 1e-4), ("bfloat16", 1e-2)]
)
def test_rms_norm_and_its_fused_backward(dtype, tol, x64):
    def run(f, x, w, dy):
        y, pullback = jax.vjp(f, x, w)
        return y, pullback(dy)

    shapes = [(300, 77), (77,), (300, 77)]
    args = [normal(*shape, seed=k, dtype=jnp.dtype(dtype)) for k, shape in enumerate(shapes)]
    plain = lambda x, w: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w
    expected = run(plain, *(x.astype(np.float64) for x in args))
    assert_close(run(jo.load(EXAMPLES / "rms_norm.cc").rms_norm, *args), expected, tol)


def test_rms_norm_stores_no_weight_or_gradient_for_each_row():
    rms_norm, x = jo.load(EXAMPLES / "rms_norm.cc").rms_norm, normal(512, 256)
    backward = jax.jit(lambda x, w: (lambda y, pull: (y, pull(x)))(*jax.vjp(rms_norm, x, w)))
    assert backward.lower(x, x[0]).compile().memory_analysis().temp_size_in_bytes < x.nbytes / 50


@pytest.mark.parametrize("ecc", [0.0, 0.3, 0.999])
def test_kepler_equals_a_root_finder_and_its_differences(ecc, x64):
    def solve(mean, ecc):
        anomaly = brentq(lambda e: e - ecc * np.sin(e) - mean, -30, 30, xtol=1e-15)
        return np.array([np.sin(anomaly), np.cos(anomaly)])

    kepler, h = example("kepler").kepler, 1e-6
    for mean in (0.05, 2.0, -20.0):
        assert_close(kepler(mean, ecc), list(solve(mean, ecc)), 1e-12)
        by_mean = (solve(mean + h, ecc) - solve(mean - h, ecc)) / (2 * h)
        by_ecc = (solve(mean, ecc + h) - solve(mean, ecc - h)) / (2 * h)
        jacobian = np.array(jax.jacrev(kepler, (0, 1))(mean, ecc))
        assert_close(jacobian, np.stack([by_mean, by_ecc], 1), 1e-7)


def test_kepler_refuses_an_open_orbit():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"kepler: ecc must lie in .*, but is 1.5"):
        example("kepler").kepler(1.0, 1.5).sin.block_until_ready()


@pytest.mark.slow
def test_the_digits_model_learns_as_its_plain_twin_does(capsys):
    losses, twin_losses, accuracy = example("train_digits").main()
    np.testing.assert_allclose(losses, twin_losses, rtol=1e-2)
    assert accuracy >= 0.95
    assert capsys.readouterr().out.splitlines()[-1] == f"test accuracy: {accuracy:.1%}"
