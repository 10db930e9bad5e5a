"""Seeded random jaxprs with random choices of nodes: values and gradients equal the original's."""

import random

import jax
import jax.numpy as jnp
import pytest
from graph.backends import Take, backend
from support import assert_close, normal

import jax_ops as jo
from jax_ops.graph import _graph, _schedule, _weights

W = normal(4, 4) / 2


@jax.custom_vjp
def halved_gradient(x):
    return jnp.sin(x)


halved_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, c: (c * jnp.cos(x) / 2,))

PLAIN = [
    lambda a, b: a + b,
    lambda a, b: jnp.tanh(a * b),
    lambda a, b: jnp.sin(a) - b.T,
    lambda a, b: a @ W,
    lambda a, b: jnp.where(a > 0.1, b, 0.5),
    lambda a, b: a - b.mean(0),
    lambda a, b: jnp.concatenate(jnp.split(a, 2)[::-1]),
    lambda a, b: a * jnp.cos(W),
    lambda a, b: jax.nn.relu(a + 0.1),
    lambda a, b: halved_gradient(b),
]
NESTING = [
    lambda f: jax.jit(f),
    lambda f: jax.checkpoint(f),
    lambda f: lambda a, b: jax.lax.fori_loop(0, 2, lambda _, c: jnp.tanh(f(c, b)), a),
    lambda f: lambda a, b: jax.lax.cond(a[0, 0] > 0, f, jnp.subtract, a, b),
]


def random_function(rng, size, depth):
    steps = []
    for k in range(size):
        nests = depth and rng.random() < 0.2
        step = rng.choice(NESTING)(random_function(rng, 3, depth - 1)) if nests else None
        steps.append((step or rng.choice(PLAIN), rng.randrange(k + 2), rng.randrange(k + 2)))

    def f(a, b):
        values = [a, b]
        for step, i, j in steps:
            values.append(step(values[i], values[j]))
        return sum(values[2::2]) / size + values[-1]

    return f


class Whimsical(Take):
    """Chooses at random. Where the derivative is the original's, its own would be zero."""

    def __init__(self, rng):
        super().__init__(test=lambda _: rng.random() < 0.6)
        self.rng, self.derivative = rng, rng.choice(["auto", "own", "original"])

    def filter(self, group):
        return [node for node in group if self.rng.random() < 0.9]

    def review(self, subgraph):
        return self.rng.random() < 0.9

    def build(self, subgraph):
        if self.derivative == "original":
            return lambda *xs: jax.lax.stop_gradient(subgraph(*xs))
        return subgraph


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_values_and_gradients_are_unchanged(seed):
    rng = random.Random(seed)
    f = random_function(rng, 10, 2)
    fast = jo.optimize_for(f, backend(Whimsical(rng), Whimsical(rng)))
    a, b = normal(2, 4, 4, seed=seed), normal(4, 4, seed=seed)
    assert fast.explain(a[0], b).replaced

    def everything(g):
        def loss(a, b):
            return jnp.sin(jax.vmap(g, (0, None))(a, b)).sum()

        return jax.jit(lambda a, b: (g(a[0], b), jax.value_and_grad(loss, (0, 1))(a, b)))(a, b)

    assert_close(everything(fast), everything(f), 1e-4)


def test_any_grouping_gets_an_order_that_can_run():
    rng = random.Random(0)
    jaxpr = jax.make_jaxpr(random_function(rng, 40, 0))(W, W)
    nodes = _graph.Graph(jaxpr, _graph.Session(_weights.Weights(_weights.Shared()), None)).nodes
    for _ in range(200):
        count = rng.randrange(1, 40)
        group_of = {node: rng.randrange(count) for node in nodes if rng.random() < 0.7}
        done = {None}
        for piece in _schedule.schedule(nodes, group_of):
            assert len({group_of.get(node, node) for node in piece}) == 1
            for node in piece:
                assert node not in done and all(value.node in done for value in node.inputs)
                done.add(node)
        assert len(done) == len(nodes) + 1
