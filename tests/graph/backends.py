"""Back ends for tests."""

import jax
import numpy as np

from jax_ops.graph import Backend, Strategy


class Take(Strategy):
    """Takes nodes by their op, or by a test, and runs them as they are."""

    def __init__(self, *ops, test=None, derivative="auto"):
        self.test, self.derivative, self.seen = test or (lambda n: n.op in ops), derivative, []

    def supports(self, node):
        return self.test(node)

    def review(self, subgraph):
        self.seen.append(subgraph)
        return True

    def build(self, subgraph):
        return subgraph


class OnHost(Take):
    """Runs unary nodes in NumPy, so that its op has no derivative. `offset` marks its results."""

    offset = 0.0

    def build(self, subgraph):
        def host(*arrays):
            known = dict(zip(subgraph.inputs, map(np.asarray, arrays)))
            for node in subgraph.nodes:
                known[node.outputs[0]] = getattr(np, node.op)(known[node.inputs[0]])
            return [known[value] + np.float32(self.offset) for value in subgraph.outputs]

        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in subgraph.outputs]
        return lambda *xs: jax.pure_callback(host, types, *xs, vmap_method="broadcast_all")


def backend(*steps, **options):
    return Backend("tested", steps, options)


def groups(function, *args):
    return [entry.ops for entry in function.explain(*args).replaced]
