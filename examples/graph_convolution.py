"""A graph convolutional network in Flax, on Zachary's karate club, which NetworkX ships.

It is told which side the club's two leaders took, and learns that of the other 32 members.
"""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import scipy.sparse
from flax import nnx

from jax_ops.sparse import CSR


class GraphConvolution(nnx.Module):
    def __init__(self, features_in: int, features_out: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(features_in, features_out, use_bias=False, rngs=rngs)

    def __call__(self, graph: CSR, x: jax.Array) -> jax.Array:
        return graph @ self.linear(x)


class Network(nnx.Module):
    def __init__(self, features: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = GraphConvolution(features, 16, rngs)
        self.second = GraphConvolution(16, classes, rngs)

    def __call__(self, graph: CSR, x: jax.Array) -> jax.Array:
        return self.second(graph, jax.nn.relu(self.first(graph, x)))


def karate_club() -> tuple[CSR, np.ndarray]:
    """The adjacency matrix with self-loops, scaled by the degrees, and each member's side."""
    club = nx.karate_club_graph()
    adjacency = nx.to_scipy_sparse_array(club) + scipy.sparse.eye_array(len(club))
    scale = scipy.sparse.diags_array(adjacency.sum(1) ** -0.5)
    sides = np.array([side != "Mr. Hi" for _, side in club.nodes(data="club")], np.int32)
    return CSR.from_scipy((scale @ adjacency @ scale).astype(np.float32)), sides


def train(steps: int = 100) -> tuple[float, float, float]:
    """Returns the first and the last loss, and the accuracy on the members without a label."""
    graph, sides = karate_club()
    features, leaders = jnp.eye(len(sides)), np.array([0, 33])
    model = Network(len(sides), 2, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model: Network, optimizer: nnx.Optimizer, graph: CSR) -> jax.Array:
        def loss(model: Network) -> jax.Array:
            logits = model(graph, features)[leaders]
            return optax.softmax_cross_entropy_with_integer_labels(logits, sides[leaders]).mean()

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    losses = [float(step(model, optimizer, graph)) for _ in range(steps)]
    correct = np.asarray(model(graph, features)).argmax(-1) == sides
    return losses[0], losses[-1], float(np.delete(correct, leaders).mean())


if __name__ == "__main__":
    print("loss {:.3f} -> {:.4f}, accuracy {:.0%}".format(*train()))
