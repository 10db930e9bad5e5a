"""The statements that a nest gains for a GPU.

A *team* is a block whose threads share an item. A *warp* here is the threads that run neighbouring
items side by side: those of the call, or those of a map.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Buffer, Register


@dataclass(eq=False)
class Phase(ir.Scoped):
    """What one launch runs of an item. No register passes in or out."""

    width: int  # The blocks that it has work for.


class Spread(ir.Loop):
    """The blocks of a phase take its steps in turn."""


@dataclass(eq=False)
class Shared(ir.Loop):
    """The threads of a team take its steps in turn. Each has results of its own."""

    is_spread: bool = False  # Whether those of all the phase's teams do.


class Wait(ir.Statement):
    """The threads of a team wait for each other."""


class StoreOnce(ir.Store):
    """One thread of a team stores what all have computed, between two waits."""


class AtomicAdd(ir.Accumulate):
    """Other threads may add to the element at the same time."""


class AtomicAddOnce(AtomicAdd):
    """One thread of a team adds what all have computed."""


class WarpAdd(AtomicAdd):
    """All threads of the warp name the same element, and one of them adds their sum."""


@dataclass(eq=False)
class Window(ir.Access):
    """For each thread of the warp, `tile` stands for `length` elements from its `index` on."""

    tile: Buffer
    length: Register
    rows: int  # Of the tile: one for each thread, or one for all.
    copies: bool

    @property
    def operands(self) -> Sequence[Register]:
        return [self.length, *self.indices]


class Open(Window):
    """Begins a window, and if it `copies`, fills the tile."""

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.buffer,) if self.copies else ()

    @property
    def writes(self) -> Sequence[Buffer]:
        return (self.tile,)


class Close(Window):
    """Ends a window, and if it `copies`, writes the tile back."""

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.tile,)

    @property
    def writes(self) -> Sequence[Buffer]:
        return (self.buffer,) if self.copies else ()


def is_for_threads(s: ir.Statement) -> bool:
    """Whether it is a loop whose steps a team's threads take, or will."""
    return isinstance(s, ir.Loop) and s.order.folds is not None


def is_in_step(s: ir.Statement) -> bool:
    """Whether it is a loop in which threads that enter together stay together."""
    return isinstance(s, ir.Loop) and s.count is not None and not s.order.bounds


def is_common(register: Register, lane: Register, step: Set[ir.Block]) -> bool:
    """Whether threads that are in step have the same value. `lane` is the counter of their map, and
    `step` the blocks of that."""
    return register.block not in step or (register.is_counter and register is not lane)


def phases_of(nest: ir.Nest) -> list[Phase]:
    return [s for s in nest.items.body.statements if isinstance(s, Phase)]


def tile_bytes(rows: int, width: int, itemsize: int) -> int:
    """As gen::Tile lays it out. Rows of odd length fall on different banks."""
    return rows * (width | 1) * itemsize
