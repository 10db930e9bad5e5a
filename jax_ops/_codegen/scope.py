"""Holds the arrays of one body while it is lowered, and decides where each of them lives."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from jax_ops._codegen.arrays import (
    Array,
    Lazy,
    Position,
    Scalars,
    Stored,
    flat,
    positions,
    reads_of,
)
from jax_ops._codegen.builder import Builder
from jax_ops._codegen.graph import Axis, Graph, Node, Shape, Var
from jax_ops._codegen.ir import Buffer, Index, Value

SMALL = 16  # The most elements that are held in registers.
UNROLLED = 256  # The most that a loop may cost to be written out.
SHORTEST_ROW = 8  # That gets the lanes of a vector.
_RECOMPUTED = 4  # The most that an element may cost to be computed by each of its readers.
_DEEPEST = 100  # Bounds the recursion through lazy arrays.

Rule = Callable[["Scope", Node], Sequence[Array]]


class Scope:
    """With `rows`, the elements along an array's last axis may take the lanes of a vector."""

    def __init__(
        self, b: Builder, rule_for: Callable[[str], Rule], rows: bool, parent: "Scope | None" = None
    ) -> None:
        self.b, self.rows, self._rule_for, self._parent = b, rows, rule_for, parent
        self._arrays: dict[Var, Array] = {}  # Those that are still to be read.
        self._uses: Counter[Var] = Counter()
        self._owned: set[Buffer] = set()  # No array of another scope reads these.

    def inner(self, owned: Sequence[Array | None] = ()) -> "Scope":
        """A scope for a body, which may overwrite the `owned` arrays."""
        scope = Scope(self.b, self._rule_for, self.rows, self)
        scope._owned = {array.buffer for array in owned if isinstance(array, Stored)}
        return scope

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        self._uses = Counter(graph.uses())
        self.define(graph.inputs, inputs)
        for node in graph.nodes:
            self.b.line = node.line
            results = self._rule_for(node.op)(self, node)
            self._uses.subtract(node.reads)
            for var in node.reads:
                if not self._uses[var]:
                    self._arrays.pop(var, None)
            self.define(node.outputs, results)
        return [self[var] for var in graph.outputs]

    def define(self, variables: Sequence[Var], arrays: Sequence[Array]) -> None:
        for var, array in zip(variables, arrays, strict=True):
            if uses := self._uses[var]:
                is_dear = array.cost > (_RECOMPUTED if uses > 1 else _DEEPEST)
                self._arrays[var] = self.settle(array) if is_dear else self._if_small(array)

    def bind(self, var: Var, array: Array) -> None:
        """Makes a variable of an outer scope stand for another array here."""
        self._arrays[var] = array

    def __getitem__(self, var: Var) -> Array:
        if var in self._arrays or self._parent is None:
            return self._arrays[var]
        return self._parent[var]

    def cheap(self, var: Var) -> Array:
        """The array, in a form whose elements can be read many times."""
        if self[var].cost > 1:
            self._arrays[var] = self.settle(self[var])
        return self[var]

    def is_small(self, shape: Shape) -> bool:
        return prod(shape) <= SMALL and self.lanes_axis(shape) is None

    def lanes_axis(self, shape: Shape) -> int | None:
        axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
        is_row = self.rows and axis is not None and shape[axis] >= SHORTEST_ROW and 0 not in shape
        return axis if is_row else None

    def _if_small(self, array: Array) -> Array:
        return self.scalars(array) if self.is_small(array.shape) else array

    def settle(self, array: Array) -> Array:
        """The array, computed here and now."""
        return self.scalars(array) if self.is_small(array.shape) else self.copy(array)

    def scalars(self, array: Array) -> Scalars:
        if isinstance(array, Scalars):
            return array
        if array.size > 1 and array.size * array.cost > 2 * UNROLLED:
            array = self.copy(array)
        values = [array.at(position) for position in positions(array.shape)]
        return Scalars(self.b, array.shape, array.dtype, values)

    def allocate(self, shape: Shape, dtype: np.dtype) -> Stored:
        buffer = self.b.buffer(dtype, prod(shape))
        self._owned.add(buffer)
        return Stored(self.b, buffer, shape)

    def copy(self, array: Array) -> Stored:
        target = self.allocate(array.shape, array.dtype)
        self.write(target, array)
        return target

    def write(self, target: Stored, array: Array) -> None:
        self.each(array.shape, array.cost + 1, lambda at: target.put(at, array.at(at)))

    def take(self, var: Var, node: Node) -> Stored:
        """The array in a buffer that the node may overwrite: its own, if nothing needs that later.

        The node must read its other inputs only after this.
        """
        array = self[var]
        is_last = self._uses[var] == 1 == node.reads.count(var)
        if isinstance(array, Stored) and array.is_whole and array.buffer in self._owned and is_last:
            readers = [
                v for v, a in self._arrays.items() if v is not var and array.buffer in a.reads
            ]
            if sum(reader.size for reader in readers) < array.size:
                for reader in readers:
                    self._arrays[reader] = self.copy(self._arrays[reader])
                return array
        if is_last and (buffer := self._spent(var)):
            target = Stored(self.b, buffer, array.shape)
            self.write(target, array)
            return target
        return self.copy(array)

    def _spent(self, var: Var) -> Buffer | None:
        """A buffer that only this array still reads, each element at its own place."""
        array = self[var]
        others = {b for v, other in self._arrays.items() if v is not var for b in other.reads}
        for buffer, in_place in array.reads.items():
            fits = (buffer.size, buffer.dtype) == (array.size, array.dtype)
            if in_place and fits and buffer in self._owned and buffer not in others:
                return buffer
        return None

    def each(
        self,
        shape: Shape,
        cost: int,
        visit: Callable[[Position], None],
        ordered: int = 0,
        vectors: bool = True,
    ) -> None:
        """Visits every position. Those that differ on the first `ordered` axes stay in order."""
        lanes = self.lanes_axis((1,) * ordered + shape[ordered:]) if vectors else None

        def nest(position: Position) -> None:
            axis = len(position)
            if axis == len(shape):
                return visit(position)

            def step(index: Index, _: list[Value]) -> list[Value]:
                nest((*position, index))
                return []

            is_short = max(shape[axis:]) <= SMALL and prod(shape[axis:]) * cost <= UNROLLED
            if shape[axis] == 1 or (lanes is None and is_short):
                for index in range(shape[axis]):
                    step(index, [])
            else:
                folds: list[str] | None = [] if axis == lanes else None
                self.b.loop(shape[axis], [], step, folds=folds, is_parallel=axis >= ordered)

        if 0 not in shape:
            nest(())

    def view(
        self, array: Array, shape: Shape, axes: Sequence[Axis], starts: Position | None = None
    ) -> Array:
        """Reads an array at other positions. `starts` replaces those of the axes."""
        first: Position = tuple(axis.start for axis in axes) if starts is None else starts
        if isinstance(array, Stored):
            return self.part(array, shape, axes, first)

        def element(position: Position) -> Value:
            steps = (0 if a.source is None else position[a.source] * a.step for a in axes)
            return array.at(tuple(start + step for start, step in zip(first, steps)))

        return Lazy(self.b, shape, array.dtype, element, array.cost, reads_of(array))

    def part(self, array: Stored, shape: Shape, axes: Sequence[Axis], starts: Position) -> Stored:
        strides = [0] * len(shape)
        for axis, stride in zip(axes, array.strides):
            if axis.source is not None:
                strides[axis.source] += axis.step * stride
        start = array.start + flat(starts, array.strides)
        return Stored(self.b, array.buffer, shape, tuple(strides), start)
