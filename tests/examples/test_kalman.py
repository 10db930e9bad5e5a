import jax
import numpy as np
import pytest
from support import assert_close, example

pytestmark = pytest.mark.slow


def test_the_gradient_equals_that_of_a_scan(x64):
    kalman = example("kalman")
    args = kalman.simulate(50, 0.9, 0.5, 0.7), *kalman.cycle(0.8, 0.4, 1.0)
    ours, plain = (
        jax.jit(jax.value_and_grad(f, range(5)))(*args) for f in (kalman.kalman, kalman.kalman_scan)
    )
    assert_close(ours, plain, 1e-10)


def test_nuts_finds_the_posterior_that_it_finds_with_a_scan():
    pytest.importorskip("numpyro")
    kalman = example("kalman")
    y = kalman.simulate(100, 0.9, 0.5, 0.7)
    ours, plain = (
        kalman.sampler(f, y)(jax.random.key(0)) for f in (kalman.kalman, kalman.kalman_scan)
    )
    for name, draws in plain.items():
        assert abs(ours[name].mean() - draws.mean()) < 0.3 * draws.std()
        np.testing.assert_allclose(ours[name].std(), draws.std(), rtol=0.25)
