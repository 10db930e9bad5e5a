"""The compiler's second form: loops and branches over single values, and buffers that hold arrays.

It describes one item. Which values differ between the lanes of a vector is found later, by
lanes.py. Each value is set once, and is seen by the rest of its block and the blocks inside it.
Every operation is total and every index in range, so a statement may run for lanes that ignore it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._codegen.graph import Line

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)


@dataclass(eq=False, slots=True)
class Value:
    dtype: np.dtype
    block: Block | None = None  # None for a constant.
    constant: np.generic | None = None
    is_counter: bool = False


@dataclass(frozen=True, slots=True)
class Affine:
    """An offset plus multiples of int32 values."""

    terms: tuple[tuple[Value, int], ...]
    offset: int = 0

    def __add__(self, other: Index) -> Affine:
        if isinstance(other, Affine):
            return Affine(self.terms + other.terms, self.offset + other.offset)
        return Affine(self.terms, self.offset + other)

    def __mul__(self, factor: int) -> Index:
        terms = tuple((value, step * factor) for value, step in self.terms)
        return Affine(terms, self.offset * factor) if factor else 0

    __radd__, __rmul__ = __add__, __mul__


Index = int | Affine


def terms_of(index: Index) -> tuple[tuple[Value, int], ...]:
    return index.terms if isinstance(index, Affine) else ()


def offset_of(index: Index) -> int:
    return index.offset if isinstance(index, Affine) else index


@dataclass(eq=False, slots=True)
class Buffer:
    """An array in memory. That of an argument never changes."""

    dtype: np.dtype
    size: int
    block: Block | None  # It starts undefined each time this is entered. None for an argument.

    @property
    def held(self) -> np.dtype:
        """The dtype of the values that are loaded and stored."""
        return INDEX if self.dtype == BOOL else _dtypes.compute(self.dtype)


@dataclass(eq=False, slots=True)
class Block:
    statements: list[Statement] = field(default_factory=list)

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield from statement.walk()


@dataclass(eq=False, kw_only=True)
class Statement:
    results: list[Value] = field(default_factory=list)
    line: Line | None = None

    @property
    def operands(self) -> Sequence[Value]:
        """What it reads, apart from what the statements inside it do."""
        raise NotImplementedError

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    def walk(self) -> Iterator[Statement]:
        yield self
        for block in self.blocks:
            yield from block.walk()


@dataclass(eq=False)
class Op(Statement):
    name: str
    args: Sequence[Value]

    @property
    def operands(self) -> Sequence[Value]:
        return self.args


@dataclass(eq=False)
class Access(Statement):
    buffer: Buffer
    index: Index

    @property
    def operands(self) -> Sequence[Value]:
        return [value for value, _ in terms_of(self.index)]


class Load(Access):
    pass


@dataclass(eq=False)
class Store(Access):
    value: Value

    @property
    def operands(self) -> Sequence[Value]:
        return [self.value, *super().operands]


@dataclass(eq=False)
class Loop(Statement):
    """`carried` are `starts` at first, then the last step's `nexts`, and in the end `results`.

    With no count it runs until its `Break`. With `folds` its steps are independent and may share a
    vector: each carried value is then a reduction by the named operation, from its identity.
    """

    counter: Value
    count: int | None
    body: Block
    carried: list[Value]
    starts: list[Value]
    nexts: list[Value]
    reverse: bool = False
    folds: list[str] | None = None
    is_parallel: bool = False  # Whether its steps may run in any order, and carry nothing.

    @property
    def operands(self) -> Sequence[Value]:
        return [*self.starts, *self.nexts]

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)

    @property
    def exit(self) -> Break | None:
        breaks = (s for s in self.body.statements if isinstance(s, Break))
        return next(breaks) if self.count is None else None


@dataclass(eq=False)
class Conditional(Statement):
    condition: Value

    @property
    def operands(self) -> Sequence[Value]:
        return (self.condition,)


class Break(Conditional):
    """Leaves the loop whose body it stands in, unless the condition holds."""


@dataclass(eq=False)
class Check(Conditional):
    """Fails the call, unless the condition holds."""

    message: str


@dataclass(eq=False)
class If(Conditional):
    """`results` are the `values` of the first branch where the condition holds, else the other."""

    branches: list[Block]
    values: list[list[Value]]

    @property
    def operands(self) -> Sequence[Value]:
        return [self.condition, *self.values[0], *self.values[1]]

    @property
    def blocks(self) -> Sequence[Block]:
        return self.branches


@dataclass(eq=False)
class Function:
    arguments: list[Buffer]
    results: list[Buffer]
    body: Block


def check(function: Function) -> None:
    """Raises AssertionError for a function that breaks the rules above."""

    def seen(values: Sequence[Value], known: set[Value]) -> None:
        assert all(v.constant is not None or v in known for v in values), "a value is out of scope"

    def alike(*rows: Sequence[Value]) -> None:
        assert len({tuple(value.dtype for value in row) for row in rows}) == 1, "dtypes differ"

    def visit(block: Block, known: set[Value], last: Sequence[Value]) -> None:
        for statement in block.statements:
            if isinstance(statement, Loop):
                seen(statement.starts, known)
                alike(statement.starts, statement.carried, statement.nexts, statement.results)
                inner = known | {statement.counter, *statement.carried}
                visit(statement.body, inner, statement.nexts)
            elif isinstance(statement, If):
                seen([statement.condition], known)
                alike(*statement.values, statement.results)
                for branch, values in zip(statement.branches, statement.values):
                    visit(branch, set(known), values)
            else:
                seen(statement.operands, known)
            if isinstance(statement, Access) and isinstance(statement.index, int):
                assert 0 <= statement.index < statement.buffer.size, "an index is out of range"
            if isinstance(statement, Store):
                assert statement.buffer.block, "an argument is written"
                assert statement.value.dtype == statement.buffer.held, "dtypes differ"
            known.update(statement.results)
        seen(last, known)

    visit(function.body, set(), ())
