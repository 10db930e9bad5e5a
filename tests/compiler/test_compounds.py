"""Windows, banded and QR factorisations, and errors that a function raises while it runs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import primitive_cases as cases
import pytest
from compiled import check, check_gradient, strict
from jax import lax
from primitive_cases import sample

import jax_ops as jo


@pytest.mark.parametrize("test", [check, pytest.param(check_gradient, marks=pytest.mark.slow)])
def test_windows(test, x64):
    test(cases.windows, sample("float64", 9, 4, 5), sample("float64", 9, 5), tol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [("float64", 5), ("complex128", 4)])
def test_tridiagonal_solves_and_qr(dtype, size, x64):
    check(cases.banded_and_qr, sample(dtype, 9, size, size), sample(dtype, 9, size), tol=1e-9)


@pytest.mark.skipif(not hasattr(lax, "sinpi"), reason="this JAX lacks them")
def test_functions_of_half_turns_and_of_base_two():
    def function(x, y):
        names = "sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1"
        return cases.named(names, x) | cases.named("atan2pi", x, y)

    check(function, *(sample("float32", 99, seed=k, edges=True) for k in range(2)))


def test_a_callback_that_always_raises_fails_only_the_calls_that_reach_it():
    def root(x):
        eqx.error_if(x, x == 4, "nothing uses this, so JAX drops it")
        code = (x < -5).astype(int)
        return jnp.sqrt(eqx.branched_error_if(x, x < 0, code, ["negative", "far below zero"]))

    kernel = jax.jit(jax.vmap(strict(root)))
    np.testing.assert_array_equal(kernel(np.float32([1, 4, 9])), [1, 2, 3])
    for bad, message in ((-1, "negative"), (-9, "far below zero")):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            kernel(np.float32([1, bad, 9])).block_until_ready()


def test_a_callback_that_may_return_is_refused():
    def positive(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def function(x):
        return lax.cond(x < 1, lambda: jax.pure_callback(positive, x, x), lambda: x)

    with pytest.raises(jo.BuildError, match="pure_callback"):
        strict(function)(0.5)
