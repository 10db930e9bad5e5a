"""Seeded random programs against JAX, for values and gradients."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import check_gradient, lanes_for
from jax import lax
from support import normal

SHAPES = [(), (3,), (2, 3), (21,), (3, 21)]
UNARY = [jnp.sin, jnp.tanh, jnp.negative, jax.nn.sigmoid, lambda x: x * 0.5 + 0.25]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, lambda x, y: x / (2 + y * y), lambda x, y: x * y - x]


class Program:
    """Draws its next step as it is traced. With `bounded`, a while loop is a scan under a mask."""

    def __init__(self, seed, bounded):
        self.rng, self.bounded = random.Random(seed), bounded

    def fitted(self, x, shape):
        if x.shape == shape:
            return x
        how = self.rng.randrange(3)
        if x.size > np.prod(shape) and how:
            return x.reshape(-1)[:: -1 if how == 1 else 1][: int(np.prod(shape))].reshape(shape)
        return jnp.resize(x, shape) if how else x.mean() + jnp.zeros(shape)

    def pick(self, values, shape=None):
        x = self.rng.choice(values[-6:] if self.rng.random() < 0.7 else values)
        return x if shape is None else self.fitted(x, shape)

    def index(self, values, size):
        return (997 * self.pick(values, ())).astype(np.int32) % (size + 2) - 1

    def body(self, values, shapes, depth):
        """A function that draws the same steps however often it is traced."""
        seed = self.rng.random()

        def function(*arguments):
            inner = Program(seed, self.bounded)
            made = inner.run([*values, *arguments], 4, depth - 1)
            return [0.75 * inner.pick(made, shape) for shape in shapes]

        return function

    def loop(self, values, depth):
        state = [self.pick(values) for _ in range(2)]
        shapes, kind = [x.shape for x in state], self.rng.randrange(3)
        if kind == 0:
            bodies = [self.body(values + state, shapes, depth) for _ in range(3)]
            return lax.switch(self.index(values, 3), bodies)
        body = self.body(values, [*shapes, self.rng.choice(SHAPES[:2])], depth)
        if kind == 1:
            step = lambda state, x: (lambda new: (new[:2], new[2]))(body(x, *state))
            xs, reverse = self.pick(values, (21,)), self.rng.random() < 0.5
            state, ys = lax.scan(step, state, xs[: self.rng.choice([2, 21])], reverse=reverse)
            return [*state, ys]
        count = self.index(values, 4)
        if self.bounded:
            step = lambda k, state: lax.cond(k < count, lambda: body(*state)[:2], lambda: state)
            return lax.fori_loop(0, 5, step, state)
        return lax.fori_loop(0, count, lambda _, state: body(*state)[:2], state)

    def step(self, values, depth):
        x, kind = self.pick(values), self.rng.randrange(10)
        if kind < 2 and depth:
            return self.loop(values, depth)
        if kind < 4 or not x.ndim:
            return [self.rng.choice(BINARY)(self.rng.choice(UNARY)(x), self.pick(values, x.shape))]
        axis, at = self.rng.randrange(x.ndim), self.index(values, len(x))
        if kind == 4:
            return [self.rng.choice([jnp.mean, jnp.cumsum, jax.nn.logsumexp])(x, axis) / 4]
        if kind == 5:
            return [x @ self.pick(values, (x.shape[-1], 3)) / x.shape[-1], x.T]
        if kind == 6:
            return [x[at], jnp.roll(x, 1, axis)]
        update = getattr(x.at[at], self.rng.choice(["set", "add"]))
        return [update(self.pick(values, x.shape[1:]))]

    def run(self, values, steps, depth):
        for _ in range(steps):
            values = values + list(self.step(values, depth))
        return values


def program(seed, bounded=False):
    def function(*arguments):
        drawn = Program(seed, bounded)
        return drawn.run(list(arguments), 10, 2)[-5:]

    return function


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(k, marks=pytest.mark.slow) for k in (0, *range(3, 10)))]
)
def test_values_and_gradients(seed, x64):
    rng = random.Random(seed)
    in_axes = (*(rng.choice([0, 0, None]) for _ in SHAPES[1:]), 0)
    batch = rng.choice([1, 7, 9, 35])
    shapes = [shape if axis is None else (batch, *shape) for shape, axis in zip(SHAPES, in_axes)]
    args = [normal(*shape, seed=seed, dtype=float) for shape in shapes]
    with lanes_for("rows" if seed % 3 == 1 else "items"):
        check_gradient(
            program(seed), *args, in_axes=in_axes, reference=program(seed, True), tol=1e-8
        )
