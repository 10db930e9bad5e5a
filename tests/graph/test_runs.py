"""The default back end compiles the runs of operations that it expects to win."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, with_gradient
from support import lowered, normal

import jax_ops as jo

Q, TABLE = normal(64, 32, 64), normal(64, 1, 64, seed=1)


def taken(f, *args, **options):
    return [entry.ops for entry in jo.optimize_for(f, **options).explain(*args).replaced]


def rotary(q, table):
    first, second = jnp.split(q, 2, axis=-1)
    return q * jnp.cos(table) + jnp.concatenate([-second, first], -1) * jnp.sin(table)


def test_a_rotary_embedding_is_one_kernel():
    [ops] = taken(rotary, Q, TABLE)
    assert "concatenate" in ops
    fast, args = jo.optimize_for(rotary), (Q, TABLE)
    assert_same(with_gradient(fast, args), with_gradient(rotary, args), 1e-4)


def test_runs_that_differ_in_a_number_do_not_share_a_kernel():
    def f(q):
        return [jax.nn.silu(q) * jnp.where(q > level, q, 0) for level in (0.5, 0.5, 1.5)]

    assert taken(f, Q)
    assert_same(jo.optimize_for(f)(Q), f(Q))


def test_dropout_has_the_same_bits_and_draws_them_once():
    def f(q, key):
        return jnp.where(jax.random.bernoulli(key, 0.8, q.shape), q / 0.8, 0)

    fast, key = jo.optimize_for(f), jax.random.key(3)
    assert np.array_equal(fast(Q, key) == 0, f(Q, key) == 0)
    text = lowered(jax.value_and_grad(lambda q, key: (fast(q, key) ** 2).sum()), Q, key)
    assert len(re.findall(r'schema = "[^"]*uint32', text)) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda q: q * q + 1,
        lambda q: jnp.tanh(q[:4]),
        lambda q: jax.vmap(jnp.matmul)(q[:20, :3, :3], q[:20, 3:6, :3]),
        lambda q: q[0] @ q[1, 0],
    ],
    ids=["cheap", "small", "few items", "one product"],
)
def test_what_xla_does_well_is_left(f):
    assert not taken(f, Q)


def test_they_are_off_by_option_and_with_no_compiler(monkeypatch):
    assert not taken(rotary, Q, TABLE, runs=False) and not taken(rotary, Q, TABLE, loops=False)
    assert taken(rotary, Q, TABLE, loops=False, runs=True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    fast = jo.optimize_for(rotary)
    assert "no-such-compiler" in str(fast.explain(Q, TABLE))
    assert_same(fast(Q, TABLE), rotary(Q, TABLE))


def update(a, b, x):
    return jnp.linalg.solve(a @ a.T + jnp.eye(3), jnp.tanh(b @ x))


ITEMS = normal(100, 3, 3), normal(100, 3, 3, seed=1), normal(100, 3)


def test_small_linear_algebra_on_a_batch_is_one_kernel():
    def f(*arrays):
        y = jax.vmap(update)(*arrays)
        return y - y.mean(0)

    fast = jo.optimize_for(f)
    [ops] = taken(f, *ITEMS)
    assert ops == ("vmap",)
    assert_same(with_gradient(fast, ITEMS), with_gradient(f, ITEMS), 1e-4)


def test_one_item_is_compiled_only_once_vmap_makes_a_batch():
    fast = jo.optimize_for(update)
    assert calls(lambda *xs: fast(*xs), *(x[0] for x in ITEMS)) == 0
    assert calls(jax.vmap(fast), *ITEMS) == 1
    assert_same(with_gradient(jax.vmap(fast), ITEMS), with_gradient(jax.vmap(update), ITEMS), 1e-4)
