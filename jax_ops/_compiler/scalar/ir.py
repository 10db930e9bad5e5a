"""A nest: loops and branches over registers, which hold single values, and buffers, which hold
arrays.

Each register is set once, and is seen by the rest of its block and the blocks inside it. Every
operation is total and every index in range, so a statement may run for lanes that ignore it.

Lowering writes the code of one item, and marks the loops whose steps may share a vector.
Vectorising then gives registers and buffers their `lanes`, and adds the statements of vector/ir.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.operations import OPERATIONS, call_cost
from jax_ops._compiler.refusals import Line

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)


@dataclass(eq=False, slots=True)
class Register:
    dtype: np.dtype
    block: Block | None = None  # None for a constant.
    constant: np.generic | None = None
    is_counter: bool = False
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Affine:
    """An offset plus multiples of int32 registers."""

    terms: tuple[tuple[Register, int], ...]
    offset: int = 0

    def __add__(self, other: Index) -> Affine:
        if isinstance(other, Affine):
            return Affine(self.terms + other.terms, self.offset + other.offset)
        return Affine(self.terms, self.offset + other)

    def __mul__(self, factor: int) -> Index:
        terms = tuple((register, step * factor) for register, step in self.terms)
        return Affine(terms, self.offset * factor) if factor else 0

    __radd__, __rmul__ = __add__, __mul__


Index = int | Affine


def terms_of(index: Index) -> tuple[tuple[Register, int], ...]:
    return index.terms if isinstance(index, Affine) else ()


def offset_of(index: Index) -> int:
    return index.offset if isinstance(index, Affine) else index


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: np.dtype  # In memory. A half type is loaded and stored as float32.
    size: int
    block: Block  # It starts undefined each time this is entered, unless it is an argument.
    is_argument: bool = False  # It is then never written.
    lanes: int = 1  # Of each element.
    is_padded: bool = False  # It has rows of three, each followed by an element that is not used.

    @property
    def held(self) -> np.dtype:
        return _dtypes.compute(self.dtype)


@dataclass(eq=False, slots=True, repr=False)
class Block:
    statements: list[Statement] = field(default_factory=list)

    def walk(self) -> list[Statement]:
        """Every statement, each before those inside it."""
        found = []
        for statement in self.statements:
            found.append(statement)
            for block in statement.blocks:
                found += block.walk()
        return found

    def blocks(self) -> list[Block]:
        """Itself, and then every block inside it."""
        return [self, *(block for statement in self.walk() for block in statement.blocks)]


@dataclass(eq=False, kw_only=True)
class Statement:
    results: list[Register] = field(default_factory=list)
    line: Line | None = None
    is_shared: bool = False  # Whether it calls the one copy of its code, which is long.

    # Each of these leaves out what the statements inside it do.
    @property
    def operands(self) -> Sequence[Register]:
        return ()

    @property
    def reads(self) -> Sequence[Buffer]:
        return ()

    @property
    def writes(self) -> Sequence[Buffer]:
        return ()

    @property
    def cost(self) -> float:
        """In simple vector instructions."""
        return 1

    @property
    def may_fail(self) -> bool:
        return False

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def bound(self) -> Sequence[Register]:
        """The registers that it sets for its blocks."""
        return ()

    def given_by(self, block: Block) -> Sequence[Register]:
        """Those of its operands that it takes at the end of one of its blocks."""
        return ()

    @property
    def steps(self) -> float:
        """How often its blocks run."""
        return 1

    def walk(self) -> Iterator[Statement]:
        yield self
        for block in self.blocks:
            yield from block.walk()


@dataclass(eq=False)
class Op(Statement):
    name: str
    args: Sequence[Register]

    @property
    def operands(self) -> Sequence[Register]:
        return self.args

    @property
    def cost(self) -> float:
        return OPERATIONS[self.name].cost


@dataclass(eq=False)
class Access(Statement):
    buffer: Buffer
    index: Index

    @property
    def indices(self) -> list[Register]:
        return [register for register, _ in terms_of(self.index)]


class Load(Access):
    @property
    def operands(self) -> Sequence[Register]:
        return self.indices

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.buffer,)


@dataclass(eq=False)
class Store(Access):
    value: Register

    @property
    def operands(self) -> Sequence[Register]:
        return [self.value, *self.indices]

    @property
    def writes(self) -> Sequence[Buffer]:
        return (self.buffer,)


class Accumulate(Store):
    """Adds its value to the element. Steps that share a vector may name the same one."""

    @property
    def reads(self) -> Sequence[Buffer]:
        return (self.buffer,)


@dataclass(eq=False)
class Loop(Statement):
    """`carried` are `starts` at first, then the last step's `nexts`, and in the end `results`.

    With no count it runs until its `Break`.
    """

    counter: Register
    count: int | None
    body: Block
    carried: list[Register]
    starts: list[Register]
    nexts: list[Register]
    order: Order

    @property
    def operands(self) -> Sequence[Register]:
        return [*self.starts, *self.nexts, *(self.order.bounds or ())]

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)

    @property
    def bound(self) -> Sequence[Register]:
        return [self.counter, *self.carried]

    def given_by(self, block: Block) -> Sequence[Register]:
        return self.nexts

    @property
    def steps(self) -> float:
        return thresholds.ASSUMED_STEPS if self.count is None else self.count / self.order.parts

    @property
    def exit(self) -> Break | None:
        breaks = (s for s in self.body.statements if isinstance(s, Break))
        return next(breaks) if self.count is None else None


@dataclass(frozen=True)
class Order:
    """How a loop's steps run."""

    reverse: bool = False
    is_parallel: bool = False  # Threads may share them.
    # If they may share a vector: the operation by which each carried value is a fold, from its
    # identity. No such loop has another inside it.
    folds: tuple[str, ...] | None = None
    registers: int | None = None  # How many such vectors should run side by side, if that is known.
    # For a map, the type whose lanes fill a register. A step may then have loops, branches and
    # buffers of its own, and may run twice if only its first `Accumulate`s count.
    lane: np.dtype | None = None
    # The first step and the end, if it runs only one of so many `parts` of its count.
    bounds: tuple[Register, Register] | None = None
    parts: int = 1


@dataclass(eq=False)
class Scoped(Statement):
    """Runs its body once, and its results are the `values` of that."""

    body: Block
    values: list[Register] = field(default_factory=list, kw_only=True)

    @property
    def operands(self) -> Sequence[Register]:
        return self.values

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)

    def given_by(self, block: Block) -> Sequence[Register]:
        return self.values


@dataclass(eq=False)
class Items(Statement):
    """Runs its body for each item of the call."""

    body: Block

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@dataclass(eq=False)
class Conditional(Statement):
    condition: Register

    @property
    def operands(self) -> Sequence[Register]:
        return (self.condition,)


class Break(Conditional):
    """Leaves the loop whose body it stands in, unless the condition holds."""


@dataclass(eq=False)
class Check(Conditional):
    """Fails the call, unless the condition holds."""

    message: str

    @property
    def may_fail(self) -> bool:
        return True


@dataclass(eq=False)
class Call(Statement):
    """Runs an op's own kernel. Of its `arrays`, the first `count` are the arguments."""

    callee: Sequence[str]
    arrays: list[Buffer]
    types: Sequence[tuple[np.dtype, tuple[int, ...]]]  # Of those, as the op has them.
    count: int
    mask: Register | None = None  # If given, the lanes to run it for.

    @property
    def operands(self) -> Sequence[Register]:
        return [self.mask] if self.mask else ()

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.arrays[: self.count]

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.arrays[self.count :]

    @property
    def cost(self) -> float:
        return call_cost(sum(x.size for x in self.arrays))

    @property
    def may_fail(self) -> bool:
        return True


@dataclass(eq=False)
class If(Conditional):
    """`results` are the `values` of the first branch where the condition holds, else the other."""

    branches: list[Block]
    values: list[list[Register]]

    @property
    def operands(self) -> Sequence[Register]:
        return [self.condition, *self.values[0], *self.values[1]]

    @property
    def blocks(self) -> Sequence[Block]:
        return self.branches

    def given_by(self, block: Block) -> Sequence[Register]:
        return self.values[self.branches.index(block)]


@dataclass(eq=False)
class Nest:
    """A kernel. Its body ends in `Items`, and what comes before that is the same for all of them.

    An argument or a result that each item has for itself belongs to the block of `Items`.
    """

    arguments: list[Buffer]
    results: list[Buffer]
    body: Block

    @property
    def items(self) -> Items:
        last = self.body.statements[-1]
        assert isinstance(last, Items)
        return last

    def buffers(self) -> list[Buffer]:
        """All of them, in an order that is the same in every run."""
        used = (buffer for s in self.body.walk() for buffer in (*s.reads, *s.writes))
        return list(dict.fromkeys([*self.arguments, *self.results, *used]))
