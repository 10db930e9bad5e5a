"""The default back end compiles the loops that it expects to win."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, with_gradient
from jax import lax
from support import normal

import jax_ops as jo


def smooth(rate, ys, activation=jnp.tanh):
    def step(level, y):
        return (activation(rate * level + y),) * 2

    return lax.scan(step, jnp.zeros(ys.shape[1:]), ys)[1]


def taken(fast, *args):
    return [entry.ops for entry in fast.explain(*args).replaced if entry.name == "loops"]


@pytest.mark.parametrize("is_outside", [True, False])
def test_a_loop_is_compiled_wherever_vmap_is(is_outside):
    args, plain = (np.float32(0.5), normal(300, 40)), jax.vmap(smooth, (None, 0))
    fast = jax.vmap(jo.optimize_for(smooth), (None, 0)) if is_outside else jo.optimize_for(plain)
    assert calls(lambda *args: fast(*args), *args) == 1
    assert calls(jax.grad(lambda *args: fast(*args).sum()), *args) == 1
    assert_same(with_gradient(fast, args), with_gradient(plain, args), 2e-4)


def test_a_batched_while_loop_stops_for_each_item():
    halve = jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    fast, x = jo.optimize_for(halve), np.arange(500, dtype=np.float32)
    assert taken(fast, x) == [("vmap",)]
    assert_same(fast(x), halve(x))


def test_a_custom_derivative_in_a_batched_loop_is_kept():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda xs, dots: (rounded(*xs), dots[0]))
    plain = jax.vmap(lambda ys: smooth(0.5, ys, rounded))
    fast, args = jo.optimize_for(plain), (normal(900, 40),)
    assert taken(fast, *args)
    assert_same(with_gradient(fast, args), with_gradient(plain, args))


def printing(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    ("shape", "activation", "reason"),
    [
        ((5, 3), jnp.tanh, "too little work to repay"),
        ((40, 512), lambda x: x @ jnp.outer(x, x), r"XLA is faster at its product of \[512\]"),
        ((40, 3), lambda x: jnp.fft.fft(x, 999)[:3].real, "fft only of"),
        ((40, 3), printing, "side effect"),
    ],
)
def test_a_loop_that_is_left_has_its_reason(shape, activation, reason):
    told = jo.optimize_for(lambda ys: smooth(0.5, ys, activation)).explain(normal(*shape))
    (miss,) = [entry for entry in told.missed if entry.name == "loops"]
    assert re.search(reason, miss.reason)


def test_it_is_off_by_option_and_with_no_compiler(monkeypatch):
    args = 0.5, normal(4000, 100)
    assert "scan" in taken(jo.optimize_for(smooth), *args)[0]
    assert not taken(jo.optimize_for(smooth, loops=False), *args)
    with pytest.raises(jo.graph.BackendError, match="loops must be True, False or None"):
        jo.optimize_for(smooth, loops="yes")(*args)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in str(jo.optimize_for(smooth).explain(*args))


def test_a_loop_of_a_few_numbers_is_left_where_xla_makes_one_function_of_it():
    def leapfrog(q):
        step = lambda q, _: (q - jnp.exp(q[0]) * q / (1 + q @ q) / 9, None)
        return lax.scan(step, q, length=5000)[0]

    fast = jo.optimize_for(leapfrog)
    assert not taken(fast, normal(2)) and taken(jo.optimize_for(jax.vmap(leapfrog)), normal(64, 2))
