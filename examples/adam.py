"""A fused Adam, as a step that updates in place and as an optax transformation."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jax_ops as jo

ops = jo.load(Path(__file__).with_suffix(".cc"))

B1, B2, EPS = 0.9, 0.999, 1e-8


class State(NamedTuple):
    count: jax.Array
    m: Any
    v: Any


def init(params: Any) -> State:
    return State(jnp.int32(0), *(jax.tree.map(jnp.zeros_like, params) for _ in "mv"))


def _over_leaves(op: jo.Op, rate: float, count: jax.Array, *trees: Any) -> tuple[Any, Any, Any]:
    """Applies an op of adam.cc to each leaf, and returns a tree for each of its results."""
    root = jnp.sqrt(1 - B2**count)
    scalars = rate * root / (1 - B1**count), EPS * root
    results = jax.tree.map(lambda *xs: tuple(op(*xs, *scalars, b1=B1, b2=B2)), *trees)
    return jax.tree.transpose(jax.tree.structure(trees[0]), jax.tree.structure((0, 0, 0)), results)


@jax.jit(donate_argnums=(0, 1))
def step(params: Any, state: State, grads: Any, rate: float) -> tuple[Any, State]:
    """Donation lets the op write into the caller's arrays, so nothing is copied."""
    count = state.count + 1
    params, m, v = _over_leaves(ops.adam_step, rate, count, params, state.m, state.v, grads)
    return params, State(count, m, v)


def adam(rate: float) -> optax.GradientTransformation:
    """optax wants the update as an array of its own, which costs one more pass than `step`."""

    def update(grads: Any, state: State, params: Any = None) -> tuple[Any, State]:
        count = state.count + 1
        m, v, updates = _over_leaves(ops.adam_update, rate, count, state.m, state.v, grads)
        return updates, State(count, m, v)

    return optax.GradientTransformation(init, update)


if __name__ == "__main__":
    params = jnp.array([3.0, -2.0])
    state = init(params)
    for _ in range(200):
        params, state = step(params, state, 2 * (params - 1), 0.1)
    print("the minimum of (x - 1)^2:", params)
