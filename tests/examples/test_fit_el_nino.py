"""The first example reaches the fit of plain JAX, and that of statsmodels."""

import re
import runpy

import jax.numpy as jnp
import numpy as np
import pytest
from support import EXAMPLES

statsmodels = pytest.importorskip("statsmodels.tsa.statespace.structural")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "fit_el_nino.py"))


@pytest.mark.filterwarnings("error:.*runs as plain JAX")
def test_it_reaches_the_fit_of_statsmodels(example):
    ys = example["anomalies"]()
    ours = example["fit"](example["log_likelihood"], jnp.asarray(ys))

    cycle = {"cycle": True, "stochastic_cycle": True, "damped_cycle": True}
    model = statsmodels.UnobservedComponents(ys, irregular=True, **cycle)
    model.ssm.initialize_known(np.zeros(2), np.eye(2))
    model.loglikelihood_burn = 0
    due = model.fit([0.1, 0.1, 0.2, 0.8], disp=False, maxiter=200)
    noise, shock, frequency, damping = due.params
    assert ours.log_likelihood == pytest.approx(due.llf, abs=0.01)
    expected = [2 * np.pi / frequency, damping, shock**0.5, noise**0.5]
    np.testing.assert_allclose(ours.parameters, expected, rtol=0.01, atol=0.005)


@pytest.mark.slow
def test_it_prints_both_fits_and_both_times(example, capsys):
    example["main"]()
    printed = capsys.readouterr().out
    assert len(re.findall(r"( +-?\d+\.\d{3}){2}\n", printed)) == 7
    assert "The fits agree" in printed
