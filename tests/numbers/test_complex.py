import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from .bodies import COMPLEX

forms = pytest.mark.parametrize("form", ["vec", "plain", "sym"])
# Zeros of both signs on both sides of the cut, and points where the formulas change branch.
SEAMS = np.array([complex(-4, 0.0), complex(-4, -0.0), 2, 2j, -2j, 1 + 1j, -1 + 1j, 1])


@forms
@pytest.mark.parametrize("name", COMPLEX)
def test_value(harness, name, form):
    x, y, z = np.random.default_rng(0).uniform(-3, 3, (3, 32)).view(complex)
    x[:8], y[8] = SEAMS, x[8]
    assert_allclose(harness.complex(name, form, x, y, z), COMPLEX[name][1](x, y, z), rtol=1e-13)


@forms
@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("quotient", [(1e308 + 1e308j, 1e308 - 1e308j), (1e-300j, 1e-300 + 2e-300j)]),
        ("abs", [(3e300 + 4e300j, 1), (3e-300 + 4e-300j, 1)]),
        ("sqrt", [(0, 1), (1.5e308 + 1.5e308j, 1), (-1e-300, 1)]),
        ("log", [(1 + 1e-9j, 1), (1e300 + 1e300j, 1)]),
        ("log1p", [(1e300 + 1e300j, 1), (-1 + 1e-200j, 1)]),
        ("expm1", [(1e-20 + 1e-9j, 1), (-800, 1)]),
        ("tanh", [(1000 + 1j, 1), (-1000 + 1j, 1)]),
        ("pow", [(0, 0), (0, 2), (0, 0.5)]),
    ],
)
def test_extremes(harness, name, points, form):
    x, y = np.array(points, complex).T
    # NumPy's own quotient overflows here.
    expected = (x / 4) / (y / 4) if name == "quotient" else COMPLEX[name][1](x, y, 1)
    assert_allclose(harness.complex(name, form, x, y), expected, rtol=1e-14)


@forms
def test_log1p_of_a_tiny_number(harness, form):
    (y,) = harness.complex("log1p", form, 1e-20 + 1e-9j)
    assert_allclose([y.real, y.imag], [1e-20 + 0.5e-18, 1e-9], rtol=1e-14)


@forms
def test_real_overflow_keeps_a_zero_imaginary_part(harness, form):
    assert_array_equal(harness.complex("exp", form, 1000), complex(np.inf, 0))


@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "tan", "expm1", "log1p", "conj", "abs"])
def test_gradient_follows_jax_even_on_the_seams(harness, name):
    x = np.resize(SEAMS[2:], 16)

    def gradient(f):
        return jax.jit(jax.grad(lambda x: ((0.5 - 2j) * f(x)).real.sum()))(x)

    actual = gradient(harness.function(f"complex_{name}"))
    assert_allclose(actual, gradient(getattr(jnp, name)), rtol=1e-13)
