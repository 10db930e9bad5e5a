"""The values and nodes of a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops._base._jax import Aval
from jax_ops.graph import _folding

Derivative = Literal["auto", "own", "original"]
Function = Callable[..., jax.Array | Sequence[jax.Array]]  # A JAX function of arrays.
UNPLACED = 2**62  # The index of a node that a step has added, until it replaces something.


class Value:
    """An array of a graph: an input, a weight, a literal, or a result of `node`.

    `type` is what `jax.typeof` gives. `is_constant` says that it depends on weights and literals
    alone. A weight or a literal has its `array`. An input of a body that is the same constant at
    every step has that value of the enclosing graph as its `outer`.

    Example:
        value = node.inputs[1]
        largest = abs(value.constant).max() if value.is_constant else None
    """

    __module__ = "jax_ops.graph"
    __slots__ = (
        "_cached",
        "_users",
        "array",
        "dtype",
        "is_constant",
        "node",
        "outer",
        "shape",
        "type",
    )

    def __init__(self, aval: Aval, node: "Node | None" = None, is_constant: bool = False) -> None:
        self.node, self.type = node, aval
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.dtype: np.dtype = getattr(aval, "dtype", jax.float0)  # A token has neither.
        self.is_constant = is_constant and jaxprs.is_plain_array(aval)
        self.array: jax.Array | None = None
        self.outer: Value | None = None
        self._users: dict[Node, None] = {}
        self._cached: np.ndarray | None = None

    @property
    def users(self) -> list["Node"]:
        return list(self._users)

    @property
    def constant(self) -> np.ndarray | None:
        """Its contents, read-only, or None unless `is_constant`. Computed at the first request."""
        stack = [self] if self.is_constant else []
        while stack:  # No recursion, since a chain of constants may be long.
            stack += stack.pop()._fill()
        return self._cached

    def _fill(self) -> list["Value"]:
        """Caches its contents, or else returns itself and the values that must come first."""
        if self._cached is not None:
            return []
        sources = sources_of(self)
        arrays = [source._cached for source in sources if source._cached is not None]
        if len(arrays) < len(sources):
            return [self, *sources]
        if self.node and self.node.equation:
            found = list(zip(self.node.outputs, _folding.compute(self.node.equation, arrays)))
        else:
            found = [(self, arrays[0] if arrays else np.asarray(self.array))]
        for value, array in found:
            if value.is_constant:
                value._cached = np.broadcast_to(np.asarray(array, value.dtype), value.shape)
        return []

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Body(Protocol):
    """A graph, or a part of one."""

    @property
    def inputs(self) -> Sequence[Value]: ...
    @property
    def nodes(self) -> Sequence["Node"]: ...
    @property
    def outputs(self) -> Sequence[Value]: ...


@dataclass(frozen=True)
class Program:
    """Nodes in an order in which they can run. They read inputs, weights and literals."""

    inputs: Sequence[Value]
    nodes: Sequence["Node"]
    outputs: Sequence[Value]


@dataclass
class Replacement:
    """What a back end put into a graph. Its node's inputs serve both programs."""

    backend: str
    name: str
    program: Program  # Takes the first inputs.
    derivative: Derivative
    original: Program | None = None  # Takes all of them. It is only shown if `derivative` is "own".


class Node:
    """One `equation` of a jaxpr, or a back end's `replacement` for several.

    `op` and `params` are the name and parameters of the JAX primitive. A replacement's `op` is
    "replaced". `index` rises along the graph's nodes. A loop, a branch or a call has `bodies`.

    Example:
        def supports(self, node):
            return node.op == "sin" and len(node.outputs[0].users) == 1
    """

    __module__ = "jax_ops.graph"
    __slots__ = (
        "bodies",
        "equation",
        "has_effects",
        "index",
        "inputs",
        "op",
        "outputs",
        "params",
        "replacement",
    )

    def __init__(self, inputs: Sequence[Value], source: jaxprs.Equation | Replacement) -> None:
        self.inputs = tuple(inputs)
        self.outputs: tuple[Value, ...] = ()
        self.bodies: Sequence[Body] = ()
        self.index = UNPLACED
        self.equation: jaxprs.Equation | None = None
        self.replacement: Replacement | None = None
        self.params: jaxprs.Params
        if isinstance(source, Replacement):
            self.replacement, self.op, self.has_effects = source, "replaced", False
            self.params = {"backend": source.backend, "name": source.name}
        else:
            self.equation, self.op, self.params = source, source.primitive.name, source.params
            # XLA's own generator has state, which JAX does not declare as an effect.
            self.has_effects = bool(source.effects) or self.op == "rng_uniform"

    @property
    def jax_rule(self) -> str | None:
        """The function's name, if this calls JAX's relu, softmax or logsumexp with JAX's rule."""
        return jaxprs.builtin_rule(self.op, self.params)

    def __repr__(self) -> str:
        name = self.replacement.name if self.replacement else self.op
        return f"{name}({', '.join(map(repr, self.inputs))})"


def sources_of(value: Value) -> Sequence[Value]:
    return value.node.inputs if value.node else [value.outer] if value.outer else []


def ancestry(value: Value) -> list[Value]:
    """A value and all that it is computed from, in an order that equal graphs share."""
    found, seen = [value], {value}
    for each in found:
        new = [source for source in dict.fromkeys(sources_of(each)) if source not in seen]
        found += new
        seen.update(new)
    return found


def forget(value: Value) -> None:
    """Drops what `constant` has cached."""
    value._cached = None


def is_weight(value: Value) -> bool:
    """Scalars are literals: the compiler should see them."""
    return value.array is not None and not (value.is_constant and value.shape == ())


def nested_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes, with those of their bodies and of both programs of each replacement."""
    for node in nodes:
        yield node
        for program in programs(node):
            yield from nested_nodes(program.nodes)


def programs(node: Node) -> Sequence[Body]:
    if made := node.replacement:
        return [made.program, made.original] if made.original else [made.program]
    return node.bodies


def weights_of(found: Sequence[Body]) -> dict[int, jax.Array]:
    """The arrays of the weights that programs read at any depth, by their ids."""
    arrays = {}
    for program in found:
        given = set(program.inputs)
        for value in (*program.outputs, *(v for node in program.nodes for v in node.inputs)):
            if value.array is not None and is_weight(value) and value not in given:
                arrays[id(value.array)] = value.array
        for node in program.nodes:
            made = node.replacement
            is_own = made and made.derivative == "own"  # Its original never runs.
            arrays.update(weights_of(programs(node)[:1] if is_own else programs(node)))
    return arrays


def source_of(nodes: Sequence[Node]) -> str:
    equations = (node.equation for node in nested_nodes(nodes[-1:]) if node.equation)
    return next(map(jaxprs.source, equations), "")
