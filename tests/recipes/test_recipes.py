"""Each recipe of the manual runs on a kernel, and gives what it gives without jax_ops."""

import os
import re
import runpy

import jax
import numpy as np
import pytest
from support import EXAMPLES, ROOT

import jax_ops as jo
from jax_ops._frontends.kernel import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the recipes are for a CPU"),
    pytest.mark.filterwarnings("error:.*runs as plain JAX"),
]

PAGE = ROOT / "docs/recipes.md"
RECIPES = dict(re.findall(r"^## ([^\n]+)\n.*?^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S))


@pytest.fixture
def kernels(monkeypatch):
    """Those that the test has lowered."""
    monkeypatch.setattr(native, "recorded", {})
    return native.recorded


def same_values(ours, plain):
    assert np.ptp(plain) > 0.1
    np.testing.assert_allclose(ours, plain, rtol=2e-3, atol=2e-3)


def same_choices(ours, plain):
    """Rounding may tip a choice, and with it the rest of that episode."""
    assert 0.1 < np.mean(plain) < 0.9
    assert np.mean(np.all(ours == plain, axis=1)) > 0.98


def same_posterior(ours, plain):
    """With 2,000 draws, a mean is off by about 0.03 deviations, and a deviation by 2%."""
    deviations = plain.std((0, 1))
    assert np.all(abs(ours.mean((0, 1)) - plain.mean((0, 1))) < 0.2 * deviations)
    np.testing.assert_allclose(ours.std((0, 1)), deviations, rtol=0.15)


CHECKS = {
    "diffrax": ("paths", same_values),
    "optimistix": ("fits", same_values),
    "NumPyro": ("draws", same_posterior),
    "BlackJAX": ("draws", same_posterior),
    "MJX": ("angles", same_values),
    "An RL rollout": ("actions", same_choices),
}


@pytest.mark.parametrize("heading", RECIPES)
def test_a_recipe_agrees_with_plain_jax(heading, kernels, monkeypatch):
    result, check = CHECKS[heading]

    def run():
        names = {}
        exec(compile(RECIPES[heading], f"recipes.md, {heading}", "exec"), names)
        return np.asarray(names[result])

    jax.devices()  # They are now fixed, whatever a recipe asks for.
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    with monkeypatch.context() as patch:
        patch.setattr(jo, "optimize_for", jax.jit)
        patch.setattr(jo, "kernel", lambda function: function)
        plain = run()
    assert not kernels
    check(run(), plain)
    assert kernels


def test_the_votes_have_the_plain_posterior(kernels, capsys):
    example = runpy.run_path(str(EXAMPLES / "fit_votes.py"))
    plain, ours = example["main"](draws=200)
    assert kernels and example["errors_apart"](plain, ours) < 5
    for name, due in plain.posterior.items():
        np.testing.assert_allclose(ours.posterior[name]["std"], due["std"], rtol=0.4, err_msg=name)
    assert re.search(r"sampling \(s\) +[\d.]+ +[\d.]+\n", capsys.readouterr().out)
