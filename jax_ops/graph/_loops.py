"""The default back end's strategy for loops: those with small steps become kernels."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from jax.extend.core import Primitive

from jax_ops._codegen import graph as flat
from jax_ops._codegen.operations import OPERATIONS
from jax_ops.graph import _kernels
from jax_ops.graph._backend import Strategy, Subgraph
from jax_ops.graph._default.packing import SMALL_WEIGHT
from jax_ops.graph._graph import Graph
from jax_ops.graph._kernels import Flat
from jax_ops.graph._nodes import Derivative, Node, Value

_LOOPS = ("scan", "while")
_LEAST_STEPS = 32  # Fewer do not repay a build. A while loop is taken to have this many.
# For one item in one step. Past these, XLA's own loops and products are as good.
_MOST_ELEMENTS = 256
_MOST_MULTIPLICATIONS = 2048
# A step of so few operations on so many elements is bound by memory, and a kernel would add copies.
_FEW_OPERATIONS, _LARGE = 8, 4096
_MOST_OPERATIONS = 5000  # So that a first call is not kept waiting for long.


class Loops(Strategy):
    """It serves one trace, and sees the whole function before any body.

    Another library's primitive may look across the batch of a vmap outside, as Equinox's do to keep
    one counter for all items. Code around such a loop relies on that, while in a kernel each item
    has its own. So a function that has such primitives becomes one kernel, or none.
    """

    name = "loops"
    derivative: Derivative = "own"

    def __init__(self) -> None:
        self._is_whole: bool | None = None

    def select_groups(self, graph: Graph) -> Iterator[Sequence[Node]]:
        if self._is_whole is None:
            inner = [e.primitive for n in graph.nodes for e in _kernels.equations(n)]
            has_loop = any(primitive.name in _LOOPS for primitive in inner)
            self._is_whole = has_loop and any(map(_is_foreign, set(inner)))
            groups = [graph.nodes] if self._is_whole else _single_loops(graph)
        else:
            groups = [] if self._is_whole else _single_loops(graph)
        for group in groups:
            if any(node.has_effects for node in group):
                graph.note(group[-1], self.name, "it has a side effect")
            else:
                yield group

    def review(self, subgraph: Subgraph) -> bool:
        types = [value.type for value in subgraph.inputs]
        try:
            _kernels.check_types(types)
            if subgraph.options["int8"] and any(map(_has_large_product, subgraph.nodes)):
                return subgraph.reject("it has a product whose weight may be held in 8 bits")
            function = _kernels.by_items("loop", partial(subgraph), types, _check)
        except flat.Unsupported as reason:
            return subgraph.reject(str(reason))
        subgraph.attrs["function"] = function
        return True

    def build(self, subgraph: Subgraph) -> Flat:
        return subgraph.attrs["function"]


def _single_loops(graph: Graph) -> list[list[Node]]:
    return [[node] for node in graph.nodes if node.op in _LOOPS]


def _has_large_product(node: Node) -> bool:
    dots = (e for e in _kernels.equations(node) if e.primitive.name == "dot_general")
    return any(prod(Value(x.aval).shape) > SMALL_WEIGHT for dot in dots for x in dot.invars)


def _is_foreign(primitive: Primitive) -> bool:
    function = primitive.impl.func if isinstance(primitive.impl, partial) else primitive.impl
    module = inspect.getmodule(function)
    return module is not None and module.__name__.partition(".")[0] not in ("jax", "jax_ops")


def _check(whole: flat.Graph, is_item: bool) -> None:
    """Raises Unsupported where a kernel is not expected to win."""
    if (steps := _steps(whole)) < _LEAST_STEPS:
        raise flat.Unsupported(f"its {steps} steps would not repay a build")
    sizes = [node.outputs[0].size for node in _repeated(whole)]
    if len(sizes) < _FEW_OPERATIONS and max(sizes, default=0) > _LARGE:
        raise flat.Unsupported("a step is one cheap pass over a large array, which XLA does well")
    if is_item:
        _check_size(whole)


def _steps(graph: flat.Graph) -> int:
    """How often the body that runs most does."""
    counts = [1]
    for node in graph.nodes:
        repeats = _LEAST_STEPS if node.op == "while" else node.params.get("length", 1)
        counts += [repeats * _steps(body) for body in node.bodies]
    return max(counts)


def _repeated(graph: flat.Graph) -> list[flat.Node]:
    """The arithmetic within its loops and branches."""
    inner = (each for node in graph.nodes for body in node.bodies for each in body.walk())
    return [node for node in inner if node.op in OPERATIONS or node.op in ("dot", "reduce")]


def _check_size(graph: flat.Graph) -> None:
    for node in (node for node in graph.walk() if node.op == "dot"):
        x, y = node.inputs
        terms = prod(x.shape[axis] for axis in node.params["contracted"][0])
        if node.outputs[0].size * terms > _MOST_MULTIPLICATIONS:
            shapes = f"{list(x.shape)} and {list(y.shape)}"
            raise flat.Unsupported(f"its product of {shapes} is too large to gain", node.line)
    for node in _repeated(graph):
        if node.outputs[0].size > _MOST_ELEMENTS:
            raise flat.Unsupported(
                f"a step works on an array of shape {list(node.outputs[0].shape)}, and no axis is "
                "known to hold independent items. If one does, put jax.vmap outside optimize_for",
                node.line,
            )
    if (count := sum(node.op in OPERATIONS for node in graph.walk())) > _MOST_OPERATIONS:
        raise flat.Unsupported(f"its {count:,} operations would take long to build")
