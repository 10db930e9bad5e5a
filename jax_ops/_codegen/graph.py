"""The compiler's first form: a few operations on real arrays of fixed shape.

It is a jaxpr with the calls inlined, the compound primitives spelled out, and each complex or key
array split into real ones, so nothing after it depends on JAX's version. A body uses the variables
around it directly. The operations and their parameters are:

constant (value), empty, iota (axis)
view (axes)       For each axis of the input, an `Axis` says which element is read.
reshape, concatenate (axis), pad (low, step)
reduce (combine, axes), dot (contracted, batch)
slice_at          The array, then a start for each axis.
update_at (combine)   The array, the update, then the starts.
gather, scatter (combine)   As XLA's; `Window` has their dimension numbers.
scan (length, reverse, carried, unroll), while, cond
check (message)   Fails the call unless its input is true.

Any other name is an elementwise operation of operations.py, whose inputs may have rank 0.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Unsupported(Exception):
    """The function cannot be compiled. The text says why, and where."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(f"{reason}, at {line}" if line else reason)


class Axis(NamedTuple):
    """Along it a view reads `start`, plus `step` times the result's index on the axis `source`."""

    source: int | None
    start: int = 0
    step: int = 1


class Window(NamedTuple):
    """Where a gather reads or a scatter writes. `values` is the result, or the updates."""

    sizes: Shape  # Of the window, along each axis of the array.
    offsets: tuple[int | None, ...]  # For each axis of the array, that of `values` along it.
    indexed: Shape  # The axes of the array that an index vector gives starts for.
    batched: tuple[tuple[int, int], ...]  # Axes of the array and of the indices that go together.
    clamps: bool  # Else a window out of bounds is filled or dropped.


@dataclass(eq=False, slots=True)
class Var:
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Var]
    outputs: list[Var]
    params: dict[str, Any] = field(default_factory=dict)  # Each operation has its own.
    bodies: tuple["Graph", ...] = ()
    line: Line | None = None

    @cached_property
    def captured(self) -> list[Var]:
        """What its bodies read of the variables around them."""
        return list(dict.fromkeys(var for body in self.bodies for var in body.free()))

    @property
    def reads(self) -> list[Var]:
        return self.inputs + self.captured if self.bodies else self.inputs


@dataclass(eq=False)
class Graph:
    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]

    def uses(self) -> Iterator[Var]:
        for node in self.nodes:
            yield from node.reads
        yield from self.outputs

    def free(self) -> list[Var]:
        own = {*self.inputs, *(var for node in self.nodes for var in node.outputs)}
        return [var for var in self.uses() if var not in own]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def digest(self) -> str:
        """Equal for graphs that compute alike, whatever names and lines they came from."""
        numbers: dict[Var, int] = {}
        state = hashlib.sha256()

        def add(label: str, variables: list[Var]) -> None:
            rows = [(numbers.setdefault(v, len(numbers)), v.shape, v.dtype.name) for v in variables]
            state.update(f"{label}{rows}".encode())

        def visit(graph: Graph) -> None:
            add("inputs", graph.inputs)
            for node in graph.nodes:
                params = node.params["value"].tobytes() if node.op == "constant" else node.params
                add(f"{node.op}{params!r}", node.inputs + node.outputs)
                for body in node.bodies:
                    visit(body)
            add("outputs", graph.outputs)

        visit(self)
        return state.hexdigest()
