"""A flow: a few kinds of instruction on tensors, which are real arrays of fixed shape.

It is a jaxpr with the calls inlined, the compound primitives spelled out, and each complex or key
array split into real ones, so nothing after it depends on JAX's version. A body reads the tensors
around it directly. The kinds, with their parameters, are:

constant (value), empty, iota (axis)
view (axes)       For each axis of the input, a `Reading` says which element is read.
reshape, concatenate (axis), pad (low, step)
reduce (combine, axes), dot (contracted, batch)
slice_at          The array, then a start for each axis.
update_at (combine)   The array, the update, then the starts.
gather, scatter (combine, window)   As XLA's. A gather's last input fills what is out of bounds.
scan (length, reverse, carried, unroll), cond
while (steps)     If given, `steps` is how many it usually takes, for estimates alone.
map (length, folds)   Runs its body on each row of its inputs, in any order. An output whose fold is
                  None is stacked, and any other is reduced by that operation.
call (callee)     Runs an op's own kernel, by the attributes of the custom call that would.
check (message)   Fails the call unless its first input is true, and passes the others on.

Any other kind is an elementwise operation of operations.py, whose inputs may have rank 0.

Exported programs hold flows, so none of the above may change its meaning. The passes add these,
which are never stored:

map (lanes, aligned)   Whether its items get the lanes of a vector, or leave them to its body, and
                  how many of an item's elements lie so that they need no transposition for that.
arrange (inner)   Its input, laid out so that elements along that axis are neighbours.
add_into (window)  Adds its other inputs to its first, a *sink*, as `scatter` would if it has a
                  window, or else as `update_at`. A sink is an extra input of a map's body or of the
                  whole flow, which that returns as it is. It holds a sum over all the items.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jax_ops._compiler.refusals import Line

Shape = tuple[int, ...]

CALLEE = ("op", "library", "schema", "variant", "hash", "layout", "attrs")  # As in JoCallee.
LOOPS = ("scan", "while")
UPDATES = ("update_at", "scatter")
INDEXING = (*UPDATES, "gather", "slice_at")
MOVES = ("view", "reshape", "concatenate", "pad", "slice_at", "update_at", "gather", "check")


class Reading(NamedTuple):
    """A view reads `start`, plus `step` times its result's index on the axis `source`."""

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
class Tensor:
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False)
class Instruction:
    """It is never changed once it is in a flow. A pass makes new ones."""

    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    params: dict[str, Any] = field(default_factory=dict)  # Each kind has its own.
    bodies: tuple["Flow", ...] = ()
    line: Line | None = None

    @cached_property
    def captured(self) -> list[Tensor]:
        """What its bodies read of the tensors around them."""
        return list(dict.fromkeys(tensor for body in self.bodies for tensor in body.free()))

    @property
    def reads(self) -> list[Tensor]:
        return self.inputs + self.captured if self.bodies else self.inputs

    @property
    def carried(self) -> int:
        """How many of its first inputs and outputs are a loop's state."""
        return len(self.inputs) if self.kind == "while" else self.params.get("carried", 0)

    def walk(self) -> Iterator["Instruction"]:
        yield self
        for body in self.bodies:
            yield from body.walk()

    def with_bodies(self, rewrite: Callable[["Flow"], "Flow"]) -> "Instruction":
        return replace(self, bodies=tuple(map(rewrite, self.bodies))) if self.bodies else self


@dataclass(eq=False)
class Flow:
    inputs: list[Tensor]
    instructions: list[Instruction]
    outputs: list[Tensor]

    def uses(self) -> Iterator[Tensor]:
        for instruction in self.instructions:
            yield from instruction.reads
        yield from self.outputs

    def free(self) -> list[Tensor]:
        own = {*self.inputs, *(y for each in self.instructions for y in each.outputs)}
        return [tensor for tensor in self.uses() if tensor not in own]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for body in instruction.bodies:
                yield from body.walk()

    def with_instructions(self, instructions: list[Instruction]) -> "Flow":
        return Flow(self.inputs, instructions, self.outputs)


@dataclass(frozen=True)
class Convention:
    """What a kernel may assume of its call. The items of a call come in groups."""

    shared: tuple[bool, ...]  # The arguments that are the same for a whole group of items.
    summed: tuple[bool, ...]  # The results that it adds up over a group.
    widened: tuple[bool, ...]  # Those of a half type that it gives as float32, to be added up.
