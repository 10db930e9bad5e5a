"""A value has one rounding, and roundings, signed zeros and branch cuts are XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, check, lanes_for, strict
from jax import lax
from support import normal


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_what_is_written_twice_comes_out_the_same(lanes):
    def searches(x, y):
        ramp = 0.1 * jnp.arange(23.0)
        shifted = jnp.exp(x * 3e10 - jnp.max(x * 3e10))
        found = (x * y + ramp == jnp.max(x * y + ramp)).sum()
        return jnp.argmax(x + ramp), jnp.argmin(x * y - ramp), found, shifted.max()

    x, y = normal(512, 23), normal(512, 23, seed=1)
    with lanes_for(lanes):
        top, bottom, found, largest = jax.vmap(strict(searches))(x, y)
    ramp = 0.1 * np.arange(23)
    for scores, at in ((x + ramp, top), (ramp - np.float64(x) * y, bottom)):
        assert (scores.max(1) - scores[np.arange(512), at]).max() < 1e-5
    assert (found >= 1).all() and (largest == 1).all()


def test_a_rounding_that_is_asked_for_is_made():
    def lost(a, b):
        exact = a.astype("f") + b.astype("f")
        sums = lax.reduce_precision(a + b, 8, 7), lax.optimization_barrier(a + b)
        return [exact - total.astype("f") for total in sums]

    assert strict(lost)(jnp.bfloat16(256), jnp.bfloat16(0.5)) == [0.5, 0.5]
    x = np.float32(1 + 2**-12)
    assert strict(lambda x: lax.optimization_barrier(x * x) - 1)(x) == np.float32(x * x) - 1


def test_a_division_stays_one_where_a_loop_is_unrolled():
    periods = lambda x: lax.scan(lambda _, k: (None, jnp.floor(x / k)), None, jnp.arange(39.0, 43))[
        1
    ]
    assert jax.vmap(strict(periods))(jnp.array([41.0, 82, 164]))[:, 2].tolist() == [1, 2, 4]


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_a_loop_rounds_a_half_type_at_each_step_in_any_schedule(lanes):
    total = lambda x: lax.fori_loop(0, 1000, lambda _, c: c + x, jnp.zeros_like(x))
    with lanes_for(lanes):
        # 256 + 1 is 256 in bfloat16.
        assert (jax.vmap(strict(total))(jnp.ones((9, 12), jnp.bfloat16)) == 256).all()


def test_signed_zeros_and_branch_cuts():
    def signs(x, y):
        values = jax.nn.relu(-x), jnp.maximum(x, y), jnp.minimum(x, y), jnp.minimum(x, 0)
        return [jnp.signbit(value) for value in values]

    x, y = np.float32([0, 0, -0.0, -0.0]), np.float32([0, -0.0, 0, -0.0])
    expected = [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 1, 1]]
    np.testing.assert_array_equal(jax.vmap(strict(signs))(x, y), expected)
    roots = lambda z: [
        jnp.sqrt(1 - z * z),
        jnp.sqrt(-z),
        jnp.arcsin(z),
        jnp.arccos(-z),
        jnp.arccosh(-z),
    ]
    check(roots, np.complex64([2, -2, 0.5]))


@pytest.mark.slow
def test_sums_and_running_totals_of_ten_million_terms():
    def totals(x):
        pairs = x.reshape(-1, 2)
        general = lax.reduce(x, np.float32(0), lambda a, b: a + b + 0 * b, [0])
        return {
            "sum": x.sum(),
            "dot": x @ x,
            "columns": pairs.sum(0)[1],
            "cumsum": jnp.cumsum(x)[-1],
            "general": general,
            "cumlogsumexp": lax.cumlogsumexp(x)[-1],
            "gradient": jax.grad(lambda w: jnp.square(pairs * w).sum())(jnp.ones(2))[0],
        }

    count, term = 10**7, np.float32(0.1)
    total, squares = count * float(term), count * float(term) ** 2
    expected = {
        "sum": total,
        "dot": squares,
        "columns": total / 2,
        "cumsum": total,
        "general": total,
    }
    expected |= {"cumlogsumexp": np.log(count) + term, "gradient": squares}
    assert_same(strict(totals)(jnp.full(count, term)), jax.tree.map(np.float32, expected), 2e-5)
