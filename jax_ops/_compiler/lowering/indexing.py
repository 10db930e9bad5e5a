"""Lowers reads and writes at positions that only the running kernel knows."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import (
    Array,
    Lazy,
    Position,
    Scalars,
    Stored,
    positions,
    reads_of,
)
from jax_ops._compiler.lowering.elementwise import combine, rounded
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.lowering.visits import Visit
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Index, Register
from jax_ops._compiler.tensor.flow import Instruction, Reading, Shape, Tensor, Window

_INDEXING_COST = 6  # The operations that clamp an index and test it.

Locate = Callable[[Position], tuple[Position, Register]]


def _clamp(b: Builder, start: Register, last: int) -> tuple[Index, Register]:
    """A start moved into [0, last], and whether it was there already."""
    if (known := b.bounds(b.index(start)) if start.dtype == INDEX else None) and 0 <= known[
        0
    ] <= known[1] <= last:
        return b.index(start), b.constant(True, BOOL)
    clamped = b.constant(0, start.dtype)
    if last > 0:
        bound = b.constant(min(last, np.iinfo(start.dtype).max), start.dtype)
        clamped = b.op("min", b.op("max", start, clamped), bound)
    return b.index(b.op("convert", clamped, dtype=INDEX)), b.op("eq", clamped, start)


def _starts(scope: Scope, starts: Sequence[Tensor], whole: Shape, sizes: Shape) -> Position:
    rows = zip(starts, whole, sizes)
    return tuple(_clamp(scope.b, scope[start].at(()), n - size)[0] for start, n, size in rows)


def slice_at(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (x, *starts), shape = instruction.inputs, instruction.outputs[0].shape
    axes = [Reading(k) for k in range(len(shape))]
    return [scope.view(scope[x], shape, axes, _starts(scope, starts, x.shape, shape))]


def _locate(
    b: Builder, window: Window, whole: Shape, indices: Array, position: Position
) -> tuple[Position, Register]:
    """The place in the array of an element of `values`, and whether its window is in bounds."""
    batch = tuple(index for axis, index in enumerate(position) if axis not in window.offsets)
    place = [0 if axis is None else position[axis] for axis in window.offsets]
    inside = b.constant(True, BOOL)
    for k, axis in enumerate(window.indexed):
        start, fits = _clamp(b, indices.at((*batch, k)), whole[axis] - window.sizes[axis])
        place[axis] = place[axis] + start
        inside = inside if window.clamps else b.op("and", inside, fits)
    for axis, source in window.batched:
        place[axis] = batch[source]
    return tuple(place), inside


def _strided(window: Window, array: Array, indices: Array, rank: int) -> Shape:
    """For reaching the array along each axis of `values`."""
    along_indices = iter(indices.strided)
    return tuple(
        array.strided[window.offsets.index(axis)]
        if axis in window.offsets
        else 1 + next(along_indices)
        for axis in range(rank)
    )


def gather(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (x, where, fill), (y,), window = (
        instruction.inputs,
        instruction.outputs,
        instruction.params["window"],
    )
    array = scope.cheap(x) if y.size > x.size else scope[x]
    indices = scope.cheap(where) if y.size > where.size else scope[where]
    outside = scope[fill].at(())
    is_row = len(x.shape) == 1 and x.size > 2 and x.dtype.itemsize >= 4
    if isinstance(array, Scalars) and is_row and scope.is_table(x):
        array = array.table()  # One permutation, in place of a select for each element.

    def element(position: Position) -> Register:
        if x.size == 0:
            return outside
        place, inside = _locate(scope.b, window, x.shape, indices, position)
        return scope.b.op("select", inside, array.at(place), outside)

    cost, strided = (
        array.cost + indices.cost + _INDEXING_COST,
        _strided(window, array, indices, len(y.shape)),
    )
    return [Lazy(scope.b, y.shape, y.dtype, element, cost, reads_of(array, indices), strided)]


def _places(scope: Scope, instruction: Instruction) -> tuple[Array, Locate, int]:
    """What an update writes, where each element goes, and how many first axes must stay in
    order."""
    x, b = instruction.inputs[0], scope.b
    if window := instruction.params.get("window"):
        indices, updates = scope.cheap(instruction.inputs[1]), scope[instruction.inputs[2]]
        # Two index vectors may name one element, so they cannot share a vector.
        axes = range(len(updates.shape))
        ordered = max(
            (a + 1 for a in axes if instruction.bodies or a not in window.offsets), default=0
        )
        return updates, lambda position: _locate(b, window, x.shape, indices, position), ordered
    updates, always = scope.in_pieces(instruction.inputs[1]), b.constant(True, BOOL)
    starts = _starts(scope, instruction.inputs[2:], x.shape, updates.shape) or (0,) * len(x.shape)
    return updates, lambda at: (tuple(start + index for start, index in zip(starts, at)), always), 0


def _visit(
    scope: Scope, instruction: Instruction, target: Stored, updates: Array, ordered: int
) -> Visit:
    shape, cost, window = (
        updates.shape,
        updates.cost + _INDEXING_COST,
        instruction.params.get("window"),
    )
    strided = list(updates.strided)
    for own, axis in enumerate(window.offsets if window else range(len(shape))):
        if axis is not None:
            strided[axis] += target.strided[own]
    free = (1,) * ordered + shape[ordered:]
    lanes = scope.lanes_axis(free, updates.dtype, cost, tuple(strided))
    return Visit(shape, cost, lanes, ordered, updates.cuts)


def update(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    x, name, b = instruction.inputs[0], instruction.params["combine"], scope.b
    count = instruction.inputs[2 if instruction.kind == "scatter" else 1].size
    target: Scalars | Stored
    if scope.is_small(x.shape) and count <= thresholds.IN_REGISTERS:
        target = Scalars(b, x.shape, x.dtype, list(scope.scalars(scope[x]).values))
    else:
        target = scope.take(x, instruction)
    updates, locate, ordered = _places(scope, instruction)

    def visit(position: Position) -> None:
        place, inside = locate(position)
        old, new = target.at(place), updates.at(position)
        if instruction.bodies:
            pair = [Scalars(b, (), x.dtype, [value]) for value in (old, new)]
            new = scope.inner().run(instruction.bodies[0], pair)[0].at(())
        elif name:
            new = combine(b, name, old, new)
        target.put(place, b.op("select", inside, rounded(b, new, x.dtype), old))

    if target.size and isinstance(target, Scalars):
        for position in positions(updates.shape):
            visit(position)
    elif target.size and isinstance(target, Stored):
        _visit(scope, instruction, target, updates, ordered).each(b, visit)
    return [target]


def add_into(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    sink, b = scope.sinks[instruction.inputs[0]], scope.b
    updates, locate, ordered = _places(scope, instruction)

    def visit(position: Position) -> None:
        place, inside = locate(position)
        value = updates.at(position)
        sink.add(place, b.op("select", inside, value, b.constant(0, value.dtype)))

    if sink.size:
        _visit(scope, instruction, sink, updates, ordered).each(b, visit)
    return []


RULES: dict[str, Rule] = {
    "add_into": add_into,
    "gather": gather,
    "scatter": update,
    "slice_at": slice_at,
    "update_at": update,
}
