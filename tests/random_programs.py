"""Random JAX programs, drawn from a seed as they are traced."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [(), (3,), (2, 3), (21,), (3, 21), (21, 2)]


@jax.custom_vjp
def clipped(x):
    """Its rule is not linear, and its forward rule gives another value."""
    return x


clipped.defvjp(lambda x: (x + 0.125, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
straight_through = jax.custom_jvp(lambda x: jnp.round(4 * x) / 4)
straight_through.defjvp(lambda xs, dots: (straight_through(*xs), dots[0]))

UNARY = [jnp.sin, jnp.tanh, jnp.negative, jax.nn.sigmoid, jax.nn.relu, lambda x: x * 0.5 + 0.25]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, lambda x, y: x / (2 + y * y), lambda x, y: x * y - x]
REDUCTIONS = [jnp.mean, jnp.cumsum, jax.nn.logsumexp, jnp.max, jax.nn.softmax]


class Program:
    """With `bounded`, a while loop is a scan under a mask, so that JAX has its gradient."""

    def __init__(self, seed, bounded, has_clips=True):
        self.rng, self.bounded, self.has_clips = random.Random(seed), bounded, has_clips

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
        # Off any round number, so that a rounding cannot change it.
        return (997 * self.pick(values, ()) + 0.318).astype(np.int32) % (size + 2) - 1

    def body(self, values, shapes, depth, has_clips=True):
        """A function that draws the same steps however often it is traced."""
        seed = self.rng.random()

        def function(*arguments):
            inner = Program(seed, self.bounded, self.has_clips and has_clips)
            made = inner.run([*values, *arguments], 4, depth - 1)
            return [0.75 * inner.pick(made, shape) for shape in shapes]

        return function

    def control(self, values, depth):
        """The states of a loop are often unrelated, and of other shapes."""
        state = [self.pick(values) for _ in range(self.rng.choice([2, 2, 4]))]
        shapes, kind, count = [x.shape for x in state], self.rng.randrange(4), len(state)
        if kind == 0:
            bodies = [self.body(values + state, shapes, depth) for _ in range(3)]
            return lax.switch(self.index(values, 3), bodies)
        if kind == 1:
            rows = self.pick(values, self.rng.choice([(3, 21), (21, 2), (21,)]))
            return jax.vmap(self.body(values, self.rng.sample(SHAPES[:3], 2), depth))(rows)
        seen = values if self.rng.random() < 0.7 else []
        # Under vmap, a rule in a while loop sees the sum for a shared value, and in a cond does
        # not.
        body = self.body(seen, [*shapes, self.rng.choice(SHAPES[:2])], depth, has_clips=kind == 2)
        if kind == 2:
            step = lambda state, x: (lambda new: (new[:count], new[count]))(body(x, *state))
            xs, reverse = self.pick(values, (21,)), self.rng.random() < 0.5
            state, ys = lax.scan(step, state, xs[: self.rng.choice([2, 21])], reverse=reverse)
            return [*state, ys]
        steps = self.index(values, 4)
        if self.bounded:
            step = lambda k, state: lax.cond(k < steps, lambda: body(*state)[:count], lambda: state)
            return lax.fori_loop(0, 5, step, state)
        return lax.fori_loop(0, steps, lambda _, state: body(*state)[:count], state)

    def exact(self, x, y):
        """What comes out right only if a value that is written twice is rounded once."""
        ramp, kind = 0.1 * jnp.arange(x.shape[-1]), self.rng.randrange(4)
        if kind == 0:
            return [jnp.argmax(x + ramp, -1) * 0.125, jnp.argmin(x * y + ramp, -1) * 0.125]
        if kind == 1:
            return [jnp.where(x * y + ramp == (x * y + ramp).max(-1, keepdims=True), x, y)]
        if kind == 2:  # Ties.
            steps = jnp.round(2 * x + 0.318)
            return [jnp.argmax(steps, -1) * 0.125, (steps + 0 * y).max(-1), jnp.sort(steps) / 4]
        return [jnp.exp(1e3 * (x * y - (x * y).max(-1, keepdims=True))) * 0 + jnp.cos(ramp) * x]

    def step(self, values, depth):
        x, kind = self.pick(values), self.rng.randrange(14)
        if kind < 3 and depth:
            return self.control(values, depth)
        if kind == 3:
            return [
                self.rng.choice(
                    [clipped if self.has_clips else jnp.sin, lambda x: straight_through(x + 0.0318)]
                )(x)
            ]
        if kind < 6 or not x.ndim:
            return [self.rng.choice(BINARY)(self.rng.choice(UNARY)(x), self.pick(values, x.shape))]
        axis, at = self.rng.randrange(x.ndim), self.index(values, len(x))
        if kind == 6:
            return [self.rng.choice(REDUCTIONS)(x, axis) / 4]
        if kind == 7:
            return [
                x @ self.pick(values, (x.shape[-1], self.rng.choice([3, 9]))) / x.shape[-1],
                x.T,
            ]
        if kind == 8:
            return [x[at], jnp.roll(x, 1, axis), jnp.concatenate([x, jnp.cos(x)], axis)]
        if kind == 9:
            return self.exact(x, self.pick(values, x.shape))
        if kind == 10:
            places = np.random.default_rng(self.rng.randrange(99)).integers(0, len(x), 21)
            return [x[places], jnp.zeros_like(x).at[places].add(jnp.sin(x[places[::-1]])) / 4]
        update = getattr(x.at[at], self.rng.choice(["set", "add"]))
        return [update(self.pick(values, x.shape[1:]))]

    def run(self, values, steps, depth):
        for _ in range(steps):
            values = values + list(self.step(values, depth))
        return values


def program(seed, steps, bounded=False):
    def function(*arguments):
        return Program(seed, bounded).run(list(arguments), steps, 2)[-5:]

    return function
