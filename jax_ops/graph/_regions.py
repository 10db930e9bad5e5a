"""The default back end's strategy that hands regions of a graph to the compiler."""

from collections.abc import Iterator, Sequence
from math import prod

import jax
import jax.numpy as jnp

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._compiler import Unsupported
from jax_ops._frontends.kernel import regions
from jax_ops._frontends.kernel.binding import Bound
from jax_ops._frontends.kernel.tracing import plainly
from jax_ops.graph._backend import Strategy, Subgraph
from jax_ops.graph._default.packing import SMALL_WEIGHT
from jax_ops.graph._graph import Graph
from jax_ops.graph._nodes import Derivative, Function, Node, Value, is_weight


def _equations(nodes: Sequence[Node]) -> Iterator[jaxprs.Equation]:
    return (each for node in nodes if node.equation for each in jaxprs.nested(node.equation))


def _has_loop(nodes: Sequence[Node]) -> bool:
    return any(each.primitive.name in regions.LOOPS for each in _equations(nodes))


def _is_on_mesh(node: Node) -> bool:
    """Within a shard_map of all axes, each device has arrays of its own."""
    meshes = (value.type.sharding.mesh for value in node.inputs if value.shape)
    return any(not mesh.empty and not mesh.are_all_axes_manual for mesh in meshes)


class Survey:
    """What the steps of one trace share. It sees the whole function before any body."""

    def __init__(self) -> None:
        self._barriers: regions.Barriers | None = None
        self._whole: Graph | None = None
        self._is_foreign = False
        self.left: set[Node] = set()  # Those of regions that were rejected.

    def barrier(self, graph: Graph, node: Node) -> str | None:
        if not node.equation:
            return "another step has replaced it"
        if _is_on_mesh(node):
            return "its arrays are on a mesh"
        if (
            node.bodies
            and not _has_loop([node])
            and any(map(_compiler.is_layer, _equations([node])))
        ):
            return "it has layers, which the steps for those have yet to see"
        if graph.options["int8"] and _has_large_weight(node):
            return "it has a product whose weight may be held in 8 bits"
        self._barriers = self._barriers or regions.Barriers(graph._session.settings)
        return self._barriers(node.equation)

    def _begin(self, graph: Graph) -> None:
        if self._whole is None:
            self._whole = graph
            self._is_foreign = _has_loop(graph.nodes) and any(
                map(jaxprs.is_foreign, _equations(graph.nodes))
            )

    def groups(self, graph: Graph) -> list[list[Node]]:
        """With another library's primitives and a loop, the function is one kernel or none."""
        self._begin(graph)
        barriers = {node for node in graph.nodes if self.barrier(graph, node)}
        if self._is_foreign:
            return [graph.nodes] if graph is self._whole and not barriers else []
        groups = _compiler.in_order(graph.nodes, barriers.__contains__, lambda node: node.equation)
        return [group for group, is_region in groups if is_region]

    def is_all_joinable(self, graph: Graph) -> bool:
        """Whether the whole function is generated kernels, and what could join them."""
        self._begin(graph)
        kernels = {n for n in graph.nodes if n.equation and regions.may_be_generated(n.equation)}
        others = [node for node in graph.nodes if node not in kernels]
        return (
            graph is self._whole
            and bool(kernels and others)
            and not any(map(_is_on_mesh, kernels))
            and not any(self.barrier(graph, node) for node in others)
            and not any(map(_compiler.is_layer, _equations(others)))
        )

    @property
    def may_split(self) -> bool:
        return not self._is_foreign


class Regions(Strategy):
    derivative: Derivative = "own"

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def select_groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        self._session = graph._session
        return (
            group
            for group in self._groups(graph)
            if not all(y.is_constant for n in group for y in n.outputs)
        )

    def _groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        raise NotImplementedError

    def _compiled(self, jaxpr: _jax.Jaxpr) -> Bound:
        counts = regions.counts_for(_jax.equations(jaxpr), self._session.items)
        return regions.compiled(self._session.settings, jaxpr, counts)

    def review(self, subgraph: Subgraph) -> bool:
        held = {v: v.array for v in subgraph.inputs if v.array is not None and not is_weight(v)}
        given = [v for v in subgraph.inputs if v not in held]

        def function(*arrays: jax.Array) -> list[jax.Array]:
            known = dict(zip(given, arrays)) | held
            return subgraph(*(known[v] for v in subgraph.inputs))

        try:
            with plainly():
                jaxpr = jax.make_jaxpr(function)(*(value.type for value in given))
            bound = self._compiled(jaxpr)
        except Unsupported as reason:
            # A run that is left is the rule, and not worth a line of `explain`.
            is_retried = self._survey.may_split and len(subgraph.nodes) > 1
            is_told = (
                not is_retried if self.name == "loops" else not isinstance(reason, regions.NoGain)
            )
            return subgraph.reject(str(reason) * is_told)
        except Exception as error:  # The program must not be lost for a fault of ours.
            return subgraph.reject(
                f"the compiler failed, which is a bug in jax_ops: {error!r:.200}"
            )
        places = [k for k, v in enumerate(subgraph.inputs) if v not in held]
        subgraph.attrs["function"] = lambda *arrays: bound(*(arrays[k] for k in places))
        return True

    def build(self, subgraph: Subgraph) -> Function:
        return subgraph.attrs["function"]


class Whole(Regions):
    """A function that does more around its vmaps than in them. As one kernel, it need not store
    what passes to and from them."""

    name = "loops"

    def _groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        return iter([graph.nodes] if self._survey.is_all_joinable(graph) else [])

    def _compiled(self, jaxpr: _jax.Jaxpr) -> Bound:
        if regions.is_of_maps(jaxpr):
            raise regions.NoGain("its vmaps are kernels already")
        return super()._compiled(jaxpr)


class Loops(Regions):
    """Each region that has a loop."""

    name = "loops"

    def _groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        for node in graph.nodes:
            if node.op in regions.LOOPS and (reason := self._survey.barrier(graph, node)):
                graph.note(node, self.name, reason)
        groups = list(filter(_has_loop, self._survey.groups(graph)))
        # A loop that is rejected with its neighbours is tried alone, and told of then.
        self._survey.left.update(node for group in groups if len(group) > 1 for node in group)
        return iter(groups)


class LoneLoops(Regions):
    """The loops of regions that did not gain as a whole."""

    name = "loops"

    def _groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        nodes = graph.nodes if self._survey.may_split else []
        return ([node] for node in nodes if node.op in regions.LOOPS and node in self._survey.left)


class Runs(Regions):
    """Regions with no loop. Those `with_products` of another kind than a layer's come before the
    steps for layers, which would take them apart."""

    name = "runs"

    def __init__(self, survey: Survey, with_products: bool) -> None:
        super().__init__(survey)
        self._with_products = with_products

    def _groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        for group in self._survey.groups(graph) if self._survey.may_split else ():
            inside = list(_equations(group))
            has_products = any(map(_compiler.is_slow_in_batches, inside)) and not any(
                map(_compiler.is_layer, inside)
            )
            if not _has_loop(group) and (has_products or not self._with_products):
                yield from _masks_apart(group)


def _masks_apart(group: list[Node]) -> list[list[Node]]:
    """A backward pass runs a region again, so dropout's mask is better drawn by one of its own."""
    drawing: dict[Node, None] = {}
    for node in group:
        if all(
            x.node in drawing or x.is_constant or not jnp.issubdtype(x.dtype, jnp.inexact)
            for x in node.inputs
        ):
            drawing[node] = None
    drawing = {
        node: None
        for node in drawing
        if node.op == "random_bits" or not all(y.is_constant for y in node.outputs)
    }
    given = [y for node in drawing for y in node.outputs if not drawing.keys() >= set(y.users)]
    is_mask = any(node.op == "random_bits" for node in drawing) and all(
        y.dtype == bool for y in given
    )
    rest = [node for node in group if node not in drawing]
    return [list(drawing), rest] if is_mask and rest else [group]


def _has_large_weight(node: Node) -> bool:
    dots = (e for e in _equations([node]) if e.primitive.name == "dot_general")
    return any(prod(Value(x.aval).shape) > SMALL_WEIGHT for dot in dots for x in dot.invars)
