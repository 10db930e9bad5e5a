"""Modules of Flax NNX whose variables change in a call."""

import flax.errors
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import assert_close, normal

import jax_ops as jo

X = normal(4, 3)


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.count[...] += 1
        return x


def apply(model, x):
    return model(x)


def test_statistics_and_dropout_advance_as_they_do_in_the_function():
    def loss(model, x):
        return jnp.sin(model(x)).sum()

    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))  # Threefry is slow to compile.
    start = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def two_steps(loss):
        model = nnx.clone(start)
        step = nnx.jit(nnx.value_and_grad(loss))
        return step(model, X), step(model, X), nnx.state(model, nnx.BatchStat)

    assert_close(two_steps(jo.optimize_for(loss)), two_steps(loss))


def test_a_call_updates_its_argument_and_explain_does_not():
    fast, model = jo.optimize_for(apply), Counter()
    fast.explain(model, X)
    assert_close([fast(model, X), fast(x=X, model=model)], [X, X])
    assert model.count[...] == 2


def test_a_module_that_is_closed_over_cannot_be_updated():
    with pytest.raises(flax.errors.TraceContextError, match="pass the module as an argument"):
        jo.optimize_for(Counter())(X)


def test_an_update_of_a_shared_variable_is_an_error():
    layer = Counter()
    model = nnx.Sequential(layer, layer)
    with pytest.raises(ValueError, match="in several places"):
        jo.optimize_for(apply)(model, X)
    structure, state = nnx.split(model)
    jo.optimize_for(lambda state, x: nnx.merge(structure, state)(x))(state, X)
    assert jax.tree.leaves(state) == [2]


def test_a_new_variable_must_be_returned():
    def sow(model, x):
        model.seen = nnx.Intermediate(x)

    with pytest.raises(ValueError, match="adds a variable of type Intermediate"):
        jo.optimize_for(sow)(Counter(), X)
    popping = jo.optimize_for(lambda model, x: sow(model, x) or nnx.pop(model, nnx.Intermediate))
    assert_close(popping(Counter(), X), X)


def test_a_donated_module_gives_up_only_what_is_updated():
    model = nnx.Sequential(Counter(), nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
    fast, count = jo.optimize_for(apply, donate_argnums=0), model.layers[0].count.get_raw_value()
    # The result has the kernel's shape, so it could take the kernel's memory.
    assert_close([fast(model, X[:3]), fast(model, X[:3])], [model.layers[1](X[:3])] * 2)
    assert count.is_deleted() and model.layers[0].count[...] == 2
