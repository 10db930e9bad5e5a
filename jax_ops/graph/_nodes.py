"""The values and nodes of a graph."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jax_ops._base import jaxprs
from jax_ops.graph import _folding

if TYPE_CHECKING:
    from jax_ops.graph._graph import Graph

Derivative = Literal["auto", "own", "original"]
UNPLACED = 2**62  # The index of a node that a step has added, until it replaces something.


class Value:
    """An array of a graph: an input, a weight, a literal, or a result of `node`."""

    __module__ = "jax_ops.graph"
    __slots__ = (
        "_array",
        "_aval",
        "_cached",
        "_outer",
        "_users",
        "dtype",
        "is_constant",
        "node",
        "shape",
    )

    def __init__(self, aval: Any, node: "Node | None" = None, is_constant: bool = False) -> None:
        self.node = node
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", None)
        # Whether it depends on weights and literals alone.
        self.is_constant = is_constant and jaxprs.is_plain_array(aval)
        self._aval = aval
        self._users: dict[Node, None] = {}
        self._array: Any = None  # Of a weight or a literal.
        self._outer: Value | None = None  # What a body's input is at every step.
        self._cached: np.ndarray | None = None

    @property
    def users(self) -> list["Node"]:
        return list(self._users)

    @property
    def constant(self) -> np.ndarray | None:
        """Its contents, read-only, or None unless `is_constant`. Computed at the first request."""
        if self.is_constant and self._cached is None:
            _folding.fill(self)
        return self._cached

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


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
    original: Program | None = None  # Takes all of them.


class Node:
    """One equation of a jaxpr, or a back end's replacement for several, whose `op` is "replaced".

    `op` and `params` are the name and parameters of the JAX primitive.
    """

    __module__ = "jax_ops.graph"
    __slots__ = (
        "_bodies",
        "_equation",
        "_index",
        "_replacement",
        "has_effects",
        "inputs",
        "op",
        "outputs",
        "params",
    )

    def __init__(self, inputs: Sequence[Value], source: Any) -> None:
        made = isinstance(source, Replacement)
        self._replacement: Replacement | None = source if made else None
        self._equation: Any = None if made else source
        self._bodies: Sequence[Graph] = ()
        self._index = UNPLACED
        self.op: str = "replaced" if made else source.primitive.name
        self.params: Mapping[str, Any] = (
            {"backend": source.backend, "name": source.name} if made else source.params
        )
        self.inputs = tuple(inputs)
        self.outputs: tuple[Value, ...] = ()
        # XLA's own generator has state, which JAX does not declare as an effect.
        self.has_effects = not made and (bool(source.effects) or self.op == "rng_uniform")

    def _copy(self) -> "Node":
        twin = Node(self.inputs, self._replacement or self._equation)
        twin.outputs, twin._bodies, twin._index = self.outputs, self._bodies, self._index
        return twin

    def __repr__(self) -> str:
        name = self.params["name"] if self._replacement else self.op
        return f"{name}({', '.join(map(repr, self.inputs))})"


def is_weight(value: Value) -> bool:
    """Scalars are literals: the compiler should see them."""
    return value._array is not None and not (value.is_constant and value.shape == ())


def nested_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes, with those of their bodies and of both programs of each replacement."""
    for node in nodes:
        yield node
        for program in programs(node):
            yield from nested_nodes(program.nodes)


def programs(node: Node) -> list[Program]:
    if made := node._replacement:
        return [made.program, made.original] if made.original else [made.program]
    return [body._program() for body in node._bodies]


def weights_of(found: Sequence[Program]) -> dict[int, Any]:
    """The arrays of the weights that programs read at any depth, by their ids."""
    arrays = {}
    for program in found:
        values = [*program.outputs, *(value for node in program.nodes for value in node.inputs)]
        given = set(program.inputs)
        arrays.update({id(v._array): v._array for v in values if is_weight(v) and v not in given})
        arrays.update(weights_of([inner for node in program.nodes for inner in programs(node)]))
    return arrays


def source_of(nodes: Sequence[Node]) -> str:
    equations = [node._equation for node in nested_nodes(nodes[-1:]) if node._equation]
    return jaxprs.source(equations[0]) if equations else ""
