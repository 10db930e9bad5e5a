"""The examples of state, in-place updates and random bits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats
from support import EXAMPLES, assert_close, example, normal

import jax_ops as jo

KEY = jax.random.key(0)


def test_stateful_ops_follow_their_attributes():
    ops, a, b = example("stateful").ops, normal(2, 3, 4), normal(4, 5)
    for alpha in (1.0, 2.5):
        assert_close(ops.scaled_gemm(a, b, alpha=alpha), alpha * a @ b)
    assert_close(ops.leaky_relu(a), np.maximum(a, 0))
    assert_close(jax.value_and_grad(ops.leaky_relu)(-2.0, degrees=45), (-2, 1))


def test_the_planned_fft_composes_with_transforms():
    def run(fft):
        def loss(x):
            return jnp.abs(jax.lax.scan(lambda c, _: (fft(c) / 8, None), x + 0j, length=3)[0]).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(jax.checkpoint(loss))))(normal(5, 64))

    fft = example("stateful").ops.fft
    assert_close(run(fft), run(jnp.fft.fft), 1e-4)
    with pytest.raises(ValueError, match="fft: n must be a power of two, but is 6"):
        fft(jnp.ones(6, jnp.complex64))


def test_a_flax_variable_counts_calls():
    layer, call = example("stateful").CountingRelu(), nnx.jit(lambda layer, x: layer(x))
    for _ in range(3):
        call(layer, jnp.ones(2))
    assert layer.calls[...] == 3


@pytest.mark.parametrize("form", ["step", "transformation"])
@pytest.mark.slow
def test_adam_equals_optax_over_100_steps(form):
    def with_optax(optimizer):
        def step(params, state, grads, _):
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(params, updates), state

        return optimizer.init, jax.jit(step)

    def train(init, step):
        params = {"w": jnp.array(normal(7, 9)), "b": jnp.array(normal(9))}
        state, gradient = (
            init(params),
            jax.jit(lambda ps, k: jax.tree.map(lambda p: p + jnp.sin(k), ps)),
        )
        for k in range(100):
            params, state = step(params, state, gradient(params, k), 0.01)
        return params

    adam = example("adam")
    ours = (adam.init, adam.step) if form == "step" else with_optax(adam.adam(0.01))
    assert_close(train(*ours), train(*with_optax(optax.adam(0.01))), 2e-5)


@pytest.mark.slow
def test_the_adam_step_has_no_temporary_of_a_parameters_size():
    adam, p = example("adam"), jnp.ones(100_000)
    memory = adam.step.lower(p, adam.init(p), p, 0.1).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1024
    assert memory.alias_size_in_bytes >= 3 * p.nbytes


@pytest.mark.slow
def test_noisy_relu_has_the_gradient_of_the_noise_that_it_drew():
    noisy_relu = jo.load(EXAMPLES / "noise.cc").noisy_relu
    y, pullback = jax.vjp(lambda x: noisy_relu(x, KEY), jnp.zeros(50_000))
    np.testing.assert_array_equal(pullback(jnp.ones_like(y))[0], y > 0)
    assert stats.kstest(np.asarray(y)[y > 0], "halfnorm").pvalue > 1e-3


def test_dropout_stores_no_mask():
    dropout = jo.load(EXAMPLES / "noise.cc").dropout
    y, pullback = jax.vjp(lambda x: dropout(x, KEY, rate=0.25), jnp.ones(50_000))
    assert stats.binomtest(int((y == 0).sum()), y.size, 0.25).pvalue > 1e-3
    np.testing.assert_array_equal(pullback(jnp.ones_like(y))[0], y)
    assert sum(kept.size for kept in jax.tree.leaves(pullback)) == 2
    assert not dropout(y, KEY, rate=1).any()
    with pytest.raises(ValueError, match="dropout: rate must lie in"):
        dropout(y, KEY, rate=2)
