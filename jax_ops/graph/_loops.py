"""The default back end's strategy for loops: those with small steps become kernels."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import jax
from jax.extend.core import Primitive

from jax_ops._base import _jax, jaxprs
from jax_ops._build import NoCompilerError
from jax_ops._build.host import find_compiler
from jax_ops._codegen import axes
from jax_ops._codegen import graph as flat
from jax_ops._codegen.flatten import flatten
from jax_ops._codegen.operations import OPERATIONS
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.passes import Pass, Switch
from jax_ops._frontends.kernel import kernel
from jax_ops.graph._backend import Backend, Step, Strategy, Subgraph
from jax_ops.graph._graph import Graph, Options
from jax_ops.graph._nodes import Derivative, Node

Flat = Callable[..., Arrays]

_LOOPS = ("scan", "while")
_LEAST_STEPS = 32  # Fewer do not repay a build. A while loop is taken to have this many.
_LEAST_BATCH = 8
# For one item in one step. Past these, XLA's own loops and products are as good.
_MOST_ELEMENTS = 256
_MOST_MULTIPLICATIONS = 2048
# A step of so few operations on so many elements is bound by memory, and a kernel would add copies.
_FEW_OPERATIONS, _LARGE = 8, 4096
_MOST_OPERATIONS = 5000  # So that a first call is not kept waiting for long.


class WithLoops(Backend):
    """Another back end, and the option `loops`. If that is None, it is on for a CPU alone."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, options={**backend.options, "loops": None})
        self._backend = backend

    def steps(self, options: Options) -> Sequence[Step]:
        wanted = options["loops"]
        if wanted not in (True, False, None):
            raise TypeError(f"the option loops must be True, False or None, not {wanted!r:.60}")
        others = self._backend.steps({name: options[name] for name in self._backend.options})
        is_on = jax.default_backend() == "cpu" if wanted is None else wanted
        return [_Loops(), *others] if is_on else others


class _Loops(Strategy):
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
            inner = [e.primitive for n in graph.nodes for e in _equations(n)]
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
        if any(
            not getattr(aval, "sharding", None) or aval.sharding.mesh.axis_names for aval in types
        ):
            return subgraph.reject("its arrays are on a mesh")
        if any(jax.export.is_symbolic_dim(size) for aval in types for size in aval.shape):
            return subgraph.reject("it has a symbolic shape")
        try:
            if jax.default_backend() == "cpu":
                find_compiler()
            subgraph.attrs["function"], keeps_rules = _compiled(partial(subgraph), types)
        except (flat.Unsupported, NoCompilerError) as reason:
            return subgraph.reject(str(reason))
        if not keeps_rules:
            function = subgraph.attrs["function"]
            subgraph.attrs["function"] = Switch(self.name, function, lambda _: Pass(subgraph))
        return True

    def build(self, subgraph: Subgraph) -> Flat:
        return subgraph.attrs["function"]


def _equations(node: Node) -> Iterator[jaxprs.Equation]:
    return jaxprs.nested(node.equation) if node.equation else iter(())


def _single_loops(graph: Graph) -> list[list[Node]]:
    return [[node] for node in graph.nodes if node.op in _LOOPS]


def _is_foreign(primitive: Primitive) -> bool:
    function = primitive.impl.func if isinstance(primitive.impl, partial) else primitive.impl
    module = inspect.getmodule(function)
    return module is not None and module.__name__.partition(".")[0] not in ("jax", "jax_ops")


def _compiled(function: Flat, types: Sequence[_jax.Aval]) -> tuple[Flat, bool]:
    """The function by way of a kernel, and whether that has all of its custom derivatives.

    Raises Unsupported, also where a kernel is not expected to win.
    """
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    jaxpr = jax.make_jaxpr(function)(*types)
    whole = flatten(jaxpr, platform).graph
    if (steps := _steps(whole)) < _LEAST_STEPS:
        raise flat.Unsupported(f"its {steps} steps would not repay a build")
    sizes = [node.outputs[0].size for node in _repeated(whole)]
    if len(sizes) < _FEW_OPERATIONS and max(sizes, default=0) > _LARGE:
        raise flat.Unsupported("a step is one cheap pass over a large array, which XLA does well")
    if found := axes.split(jaxpr, platform, _LEAST_BATCH):
        items = [
            aval
            if k is None
            else aval.update(shape=aval.shape[:k] + aval.shape[k + 1 :], sharding=None)
            for aval, k in zip(types, found.in_axes)
        ]
        item, keeps_rules = _compiled(found.item, items)
        return partial(found.map, item), keeps_rules and found.keeps_rules
    _check_size(whole)

    def loop(*arrays: jax.Array) -> Arrays:
        return function(*arrays)

    return kernel(loop), True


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
