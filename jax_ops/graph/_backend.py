"""What the author of a back end writes against."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import jax

from jax_ops.graph._evaluate import evaluate
from jax_ops.graph._graph import Graph, Options
from jax_ops.graph._nodes import Derivative, Function, Node


class BackendError(RuntimeError):
    """A back end raised, or returned something wrong. The message names it.

    Example:
        broken = jo.graph.Backend("broken", [lambda graph: 1 / 0])
        with pytest.raises(jo.graph.BackendError, match="broken"):
            jo.optimize_for(jnp.sin, broken)(1.0)
    """

    __module__ = "jax_ops.graph"


class Subgraph:
    """Nodes that can run as one op. Call it on arrays to run them as they are.

    `inputs` are all the values that the nodes read from outside, weights and literals too, and
    `outputs` those that the rest of the graph reads.

    Example:
        def build(self, subgraph):  # Of a Strategy: the same nodes, with rounded results.
            return lambda *arrays: jax.tree.map(jnp.round, subgraph(*arrays))
    """

    __module__ = "jax_ops.graph"

    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        inside, ends = set(nodes), set(graph.outputs)
        self.nodes = tuple(nodes)
        self.inputs = tuple({v: None for n in nodes for v in n.inputs if v.node not in inside})
        self.outputs = tuple(
            value
            for node in nodes
            for value in node.outputs
            if value in ends or not inside.issuperset(value.users)
        )
        self.options = graph.options
        self.attrs: dict[str, Any] = {}  # For the review to fill, and `build` to read.
        self.reason = "the review rejected it"

    def reject(self, reason: str) -> bool:
        """Returns False, for a review to return, and keeps the reason for `explain`."""
        self.reason = reason
        return False

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the subgraph takes {len(self.inputs)} arrays, not {len(arrays)}")
        return evaluate(self, {}, *arrays)

    def __repr__(self) -> str:
        return f"<Subgraph of {', '.join(node.op for node in self.nodes)}>"


class Strategy:
    """One way to choose groups of nodes and to run them.

    Override `build`, and either `supports` or the selector's methods: `seed`, `grow_input`,
    `grow_output` and `filter`. A group that would make a cycle is split before its review. Nodes
    that have effects are never offered.

    `derivative` says what differentiates a replacement: "own" rules, those of the "original"
    nodes, or "auto", which is its own where it has them and the nodes have no custom derivative.

        class QuickSine(Strategy):
            def supports(self, node):
                return node.op == "sin"

            def review(self, subgraph):
                return len(subgraph.nodes) == 1

            def build(self, subgraph):
                return lambda x: x - x**3 / 6
    """

    __module__ = "jax_ops.graph"

    derivative: Derivative = "auto"

    @cached_property
    def name(self) -> str:
        return type(self).__name__

    def supports(self, node: Node) -> bool:
        """Connected nodes that pass this test make a group."""
        return False

    def seed(self, node: Node) -> bool:
        """Whether a group starts at this node."""
        return self.supports(node)

    def grow_input(self, group: Sequence[Node], node: Node, producer: Node) -> bool:
        """Whether the producer of an input of `node` joins the group."""
        return self.supports(producer)

    def grow_output(self, group: Sequence[Node], node: Node, user: Node) -> bool:
        """Whether a user of a result of `node` joins the group."""
        return self.supports(user)

    def filter(self, group: Sequence[Node]) -> Sequence[Node]:
        """The nodes to keep. If there are none, no node of the group seeds another."""
        return group

    def review(self, subgraph: Subgraph) -> bool:
        """Accepts or rejects a candidate, and may fill its `attrs`."""
        return True

    def build(self, subgraph: Subgraph) -> Function:
        """Returns a JAX function from the subgraph's inputs to its outputs.

        It is called once for a subgraph, so the function's closure is the op's state. Arrays that
        it closes over become weights.
        """
        raise NotImplementedError(f"{self.name} has no build method")

    def select_groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        """Yields the groups of a whole graph, by way of the selector's methods."""
        nodes = graph.nodes
        taken = {node for node in nodes if node.has_effects}
        barren: set[Node] = set()
        for first in nodes:
            if first in taken or first in barren or not self.seed(first):
                continue
            group = self._grow(first, taken)
            kept = list(self.filter(list(group)))
            if not set(group).issuperset(kept):
                raise ValueError("filter returned a node that is not in its group")
            taken.update(kept)
            if kept:
                yield kept
            else:
                barren.update(group)
                graph.note(first, self.name, "the selector's filter kept no node")

    def _grow(self, first: Node, taken: set[Node]) -> list[Node]:
        group, inside = [first], {first}
        for node in group:
            producers = [value.node for value in node.inputs if value.node]
            users = [user for value in node.outputs for user in value.users]
            for joins, others in ((self.grow_input, producers), (self.grow_output, users)):
                for other in others:
                    if other not in inside and other not in taken and joins(group, node, other):
                        group.append(other)
                        inside.add(other)
        return sorted(group, key=lambda node: node.index)


Step = Strategy | Callable[[Graph], None]


class Backend:
    """Passes and strategies that run in order. A pass is a function that edits a `Graph`.

    `options` maps the name of each option to its default. Where the steps depend on the options,
    override `steps`, which is called once for each signature.

        fast = jax_ops.optimize_for(f, Backend("quick", [QuickSine()], options={"terms": 2}))
    """

    __module__ = "jax_ops.graph"

    def __init__(
        self, name: str, steps: Sequence[Step] = (), options: Options | None = None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a back end's name is a string that is not empty, not {name!r:.60}")
        self.name = name
        self.options = MappingProxyType(dict(options or {}))
        self._steps = tuple(steps)

    def steps(self, options: Options) -> Sequence[Step]:
        return self._steps

    def _catches_vmap(self, options: Options) -> bool:
        """Whether, as the first of a chain, it compiles the item of a vmap while that is traced."""
        return False

    def __repr__(self) -> str:
        return f"<jax_ops.graph.Backend {self.name}>"
