"""The default back end's strategy for runs of small linear algebra on a batch.

XLA does such products and solves one item at a time. A kernel has an item in each lane.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import jax

from jax_ops._base import jaxprs
from jax_ops._codegen import graph as flat
from jax_ops._codegen.flatten import flatten
from jax_ops.graph import _kernels
from jax_ops.graph._backend import Strategy, Subgraph
from jax_ops.graph._graph import Graph
from jax_ops.graph._kernels import Flat
from jax_ops.graph._nodes import Derivative, Node, Value

_LONGEST_SIDE = 12  # Any longer axis is taken to be the batch.
_MOST_TERMS = 6  # In each sum of a product.
_LEAST_ITEMS = 64
_MOST_NODES = 400  # So that a first call is not kept waiting for long.

_SOLVERS = {"cholesky", "custom_linear_solve", "lu", "qr", "triangular_solve"}
_OTHERS = """argmax argmin broadcast_in_dim concatenate custom_jvp_call dot_general dynamic_slice
    dynamic_update_slice gather iota jit lu_pivots_to_permutation pad reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum reshape scatter scatter-add slice split squeeze
    stack transpose unstack"""
_OPERATIONS = {*_kernels.ELEMENTWISE, *_SOLVERS, *_OTHERS.split()}


class SmallRuns(Strategy):
    name = "runs"
    derivative: Derivative = "own"

    def seed(self, node: Node) -> bool:
        if node.op not in (*_SOLVERS, "dot_general") or node.outputs[0].is_constant:
            return False
        batch = _batch_of(node)
        return batch is not None and (not batch or prod(batch) >= _LEAST_ITEMS)

    def grow_input(self, group: Sequence[Node], node: Node, producer: Node) -> bool:
        return _batch_of(producer) == _batch(node.outputs[0])

    def grow_output(self, group: Sequence[Node], node: Node, user: Node) -> bool:
        return self.grow_input(group, node, user)

    def select_groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        return filter(_is_slow_in_xla, super().select_groups(graph))

    def review(self, subgraph: Subgraph) -> bool:
        if not _is_slow_in_xla(subgraph.nodes):
            return subgraph.reject("this part of it has too few products to gain")
        if len(subgraph.nodes) > _MOST_NODES:
            return subgraph.reject(f"its {len(subgraph.nodes):,} nodes would take long to build")
        types = [value.type for value in subgraph.inputs]
        function: Flat = partial(subgraph)
        try:
            _kernels.check_types(types)
            if _batch(subgraph.nodes[0].outputs[0]):
                function = _kernels.by_items("run", function, types, _check_item)
            else:  # One item, of which a vmap outside may yet make a batch.
                flatten(jax.make_jaxpr(function)(*types), _kernels.platform())
                function = _kernels.whole("run", function, _LEAST_ITEMS)
        except flat.Unsupported as reason:
            return subgraph.reject(str(reason))
        subgraph.attrs["function"] = function
        return True

    def build(self, subgraph: Subgraph) -> Flat:
        return subgraph.attrs["function"]


def _batch(value: Value) -> list[int]:
    return sorted(size for size in value.shape if size > _LONGEST_SIDE)


def _batch_of(node: Node) -> list[int] | None:
    """The sizes of the batch's axes, if the node does a small operation on each item."""
    values = (*node.inputs, *node.outputs)
    if node.op not in _OPERATIONS or not all(_is_plain(value) for value in values):
        return None
    inner = {equation.primitive.name for equation in _kernels.equations(node)}
    if node.op not in _SOLVERS and not inner <= _OPERATIONS:
        return None
    if node.op == "dot_general":
        summed = node.params["dimension_numbers"][0][0]
        if prod(node.inputs[0].shape[axis] for axis in summed) > _MOST_TERMS:
            return None
    batch = _batch(node.outputs[0])
    is_within = all(not Counter(_batch(value)) - Counter(batch) for value in node.inputs)
    return batch if is_within and all(_batch(y) == batch for y in node.outputs) else None


def _is_plain(value: Value) -> bool:
    return jaxprs.is_plain_array(value.type) and all(type(n) is int and n for n in value.shape)


def _is_slow_in_xla(nodes: Sequence[Node]) -> bool:
    """A product with a matrix that all items share is one large product, which XLA does well."""
    if any(node.op in _SOLVERS for node in nodes):
        return True
    products = [node for node in nodes if node.op == "dot_general"]
    if _batch(nodes[0].outputs[0]):
        return any(_batch(node.inputs[0]) == _batch(node.inputs[1]) for node in products)
    return sum(not any(x.is_constant for x in node.inputs) for node in products) > 1


def _check_item(graph: flat.Graph, is_last: bool) -> None:
    shapes = (var.shape for node in graph.walk() for var in node.outputs)
    if is_last and any(prod(shape) > _LONGEST_SIDE**3 for shape in shapes):
        raise flat.Unsupported("no axis is known to hold independent items")
