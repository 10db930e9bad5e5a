"""The ways in which an array exists while a flow is lowered.

A small one is `Scalars`, which end up in registers. A long one is `Stored` in a buffer, or `Lazy`:
computed where it is read, which fuses it into its reader's loop.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod
from types import MappingProxyType

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import BOOL, Buffer, Index, Register
from jax_ops._compiler.tensor.flow import Shape

Position = tuple[Index, ...]
# The buffers that an array reads. Each has the strides of a layout if an element reads only what is
# its own place in that layout, and else None.
Reads = Mapping[Buffer, Shape | None]
Cuts = Mapping[int, frozenset[int]]  # By axis, the indices at which one piece gives way to another.

BYTE = np.dtype(np.uint8)


def in_memory(dtype: np.dtype) -> np.dtype:
    """As XLA holds it."""
    return BYTE if dtype == BOOL else dtype


def strides_for(shape: Shape, inner: int | None = None) -> Shape:
    """Row-major, but with the `inner` axis last. An axis of one element has no stride."""
    order = sorted(range(len(shape)), key=lambda axis: axis == inner)
    steps = {axis: prod(shape[later] for later in order[k + 1 :]) for k, axis in enumerate(order)}
    return tuple(0 if size == 1 else steps[axis] for axis, size in enumerate(shape))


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
    # For each axis, how many of the loads for an element would not reach neighbours along it.
    strided: Shape
    cuts: Cuts = MappingProxyType({})  # A loop over it should not straddle these.

    @property
    def size(self) -> int:
        return prod(self.shape)

    def at(self, position: Position) -> Register:
        raise NotImplementedError


def _strided(strides: Shape) -> Shape:
    return tuple(int(stride not in (0, 1)) for stride in strides)


class Stored(Array):
    """A bool is stored as a byte of 0 or 1, or else as the signed integer that is a mask's lane."""

    def __init__(
        self,
        b: Builder,
        buffer: Buffer,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape,
        start: Index = 0,
    ) -> None:
        self._b, self.buffer, self.shape, self.dtype, self.start = b, buffer, shape, dtype, start
        self.strides = tuple(0 if size == 1 else step for size, step in zip(shape, strides))
        self.strided = _strided(self.strides)
        self.is_row_major = self.strides == strides_for(shape)
        steps = sorted((step, size) for size, step in zip(shape, self.strides) if size != 1)
        is_dense = all(
            step == prod(size for _, size in steps[:k]) for k, (step, _) in enumerate(steps)
        )
        self.is_whole = is_dense and start == 0 and self.size == buffer.size
        self.reads = {buffer: self.strides if self.is_whole else None}

    def at(self, position: Position) -> Register:
        value = self._b.load(self.buffer, self.start + flat(position, self.strides))
        if self.dtype != BOOL:
            return value
        if value.dtype == BYTE or value.constant is not None:
            return self._b.op("ne", value, self._b.constant(0, value.dtype))
        return self._b.op("mask_from_bits", value, dtype=BOOL)

    def may_take(self, array: Array) -> bool:
        """Whether the array can be written here while it is computed."""
        is_alike = (array.shape, array.dtype) == (self.shape, self.dtype)
        return is_alike and array.reads.get(self.buffer, self.strides) == self.strides

    def put(self, position: Position, value: Register) -> None:
        index = self.start + flat(position, self.strides)
        self._b.store(self.buffer, index, _held(self._b, value, self.buffer.dtype))

    def add(self, position: Position, value: Register) -> None:
        self._b.effect(ir.Accumulate(self.buffer, self.start + flat(position, self.strides), value))


class Scalars(Array):
    cost = 0

    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype, values: list[Register]) -> None:
        self._b, self.shape, self.dtype, self.values = b, shape, dtype, values
        self._strides = strides_for(shape)
        self.strided = _strided(self._strides)
        self._table: Stored | None = None

    def at(self, position: Position) -> Register:
        if isinstance(index := flat(position, self._strides), int):
            return self.values[index]
        # Choosing among a few registers beats a load that each lane makes at its own address.
        choices = prod(n for n, index in zip(self.shape, position) if not isinstance(index, int))
        counts = any(term.is_counter for term, _ in ir.terms_of(index))
        if choices <= thresholds.SELECTED_AMONG and not counts:
            (first, _), *others = self._candidates(position)
            value = self.values[first]
            for place, is_it in others:
                value = self._b.op("select", is_it, self.values[place], value)
            return value
        return self.table().at(position)

    def table(self) -> Stored:
        if self._table is None or not self._b.sees(self._table.buffer.block):
            dtype = ir.INDEX if self.dtype == BOOL else self.values[0].dtype
            buffer = self._b.table(dtype, [_held(self._b, value, dtype) for value in self.values])
            self._table = Stored(self._b, buffer, self.shape, self.dtype, self._strides)
        return self._table

    def put(self, position: Position, value: Register) -> None:
        """Only for an array that nothing else holds, and outside any loop of its writer."""
        for place, is_it in self._candidates(position):
            self.values[place] = self._b.op("select", is_it, value, self.values[place])
        self._table = None

    def _candidates(self, position: Position) -> Iterator[tuple[int, Register]]:
        """The places that a position may stand for, each with whether it does."""
        b = self._b
        ranges = [[i] if isinstance(i, int) else range(n) for n, i in zip(self.shape, position)]
        # A mask is cheapest where it is made as wide as the values that it chooses among.
        wide = np.dtype(np.int64) if self.dtype.itemsize == 8 else ir.INDEX
        indices = [b.op("convert", b.value(index), dtype=wide) for index in position]
        for place in product(*ranges):
            tests = (b.op("eq", index, b.constant(k, wide)) for index, k in zip(indices, place))
            is_it = reduce(lambda x, y: b.op("and", x, y), tests, b.constant(True, BOOL))
            yield sum(k * stride for k, stride in zip(place, self._strides)), is_it


class Lazy(Array):
    def __init__(
        self,
        b: Builder,
        shape: Shape,
        dtype: np.dtype,
        element: Callable[[Position], Register],
        cost: int,
        reads: Reads,
        strided: Shape,
        cuts: Cuts = Array.cuts,
    ) -> None:
        self._b, self.shape, self.dtype, self.cost, self.reads = b, shape, dtype, cost, reads
        self.strided, self.cuts = strided, cuts
        self._element, self._line = element, b.line
        self._known: dict[Position, Register] = {}

    def at(self, position: Position) -> Register:
        value = self._known.get(position)
        if value is None or not self._b.sees(value.block):
            line, self._b.line = self._b.line, self._line
            value = self._known[position] = self._element(position)
            self._b.line = line
        return value


def reads_of(*arrays: Array, in_place: bool = False) -> Reads:
    """With `in_place`, the reader takes each element of the arrays at its own position."""
    reads: dict[Buffer, Shape | None] = {}
    for array in arrays:
        for buffer, strides in array.reads.items():
            reads[buffer] = strides if in_place and reads.get(buffer, strides) == strides else None
    return reads


def strided_of(rank: int, arrays: Sequence[Array]) -> Shape:
    """For reading these arrays, which have that rank or none, at one position."""
    return tuple(
        sum(array.strided[axis] for array in arrays if array.shape) for axis in range(rank)
    )


def cuts_of(arrays: Sequence[Array]) -> Cuts:
    cuts: dict[int, frozenset[int]] = {}
    for array in arrays:
        for axis, own in array.cuts.items():
            cuts[axis] = cuts.get(axis, own) | own
    return cuts


def _held(b: Builder, value: Register, dtype: np.dtype) -> Register:
    if value.dtype != BOOL:
        return value
    if dtype == BYTE or value.constant is not None:
        return b.op(
            "select", value, b.constant(1 if dtype == BYTE else -1, dtype), b.constant(0, dtype)
        )
    return b.op("mask_bits", value, dtype=dtype)
