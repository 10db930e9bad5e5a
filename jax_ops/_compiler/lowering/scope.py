"""Holds the arrays of one body while it is lowered, and decides where each of them lives."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import (
    BYTE,
    Array,
    Lazy,
    Position,
    Scalars,
    Stored,
    flat,
    positions,
    reads_of,
    strided_of,
    strides_for,
)
from jax_ops._compiler.lowering.visits import Visit, best_axis
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import BOOL, Buffer, Register
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor.flow import LOOPS, Flow, Instruction, Reading, Shape, Tensor

_DEEPEST = 100  # The most that a lazy element may cost, which bounds the recursion through them.

Rule = Callable[["Scope", Instruction], Sequence[Array]]


@dataclass(frozen=True)
class Room:
    """What the code of a scope may use."""

    target: Target
    has_lanes: bool  # Whether its arrays may fill them.
    threads: int
    lane: np.dtype | None = None  # If items have the lanes, the type whose lanes fill a register.

    def for_items(self, lane: np.dtype) -> "Room":
        return replace(self, has_lanes=False, threads=1, lane=lane)


class Scope:
    def __init__(
        self, b: Builder, rule_for: Callable[[str], Rule], room: Room, parent: "Scope | None" = None
    ) -> None:
        self.b, self.room, self._rule_for, self._parent = b, room, rule_for, parent
        self.results: set[Tensor] = set()  # Those of the kernel, which are best made row-major.
        self._arrays: dict[Tensor, Array] = {}  # Those that are still to be read.
        self._uses: Counter[Tensor] = Counter()
        self.sinks: dict[Tensor, Stored] = parent.sinks if parent else {}
        self._owned: set[Buffer] = set()  # No array of another scope reads these.
        self.homes: dict[Tensor, Stored] = {}  # Where the results of a loop's step will go.

    def inner(self, owned: Sequence[Array | None] = (), room: Room | None = None) -> "Scope":
        """A scope for a body, which may overwrite the `owned` arrays."""
        scope = Scope(self.b, self._rule_for, room or self.room, self)
        scope._owned = {array.buffer for array in owned if isinstance(array, Stored)}
        return scope

    def run(self, flow: Flow, inputs: Sequence[Array]) -> list[Array]:
        """The inputs leave out the sinks. The results may be in pieces."""
        self._uses = Counter(flow.uses())
        self.define(flow.inputs[: len(inputs)], inputs)
        for instruction in flow.instructions:
            self.b.line = instruction.line
            results = self._rule_for(instruction.kind)(self, instruction)
            for tensor in instruction.reads:
                self._uses[tensor] -= 1
                if not self._uses[tensor]:
                    self._arrays.pop(tensor, None)
            self.define(instruction.outputs, results)
        return [self.sinks.get(y) or self.in_pieces(y) for y in flow.outputs]

    def define(self, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            if uses := self._uses[tensor]:
                is_dear = array.cost > (thresholds.RECOMPUTED if uses > 1 else _DEEPEST)
                pieces = prod(len(cuts) + 1 for cuts in array.cuts.values())
                is_dear |= pieces > 1 and pieces * array.cost > thresholds.CODE_IN_PIECES
                if is_dear and (home := self._free_home(tensor, array, arrays)):
                    self.write(home, array)
                    array = home
                elif is_dear or self.is_small(array.shape):
                    array = self.settle(array)
                self._arrays[tensor] = array

    def _free_home(self, tensor: Tensor, array: Array, beside: Sequence[Array]) -> Stored | None:
        home = self.homes.get(tensor)
        if not home or self.is_small(array.shape) or not home.may_take(array):
            return None
        others = [*self._arrays.values(), *(other for other in beside if other is not array)]
        return None if any(home.buffer in other.reads for other in others) else home

    def bind(self, tensor: Tensor, array: Array) -> None:
        """Makes a tensor of an outer scope stand for another array here."""
        self._arrays[tensor] = array

    def in_pieces(self, tensor: Tensor) -> Array:
        """The array, for a reader whose loops keep to its cuts."""
        if tensor in self._arrays or self._parent is None:
            return self._arrays[tensor]
        return self._parent.in_pieces(tensor)

    def owns_around(self, array: Array, size: int) -> bool:
        """Whether it is part of a buffer of that size which this scope may overwrite."""
        return (
            isinstance(array, Stored) and array.buffer in self._owned and array.buffer.size == size
        )

    def is_table(self, tensor: Tensor) -> bool:
        """Whether it is the same in all of a CPU's lanes, which each have an item."""
        home = self
        while tensor not in home._arrays and home._parent:
            home = home._parent
        return bool(self.room.lane) and not home.room.lane and not self.room.target.is_gpu

    def __getitem__(self, tensor: Tensor) -> Array:
        if (array := self.in_pieces(tensor)).cuts:
            array = self._arrays[tensor] = self.copy(array)
        return array

    def cheap(self, tensor: Tensor) -> Array:
        """The array, in a form whose elements can be read many times."""
        if self[tensor].cost > 1:
            self._arrays[tensor] = self.settle(self[tensor])
        return self[tensor]

    def prepare_for(self, loop: Instruction) -> None:
        """Computes once what each step of a loop would read from around it."""
        for tensor in loop.captured:
            if tensor not in self.sinks:
                self.cheap(tensor)

    def is_small(self, shape: Shape) -> bool:
        return prod(shape) <= thresholds.IN_REGISTERS and self.lanes_axis(shape) is None

    def lanes(self, dtype: np.dtype) -> int:
        return self.room.target.lanes(_dtypes.compute(dtype))

    def lanes_axis(
        self, shape: Shape, dtype: np.dtype = _dtypes.FLOAT32, cost: int = 1, strided: Shape = ()
    ) -> int | None:
        return best_axis(shape, self.lanes(dtype), cost, strided) if self.room.has_lanes else None

    def settle(self, array: Array) -> Array:
        """The array, computed here and now."""
        return self.scalars(array) if self.is_small(array.shape) else self.copy(array)

    def scalars(self, array: Array) -> Scalars:
        if isinstance(array, Scalars):
            return array
        if array.size > 1 and array.size * array.cost > 2 * thresholds.UNROLLED:
            array = self.copy(array)
        values = [array.at(position) for position in positions(array.shape)]
        return Scalars(self.b, array.shape, array.dtype, values)

    def allocate(self, shape: Shape, dtype: np.dtype, inner: int | None) -> Stored:
        """Elements along the `inner` axis are neighbours. By default it is the last."""
        held = _dtypes.compute(dtype)
        if dtype == BOOL:
            held = np.dtype(f"i{self.room.lane.itemsize}") if self.room.lane else BYTE
        buffer = self.b.buffer(held, prod(shape))
        self._owned.add(buffer)
        return Stored(self.b, buffer, shape, dtype, strides_for(shape, inner))

    def allocate_table(self, shape: Shape, dtype: np.dtype) -> Stored:
        """For rows that the lanes of a map gather or add to, each in one access."""
        if len(shape) < 2 or shape[-1] != 3 or _dtypes.compute(dtype).itemsize != 4:
            return self.allocate(shape, dtype, None)
        padded = self.allocate((*shape[:-1], 4), dtype, None)
        padded.buffer.is_padded = True
        return Stored(self.b, padded.buffer, shape, dtype, padded.strides)

    def allocate_columns(self, shape: Shape, dtype: np.dtype) -> Stored:
        """For a map whose lanes run along the first axis, and visit each column in turn.

        Columns that lie a power of two apart would evict each other, so they get a gap.
        """
        size = _dtypes.compute(dtype).itemsize
        is_crowded = shape[0] * size % thresholds.CROWDING_STRIDE == 0 and prod(shape[1:]) > 4
        is_crowded &= not self.room.target.is_gpu
        spaced = self.allocate((shape[0] + is_crowded * 64 // size, *shape[1:]), dtype, 0)
        return Stored(self.b, spaced.buffer, shape, dtype, spaced.strides)

    def allocate_for(self, tensor: Tensor, inner: int | None = None) -> Stored:
        """In the layout that suits its shape, unless its writer prefers an `inner` axis."""
        if inner is None:
            inner = self.lanes_axis(tensor.shape, tensor.dtype)
        return self.allocate(tensor.shape, tensor.dtype, None if tensor in self.results else inner)

    def copy(self, array: Array) -> Stored:
        inner = self.lanes_axis(array.shape, array.dtype, array.cost, array.strided)
        return self.arranged(array, inner)

    def arranged(self, array: Array, inner: int | None) -> Stored:
        target = self.allocate(array.shape, array.dtype, inner)
        self.write(target, array)
        return target

    def write(self, target: Stored, array: Array, in_rows: bool = False) -> None:
        """Lanes that cannot reach neighbours take short rows instead, which are then transposed.

        `in_rows` says that this holds for the lanes of the map whose item is written.
        """
        shape, strided = array.shape, strided_of(len(array.shape), [target, array])
        lanes = self.lanes_axis(shape, array.dtype, array.cost + 1, strided)
        visit = Visit(shape, array.cost + 1, lanes, cuts=array.cuts)
        is_apart = in_rows or (lanes is not None and strided[lanes])
        is_plain = not array.cuts and array.cost <= thresholds.RECOMPUTED
        if is_apart and is_plain and target.buffer not in array.reads:
            others = [axis for axis, size in enumerate(shape) if size > 1 and axis != lanes]
            if others:
                visit.tile = {
                    min(reversed(others), key=strided.__getitem__): self.lanes(array.dtype)
                }

        def write_tile(group: Sequence[Position]) -> None:
            for position, value in [(position, array.at(position)) for position in group]:
                target.put(position, value)

        visit.tiles(self.b, write_tile)

    def take(self, tensor: Tensor, instruction: Instruction) -> Stored:
        """The array in a buffer that may be overwritten: its own, if nothing needs that later.

        The instruction must read its other inputs only after this.
        """
        array = self.in_pieces(tensor)
        is_last = self._uses[tensor] == 1 == instruction.reads.count(tensor)
        if isinstance(array, Stored) and array.is_whole and array.buffer in self._owned and is_last:
            others = (x for x, other in self._arrays.items() if array.buffer in other.reads)
            readers = [x for x in others if x is not tensor]
            if sum(reader.size for reader in readers) < array.size:
                for reader in readers:
                    self._arrays[reader] = self.copy(self._arrays[reader])
                return array
        if is_last and (target := self._spent(tensor)):
            self.write(target, array)
            return target
        if instruction.kind in LOOPS:  # Its steps matter more than how the array arrives.
            return self.arranged(array, self.lanes_axis(array.shape, array.dtype))
        return self.copy(array)

    def _spent(self, tensor: Tensor) -> Stored | None:
        """A buffer that only this array still reads, each element at its own place."""
        array = self.in_pieces(tensor)
        others = {b for x, other in self._arrays.items() if x is not tensor for b in other.reads}
        for buffer, strides in array.reads.items():
            fits = (buffer.size, buffer.dtype) == (array.size, _dtypes.compute(array.dtype))
            if strides is not None and fits and buffer in self._owned and buffer not in others:
                return Stored(self.b, buffer, array.shape, array.dtype, strides)
        return None

    def view(
        self, array: Array, shape: Shape, axes: Sequence[Reading], starts: Position | None = None
    ) -> Array:
        """Reads an array at other positions. `starts` replaces those of the axes."""
        first: Position = tuple(axis.start for axis in axes) if starts is None else starts
        if isinstance(array, Stored):
            return self.part(array, shape, axes, first)

        def element(position: Position) -> Register:
            steps = (0 if a.source is None else position[a.source] * a.step for a in axes)
            return array.at(tuple(start + step for start, step in zip(first, steps)))

        strided = [0] * len(shape)
        for axis, own in zip(axes, array.strided):
            if axis.source is not None:
                strided[axis.source] += own or int(axis.step != 1)
        cuts = {}
        for k, places in array.cuts.items():
            if (source := axes[k].source) is not None:
                moved = (place - axes[k].start for place in places)
                cuts[source] = frozenset(place for place in moved if 0 < place < shape[source])
        reads = reads_of(array)
        return Lazy(self.b, shape, array.dtype, element, array.cost, reads, tuple(strided), cuts)

    def part(
        self, array: Stored, shape: Shape, axes: Sequence[Reading], starts: Position
    ) -> Stored:
        strides = [0] * len(shape)
        for axis, stride in zip(axes, array.strides):
            if axis.source is not None:
                strides[axis.source] += axis.step * stride
        start = array.start + flat(starts, array.strides)
        return Stored(self.b, array.buffer, shape, array.dtype, tuple(strides), start)

    def row(self, array: Array, index: Position) -> Array:
        """The array at these indices of its first axes."""
        rest = range(len(array.shape) - len(index))
        axes = [*(Reading(None) for _ in index), *map(Reading, rest)]
        return self.view(array, array.shape[len(index) :], axes, (*index, *(0 for _ in rest)))
