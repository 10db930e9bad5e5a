"""Partitioning large graphs

The time for each equation, between tracing and lowering, at two sizes: equal figures mean linear
growth. The default back end gets a stack of small transformer blocks. The other takes every node
but the `tanh`s of one long chain with skip connections, so that its group must be split at each.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops as jo
from benchmarks import harness


class AllButTanh(jo.graph.Strategy):
    def supports(self, node: jo.graph.Node) -> bool:
        return node.op != "tanh"

    def build(self, subgraph: jo.graph.Subgraph) -> Callable[..., Any]:
        return subgraph


@jax.jit
def link(x: jax.Array, w: jax.Array) -> jax.Array:
    for _ in range(16):
        x = jnp.sin(x) * x + 1
    return x + jnp.tanh(x)


@jax.jit
def block(x: jax.Array, w: jax.Array) -> jax.Array:
    h = (jax.nn.standardize(x) @ w).reshape(-1, 2, 8)
    x += jax.nn.dot_product_attention(h, h, h, is_causal=True).reshape(x.shape)
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w + w[0])


def measure(layer: Any, backend: Any, equations: int) -> float:
    arrays = [jax.ShapeDtypeStruct((16, 16), jnp.float32)] * 2
    sizes = []
    counter = jo.graph.Backend("counter", [lambda graph: sizes.append(len(graph.nodes))])

    def stack(depth: int, backends: list[Any]) -> float:
        def f(x: jax.Array, w: jax.Array) -> jax.Array:
            for _ in range(depth):
                x = layer(x, w)
            return x

        sizes.clear()
        return jo.optimize_for(f, [counter, *backends]).explain(*arrays).seconds

    stack(1, [backend])
    one = sizes[0]
    stack(2, [])
    seconds = stack(-(equations // (one - sizes[0])), [backend])
    return seconds / sizes[0]


def run() -> Iterator[harness.Row]:
    chain = jo.graph.Backend("chain", [AllButTanh()])
    for work, layer, backend in (("default", block, "default"), ("supported ops", link, chain)):
        for equations in (5_000, 50_000):
            figures = {harness.OURS: measure(layer, backend, equations)}
            yield harness.Row(f"{work}, {equations:,} equations, each", figures)
