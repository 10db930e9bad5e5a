"""The analysis of independent axes. It needs no build: the item runs as plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import primitive_cases as cases
import pytest
from compiled import assert_same
from jax import lax
from primitive_cases import sample

from jax_ops._codegen import axes

ITEMS = 11


def split(function, *args):
    return axes.split(jax.make_jaxpr(function)(*args), "cpu", ITEMS)


def control(x, v):
    def step(state, row):
        state = lax.while_loop(lambda y: abs(y).sum() > 1, lambda y: y / 2, state + row)
        return lax.cond(state[0] > 0, jnp.sin, jax.nn.relu, state), jnp.diagonal(x) @ state[:4]

    return lax.scan(step, jnp.zeros_like(v), x, reverse=True)


def noise(x, v):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(0), v[0].astype(int)))
    return jax.random.normal(keys[1], x.shape)


def factors(x, v):
    square = x @ x.T + jnp.eye(4)
    return jnp.linalg.cholesky(square), jnp.linalg.solve(square, v[:4]), jnp.sort(x), v.cumsum()


def indexing(x, v):
    return cases.indexing(x, v, (3 * v[:3]).astype(int))


@pytest.mark.parametrize(
    ("function", "in_axes"),
    [
        (cases.movement, (2, 0)),
        (indexing, (1, 1)),
        (indexing, (0, None)),
        (control, (1, None)),
        (noise, (0, 0)),
        (factors, (0, 0)),
    ],
)
def test_the_axis_of_vmap_is_found_again(function, in_axes):
    shapes = [(4, 5), (5,)]
    args = [
        sample("float32", *(s if k is None else (*s[:k], ITEMS, *s[k:])))
        for s, k in zip(shapes, in_axes)
    ]

    def batched(*args):
        return jax.tree.leaves(jax.vmap(function, in_axes)(*args))

    found = split(batched, *args)
    assert found
    assert_same(jax.jit(lambda *xs: found.map(found.item, *xs))(*args), jax.jit(batched)(*args))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x + x[::-1],
        lambda x: x.cumsum(0),
        lambda x: jnp.sort(x, 0),
        lambda x: jnp.roll(x, 1, 0),
        lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
        lambda x: x[:, :1] * x[:, 0],
        lambda x: x @ x.T @ x,
        lambda x: x.reshape(3, ITEMS).T,
        lambda x: x * jnp.arange(ITEMS)[:, None],
        lambda x: x * np.arange(ITEMS)[:, None],
        lambda x: x[x[:, 0].astype(int)],
        lambda x: x.at[x[:, 0].astype(int)].add(x),
        lambda x: x[0].at[x[:, 0].astype(int)].add(x[:, 1]),
        lambda x: x.at[0].set(1),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: lax.scan(lambda total, row: (total + row,) * 2, x[0], x)[1],
        lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x),
        lambda x: jnp.fft.fft(x, axis=0),
    ],
)
def test_an_axis_along_which_elements_meet_is_not(mix):
    assert split(mix, sample("float32", ITEMS, 3)) is None
