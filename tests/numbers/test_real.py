"""Dual numbers, on Vec and on plain numbers, and the recorded body, all against jax.numpy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from .bodies import REAL

forms = pytest.mark.parametrize("form", ["vec", "plain", "sym"])
POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "pow", "polygamma", "zeta"}
WITHIN_ONE = {"asin", "acos", "atanh", "erfinv", "log1p"}


def by_jax(name, *args):
    value, pull = jax.vjp(REAL[name][1], *np.array(args, float))
    return np.array([value, *pull(np.ones_like(value))])


@forms
@pytest.mark.parametrize("name", [name for name, (_, reference) in REAL.items() if reference])
@pytest.mark.slow
def test_value_and_partials(harness, name, form):
    x, y, z = np.random.default_rng(0).uniform(-3, 3, (3, 16))
    x = abs(x) if name in POSITIVE else x / 3 if name in WITHIN_ONE else x
    x = 1 + abs(x) if name == "acosh" else x
    x = -abs(x) if name == "exp_nonpositive" else x
    expected = by_jax(name, x, y, z)
    assert np.isfinite(expected).all()
    assert_allclose(harness.real(name, form, x, y, z), expected, rtol=1e-12, atol=1e-15)


@forms
@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("abs", [(0, 1, 1), (-0.0, 1, 1)]),
        ("sign", [(0, 1, 1)]),
        ("round", [(0.5, 1, 1), (1.5, 1, 1), (-2.5, 1, 1)]),
        ("max", [(1, 1, 1), (np.nan, 1, 1), (1, np.nan, 1)]),
        ("min", [(1, 1, 1), (np.nan, 1, 1), (1, np.nan, 1)]),
        ("clamp", [(0, 0, 1), (1, 0, 1), (0, 0, 0), (0, 2, 1)]),
        ("pow", [(0, 1, 1), (0, 2, 1), (0, 0.5, 1), (-2, 2, 1), (2, 0, 1)]),
        ("copysign", [(0, -1, 1), (-0.0, 1, 1), (2, -0.0, 1)]),
        ("i0e", [(0, 1, 1)]),
        ("i1e", [(0, 1, 1)]),
        ("sqrt", [(0, 1, 1)]),
        ("softplus", [(0, 1, 1), (1000, 1, 1), (-1000, 1, 1)]),
    ],
)
def test_ties_and_edges_follow_jax(harness, name, points, form):
    args = np.resize(np.array(points, float), (16, 3)).T
    assert_allclose(harness.real(name, form, *args), by_jax(name, *args), rtol=1e-14)


@forms
def test_slopes_are_zero_where_jax_has_nan_at_the_origin(harness, form):
    assert_array_equal(harness.real("pow", form, 0, 0)[:, 0], [1, 0, 0, 0])
    assert_array_equal(harness.real("hypot", form, 0, 0)[:, 0], [0, 0, 0, 0])


@forms
def test_select_hides_the_other_side(harness, form):
    assert_array_equal(harness.real("guarded_sqrt", form, [-1, 0, 4])[1], [0, 0, 0.25])


@forms
def test_constants_and_other_inputs_make_no_nan(harness, form):
    assert_allclose(harness.real("square", form, -3)[:, 0], [9, -6, 0, 0], rtol=1e-14)
    assert_array_equal(harness.real("product", form, np.inf, 2)[:, 0], [np.inf, 2, np.inf, 0])


@forms
@pytest.mark.parametrize("beta", [1, 4])
def test_swish_survives_overflow_in_float32(harness, form, beta):
    # At -88 the exponential is finite, but its slope need not be.
    x = np.array([-1000, -100, -88, -60, -1, 0, 2, 100]) / beta
    s = np.exp(-np.logaddexp(0, -beta * x))
    expected = [x * s, s + beta * x * s * (1 - s), x * x * s * (1 - s), 0 * x]
    actual = harness.real("swish", form, x, beta, dtype=np.float32)
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-33)
