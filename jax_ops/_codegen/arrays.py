"""The three ways in which an array exists while a graph is lowered.

A small one is `Scalars`, which end up in registers. A long one is `Stored` in a buffer, or `Lazy`:
computed where it is read, which fuses it into its reader's loop.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import product
from math import prod
from types import MappingProxyType

import numpy as np

from jax_ops._codegen.builder import Builder
from jax_ops._codegen.graph import Shape
from jax_ops._codegen.ir import BOOL, INDEX, Buffer, Index, Value, terms_of

Position = tuple[Index, ...]
# The buffers that an array reads, each with whether an element reads only its own place there.
Reads = Mapping[Buffer, bool]

_MOST_SELECTS = 8


def row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat(position: Position, strides: Shape) -> Index:
    total: Index = 0
    for index, stride in zip(position, strides):
        total = total + index * stride
    return total


def positions(shape: Shape) -> Iterator[Shape]:
    return product(*map(range, shape))


class Array:
    shape: Shape
    dtype: np.dtype
    cost: int = 1  # Of reading one element.
    reads: Reads = MappingProxyType({})

    @property
    def size(self) -> int:
        return prod(self.shape)

    def at(self, position: Position) -> Value:
        raise NotImplementedError


class Stored(Array):
    def __init__(
        self,
        b: Builder,
        buffer: Buffer,
        shape: Shape,
        strides: Shape | None = None,
        start: Index = 0,
    ) -> None:
        self._b, self.buffer, self.shape, self.dtype = b, buffer, shape, buffer.dtype
        self.strides, self.start = row_major(shape) if strides is None else strides, start
        pairs = zip(shape, self.strides, row_major(shape))
        self.is_dense = all(size == 1 or own == due for size, own, due in pairs)
        self.is_whole = self.is_dense and start == 0 and self.size == buffer.size
        self.reads = {buffer: self.is_whole}

    def at(self, position: Position) -> Value:
        value = self._b.load(self.buffer, self.start + flat(position, self.strides))
        return self._b.op("ne", value, self._b.constant(0, INDEX)) if self.dtype == BOOL else value

    def put(self, position: Position, value: Value) -> None:
        self._b.store(self.buffer, self.start + flat(position, self.strides), _held(self._b, value))


class Scalars(Array):
    cost = 0

    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype, values: list[Value]) -> None:
        self._b, self.shape, self.dtype, self.values = b, shape, dtype, values
        self._table: Stored | None = None

    def at(self, position: Position) -> Value:
        if isinstance(index := flat(position, row_major(self.shape)), int):
            return self.values[index]
        # Choosing among a few registers beats a load that each lane makes at its own address.
        choices = prod(n for n, index in zip(self.shape, position) if not isinstance(index, int))
        if choices <= _MOST_SELECTS and not any(term.is_counter for term, _ in terms_of(index)):
            (first, _), *others = self._candidates(position)
            value = self.values[first]
            for place, is_it in others:
                value = self._b.op("select", is_it, self.values[place], value)
            return value
        if self._table is None or not self._b.sees(self._table.buffer.block):
            held = [_held(self._b, value) for value in self.values]
            self._table = Stored(self._b, self._b.table(self.dtype, held), self.shape)
        return self._table.at(position)

    def put(self, position: Position, value: Value) -> None:
        """Only for an array that nothing else holds, and outside any loop of its writer."""
        for place, is_it in self._candidates(position):
            self.values[place] = self._b.op("select", is_it, value, self.values[place])
        self._table = None

    def _candidates(self, position: Position) -> Iterator[tuple[int, Value]]:
        """The places that a position may stand for, each with whether it does."""
        b, strides = self._b, row_major(self.shape)
        ranges = [[i] if isinstance(i, int) else range(n) for n, i in zip(self.shape, position)]
        for place in product(*ranges):
            tests = (b.op("eq", b.value(index), b.value(k)) for index, k in zip(position, place))
            is_it = reduce(lambda x, y: b.op("and", x, y), tests, b.constant(True, BOOL))
            yield sum(k * stride for k, stride in zip(place, strides)), is_it


class Lazy(Array):
    def __init__(
        self,
        b: Builder,
        shape: Shape,
        dtype: np.dtype,
        element: Callable[[Position], Value],
        cost: int,
        reads: Reads,
    ) -> None:
        self._b, self.shape, self.dtype, self.cost, self.reads = b, shape, dtype, cost, reads
        self._element, self._line = element, b.line
        self._known: dict[Position, Value] = {}

    def at(self, position: Position) -> Value:
        value = self._known.get(position)
        if value is None or not self._b.sees(value.block):
            line, self._b.line = self._b.line, self._line
            value = self._known[position] = self._element(position)
            self._b.line = line
        return value


def reads_of(*arrays: Array, in_place: bool = False) -> Reads:
    """With `in_place`, the reader takes each element of the arrays at its own position."""
    reads: dict[Buffer, bool] = {}
    for array in arrays:
        for buffer, own in array.reads.items():
            reads[buffer] = in_place and own and reads.get(buffer, True)
    return reads


def _held(b: Builder, value: Value) -> Value:
    if value.dtype != BOOL:
        return value
    return b.op("select", value, b.constant(1, INDEX), b.constant(0, INDEX))
