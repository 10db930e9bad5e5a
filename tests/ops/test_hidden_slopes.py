"""The guard on `.autodiff()` refuses a solver in any form and units, and lets other branches be."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_close, normal

import jax_ops as jo

ops = jo.load(ROOT / "tests/kernels/hidden_slopes.cc", cflags=["-O0", "-Dalways_inline=unused"])
UNITS = [1e-5, 1.0, 1e5]
STOPS = ["absolute", "loose", "scaled", "step", "squares", "ratio", "digits", "margin", "unchanged"]


def by_tape(function, *args):
    return jax.grad(lambda *xs: function(*xs).sum(), tuple(range(len(args))))(*args)


def by_tangents(function, *args):
    """Every number varies at once, so the output's tangent is no sign of what reached it."""
    return jax.jvp(function, args, args)[1]


def refused(mode, function, *args):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="derivative is wrong here"):
        jax.block_until_ready(jax.jit(partial(mode, function))(*args))


def root_at(square, unit, how, dtype):
    """The op and its arguments. Its result is 2 sqrt(square) + 4, in these units."""
    x = np.array([square * unit**2, *[unit] * 4], dtype)
    return partial(ops.root, unit=unit, how=how), dtype(2), x


@pytest.mark.parametrize("mode", [by_tape, by_tangents])
@pytest.mark.parametrize("how", [*STOPS, "own guess"])
@pytest.mark.slow
def test_a_first_guess_that_passes_is_refused_in_any_units(how, mode, x64):
    for unit, dtype in zip(UNITS * 2, [np.float32, np.float64] * 3):
        refused(mode, *root_at(1, unit, how, dtype))


@pytest.mark.parametrize("mode", [by_tape, by_tangents])
@pytest.mark.parametrize("how", ["bisection", "own bound", "sign", "copysign"])
def test_a_solver_that_signs_steer_is_refused_in_any_units(how, mode):
    for unit in UNITS:
        refused(mode, *root_at(2, unit, how, np.float32))


@pytest.mark.parametrize("how", STOPS)
def test_a_solver_that_takes_its_steps_keeps_its_derivative(how):
    for unit in UNITS:
        by_gain, by_x = by_tape(*root_at(2, unit, how, np.float32))
        assert_close((by_gain / unit, by_x[0] * unit), (2**0.5, 2**-0.5), 1e-2)


def test_a_shared_argument_is_suspect_in_one_item_though_it_reaches_the_others_results():
    x = np.float32([1, 0, 0, 0, 0])
    # The first item's guess is wrong, so it takes steps. That of the second passes.
    roots = ops.guessed_root
    assert_close(by_tape(roots, x, np.float32([3, 4]))[0][0], 1, 1e-3)
    refused(by_tape, roots, x, np.float32([3, 1]))


@pytest.mark.parametrize("a", [[0], [1e6, 0, 2e6, 4, 5], [0] * 5])
def test_a_shortcut_for_zero_is_refused_without_a_test_of_equality(a):
    refused(by_tape, ops.sparse_dot, np.float32(a), np.full(len(a), 3, np.float32))


def test_an_item_whose_result_has_no_weight_is_not_refused():
    a, x = np.float32([[1, 2, 3, 4, 5], [1, 0, 3, 4, 5]]), normal(5)
    assert_close(jax.grad(lambda a: ops.sparse_dot(a, x)[0])(a), np.stack([x, 0 * x]))


def peak(x, c):
    return jax.lax.scan(lambda h, v: (jnp.where(v > h, v, c * h), None), x[0], x[1:])[0]


HARMLESS = {
    "relu": lambda x, c: jax.nn.relu(x - c).sum(),
    "max": lambda x, c: x[x.argmax()],
    "peak": lambda x, c: peak(jnp.append(0, x), c),
    "count": lambda x, c: (x > c).sum(dtype=x.dtype),
    "mask": lambda x, c: jnp.where(x > c, x, 0).sum(),
    "sign": lambda x, c: (jnp.sign(x - c) * x).sum(),
    "band": lambda x, c: jnp.where(abs(x - c) < 0.01, c, x).sum(),
    "huber": lambda x, c: jnp.where(abs(x - c) < 0.01, 50 * (x - c) ** 2, abs(x - c) - 0.005).sum(),
    "entropy": lambda x, c: (lambda p: p * jnp.log(p))(jnp.where(x < 1e-10, 1, x)).sum(),
    "inversions": lambda x, c: jnp.triu(x[:, None] > x).sum(dtype=x.dtype),
    "ranks": lambda x, c: jnp.sort(x, stable=True) @ jnp.arange(len(x), dtype=x.dtype),
}


@pytest.mark.parametrize("how", HARMLESS)
@pytest.mark.parametrize("n", [5, 60])
@pytest.mark.slow
def test_kinks_counts_and_jumps_keep_the_derivative_that_jax_gives(n, how):
    noise, level = normal(40, n), np.float32(0.5)
    x = np.concatenate([noise, np.round(2 * noise) / 2, level + noise / 100])
    ours, plain = partial(ops.harmless, how=how), jax.vmap(HARMLESS[how], (0, None))
    both = lambda f: jax.jit(lambda *xs: (by_tape(f, *xs), by_tangents(f, *xs)))(x, level)
    assert_close(both(ours), both(plain), 1e-3)
