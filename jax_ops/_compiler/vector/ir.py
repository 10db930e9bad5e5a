"""The statements that vectorising adds to a nest.

After it, every condition of an `If`, a `Break` or a `Check` is the same in all lanes, and masks are
registers like any other. A register with one lane may stand where a wide one is due, for the same
value in each. The index of a plain `Load` or `Store` is never wide, but its buffer may be.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Buffer, Register, Scoped


@dataclass(frozen=True)
class Width:
    lanes: int
    lane: np.dtype  # A mask's lanes are as large as this type.


@dataclass(eq=False)
class Wide(Scoped):
    """All wide registers and buffers inside have this width. None of the results is wide."""

    width: Width


class Apart(Scoped):
    """Its body becomes a function of its own. No register passes in or out but through a buffer."""


@dataclass(eq=False)
class Threads(Scoped):
    """Threads run its body for ranges from `first` to `end`, which together cover `count`.

    Each thread has its own copy of the buffers inside.
    """

    first: Register
    end: Register
    count: int
    grain: int  # The shortest range that is worth a thread.

    @property
    def bound(self) -> Sequence[Register]:
        return (self.first, self.end)


@dataclass(eq=False)
class Vectors(ir.Items):
    """The loop over the call's items, so many at a time. Lanes past the `count` repeat an item."""

    width: Width
    count: Register
    # The summed results, each with after how many steps it is moved into a total in double.
    sums: list[tuple[Buffer, int]]
    refills: bool = False  # If so, a step has very many items, which the lanes take in turn.

    @property
    def bound(self) -> Sequence[Register]:
        return (self.count,)

    @property
    def writes(self) -> Sequence[Buffer]:
        return [buffer for buffer, _ in self.sums]


@dataclass(eq=False)
class Peeled(ir.Loop):
    """A loop over `elements`, a vector at a time. Its code is written twice, the second time for a
    last step with only `n` lanes. Its counter counts elements, and its count and bounds vectors."""

    elements: int
    n: Register

    @property
    def bound(self) -> Sequence[Register]:
        return [*super().bound, self.n]


@dataclass(eq=False)
class Packed(ir.Statement):
    """One operation for several results of one lane, which each take a lane of its vector."""

    name: str
    args: Sequence[Sequence[Register]]  # For each result.

    @property
    def operands(self) -> Sequence[Register]:
        return [register for row in self.args for register in row]

    @property
    def cost(self) -> float:
        return OPERATIONS[self.name].cost + len(self.operands) + len(self.results)


@dataclass(eq=False)
class LoadRun(ir.Load):
    """Neighbouring elements, one for each lane or for each of the first `n`."""

    n: Register | None

    @property
    def operands(self) -> Sequence[Register]:
        return [*super().operands, *filter(None, [self.n])]


@dataclass(eq=False)
class StoreRun(ir.Store):
    n: Register | None
    streams: bool = False  # Whether it may pass the cache by.

    @property
    def operands(self) -> Sequence[Register]:
        return [*super().operands, *filter(None, [self.n])]


@dataclass(frozen=True)
class Places:
    """What each lane adds to an access's index: `each`, or else its number times `stride`."""

    each: Register | None = None
    stride: int = 0
    n: Register | None = None  # With a stride, lanes past so many repeat the last.
    # If given, where all the lanes that count `agree` on `each`, it is `common`.
    agree: Register | None = None
    common: Register | None = None
    # If given, `each` may be anything below this, in a table that the lanes share. The access then
    # visits all of a short table, and else tests whether the lanes name only a few neighbours.
    span: int = 0
    is_short: bool = False

    @property
    def registers(self) -> list[Register]:
        return list(filter(None, (self.each, self.n, self.agree, self.common)))


@dataclass(eq=False)
class Gather(ir.Load):
    """Each lane loads a row of neighbours at a place of its own: one element for each result."""

    places: Places

    @property
    def operands(self) -> Sequence[Register]:
        return [*super().operands, *self.places.registers]

    @property
    def cost(self) -> float:
        return self.results[0].lanes * thresholds.GATHERED_LANE + len(self.results)


@dataclass(eq=False)
class Scatter(ir.Access):
    """Each lane of the mask, in turn, stores a row of neighbours, or `adds` to them."""

    places: Places
    values: list[Register]
    mask: Register | None
    adds: bool

    @property
    def operands(self) -> Sequence[Register]:
        return [*self.indices, *self.values, *self.places.registers, *filter(None, [self.mask])]

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.buffer,) if self.adds else ()

    @property
    def writes(self) -> Sequence[Buffer]:
        return (self.buffer,)

    @property
    def cost(self) -> float:
        lanes = max(register.lanes for register in self.operands)
        return lanes * thresholds.GATHERED_LANE + len(self.values)


@dataclass(eq=False)
class Stage(ir.Statement):
    """Transposes a vector of items from an argument into `buffer`, or from that into a result."""

    buffer: Buffer
    array: Buffer
    # If given, each lane of the `mask` moves the item that is so many past the vector's first.
    item: Register | None = None
    mask: Register | None = None

    @property
    def operands(self) -> Sequence[Register]:
        return list(filter(None, (self.item, self.mask)))

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.array if self.array.is_argument else self.buffer,)

    @property
    def writes(self) -> Sequence[Buffer]:
        return (self.buffer if self.array.is_argument else self.array,)

    @property
    def cost(self) -> float:
        return thresholds.TRANSPOSING * self.buffer.size


@dataclass(eq=False)
class Prefetch(ir.Statement):
    """Asks for the vector of elements at this index, which may lie past the buffer's end."""

    buffer: Buffer
    index: ir.Affine

    @property
    def operands(self) -> Sequence[Register]:
        return [register for register, _ in self.index.terms]

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.buffer,)
