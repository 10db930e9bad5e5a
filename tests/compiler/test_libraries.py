"""Other people's libraries compile unedited, and give their own values and gradients."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, check, check_gradient, strict, with_gradient

import jax_ops as jo

pytestmark = pytest.mark.slow

CASES = Path(__file__).parents[2] / "benchmarks/models/libraries.py"
cases = SimpleNamespace(**runpy.run_path(str(CASES)))


def test_diffrax_adaptive_solve(x64):
    solve, (rates,) = cases.lotka_volterra(5)
    fast, rates = jo.optimize_for(solve), np.float64(rates)
    assert [entry.name for entry in fast.explain(rates[0]).replaced] == ["loops"]
    expected = with_gradient(jax.vmap(solve), [rates])
    for ours in (strict(solve), fast):
        assert_same(with_gradient(jax.vmap(ours), [rates]), expected, 1e-7)


def test_diffrax_reports_its_own_error():
    solve, (rates,) = cases.lotka_volterra(3)
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.vmap(strict(lambda p: solve(p, max_steps=5)))(rates).block_until_ready()


@pytest.mark.parametrize("case", [cases.kalman, cases.hmm])
def test_dynamax_filters(case):
    function, args = case(5, steps=50)
    check_gradient(function, *args, tol=2e-4)


def test_blackjax_nuts_takes_the_same_steps(x64):
    chain, (starts, keys) = cases.nuts(5, steps=8)
    check(chain, np.float64(starts), keys, tol=1e-7)


@pytest.mark.parametrize("cell", ["GRUCell", "LSTMCell"])
def test_flax_recurrent_cells(cell):
    apply, args = cases.recurrent(cell, 3, steps=10)

    def run(function):
        def loss(params, xs):
            return jnp.sin(jax.vmap(function, (None, 0))(params, xs)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*args)

    assert_same(run(strict(apply)), run(apply), 2e-4)
