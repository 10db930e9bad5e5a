"""The gradients of shared arrays, which a kernel adds onto running totals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import check_gradient, lanes_for, strict
from jax import lax
from support import lowered, normal

import jax_ops as jo


def model(table, weights, scale, bias, xs, at):
    def step(h, x):
        h = lax.cond(x > 0, lambda: jnp.tanh(h @ weights + bias), lambda: h * scale[0])
        return h + table[at[0], 2:11] * x, None

    h = lax.scan(step, table[at[1], :9] + table[at].sum(0)[:9], xs)[0]
    h += table[at[2], 3:] * table[0, :9]
    return (h * scale).sum() + lax.dynamic_slice(bias, (at[2],), (2,)).sum()


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_tables_weights_and_scales(lanes, x64):
    shared = [normal(*shape, dtype=float) / 3 for shape in ((30, 12), (9, 9), (9,), (9,))]
    at = np.random.default_rng(0).integers(0, 30, (1003, 3))
    with lanes_for(lanes):
        args = (*shared, normal(1003, 6, dtype=float), at)
        check_gradient(model, *args, in_axes=(None, None, None, None, 0, 0), tol=1e-9)


def test_an_item_does_not_touch_the_whole_of_a_table_that_it_reads():
    # A million items that each filled a million elements would take many minutes.
    table, at = normal(10**6), np.random.default_rng(0).integers(0, 10**6, 10**6)
    loss = lambda table: jax.vmap(strict(lambda t, k: t[k] ** 2), (None, 0))(table, at).sum()
    assert "1000000x1000000" not in lowered(jax.grad(loss), table)
    due = 2 * table * np.bincount(at, minlength=10**6)
    np.testing.assert_allclose(jax.grad(loss)(table), due, rtol=1e-5)


@pytest.mark.parametrize("items", [3, 5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_groups_of_items_add_to_a_table_and_to_a_scale(items):
    def loss(table, scale, at, wrap):
        item = lambda table, scale, k: jnp.tanh(table[k] * scale).sum()
        return jax.vmap(jax.vmap(wrap(item), (None, None, 0)))(table, scale, at).sum()

    at = np.random.default_rng(0).integers(0, 50, (2, items))
    table, scale = normal(2, 50, 40), abs(normal(2))
    found = jax.grad(loss, (0, 1))(table, scale, at, strict)
    with jax.enable_x64(True):
        due = jax.grad(loss, (0, 1))(np.float64(table), np.float64(scale), at, jax.jit)
    for ours, plain in zip(found, due):
        np.testing.assert_allclose(ours, plain, atol=2e-5 * abs(np.asarray(plain)).max())


@pytest.mark.slow
def test_a_long_chain_of_additions_to_a_shared_gradient():
    def power(a, x):
        for _ in range(1100):
            x = lax.mul(a, x)
        return x

    op = jo.kernel("power_slope(a: T, x: T) -> like a")(jax.grad(power))
    assert op.explain(1.0, normal(9)).refused is None
