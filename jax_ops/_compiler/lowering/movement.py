"""Lowers the instructions that make arrays, or move their elements."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import prod

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import (
    Array,
    Lazy,
    Position,
    Scalars,
    Stored,
    cuts_of,
    flat,
    reads_of,
    strided_of,
    strides_for,
)
from jax_ops._compiler.lowering.elementwise import convert
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.scalar.ir import Register
from jax_ops._compiler.tensor.flow import Instruction, Reading, Shape, Tensor


def constant(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (y,), numbers = instruction.outputs, instruction.params["value"].flat
    values = [scope.b.constant(number, _dtypes.compute(y.dtype)) for number in numbers]
    return [Scalars(scope.b, y.shape, y.dtype, values)]


def empty(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (y,) = instruction.outputs
    if not scope.is_small(y.shape):
        return [scope.allocate_for(y)]
    zero = scope.b.constant(0, _dtypes.compute(y.dtype))
    return [Scalars(scope.b, y.shape, y.dtype, [zero] * y.size)]


def iota(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (y,), b = instruction.outputs, scope.b

    def element(position: Position) -> Register:
        return convert(b, b.value(position[instruction.params["axis"]]), y.dtype)

    return [Lazy(b, y.shape, y.dtype, element, 1, {}, (0,) * len(y.shape))]


def view(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (x,), (y,), axes = instruction.inputs, instruction.outputs, instruction.params["axes"]
    sources = [axis.source for axis in axes if axis.source is not None]
    keeps_cuts = all(axis.step == 1 for axis in axes) and len(set(sources)) == len(sources)
    array = scope.cheap(x) if y.size > x.size else scope.in_pieces(x) if keeps_cuts else scope[x]
    # With a copy of the row that it spreads, a step can overwrite the matrix as it reads it.
    if y.size >= thresholds.SHORTEST_ROW * x.size and scope.owns_around(array, y.size):
        array = scope.copy(array)
    return [scope.view(array, y.shape, axes)]


def arrange(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    array, inner = scope[instruction.inputs[0]], instruction.params["inner"]
    if not array.strided[inner]:
        return [array]
    target = (scope.allocate_table if inner else scope.allocate_columns)(array.shape, array.dtype)
    scope.write(target, array)
    return [target]


def reshape(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    array, shape = scope[instruction.inputs[0]], instruction.outputs[0].shape
    if isinstance(array, Scalars):
        return [Scalars(scope.b, shape, array.dtype, array.values)]
    if not (isinstance(array, Stored) and array.is_row_major):
        if groups := _split_axes(array.shape, shape):
            return [_split(scope, array, shape, groups)]
        # Joining axes would take a division for each element.
        array = scope.arranged(array, None)
    return [Stored(scope.b, array.buffer, shape, array.dtype, strides_for(shape), array.start)]


def _split_axes(old: Shape, new: Shape) -> list[slice] | None:
    """For each old axis, the new ones that it is cut into, if the reshape joins none."""
    groups, end = [], 0
    for size in old:
        start = end
        while end < len(new) and prod(new[start:end]) < size:
            end += 1
        if prod(new[start:end]) != size:
            return None
        groups.append(slice(start, end))
    return groups


def _split(scope: Scope, array: Array, shape: Shape, groups: Sequence[slice]) -> Array:
    def element(position: Position) -> Register:
        return array.at(tuple(flat(position[group], strides_for(shape[group])) for group in groups))

    strided = [0] * len(shape)
    for group, own in zip(groups, array.strided):
        strided[group] = [
            own or int(bool(array.reads) and step > 1) for step in strides_for(shape[group])
        ]
    before, after = strides_for(array.shape), strides_for(shape)
    reads = {buffer: after if own == before else None for buffer, own in array.reads.items()}
    return Lazy(scope.b, shape, array.dtype, element, array.cost, reads, tuple(strided))


def concatenate(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    pieces = [scope.in_pieces(x) for x in instruction.inputs]
    return [_joined(scope, pieces, instruction.outputs[0], instruction.params["axis"])]


def _joined(scope: Scope, pieces: Sequence[Array], whole: Tensor, axis: int) -> Array:
    pieces = [piece for piece in pieces if piece.size]
    if len(pieces) == 1:
        return pieces[0]
    starts = list(accumulate((piece.shape[axis] for piece in pieces[:-1]), initial=0))
    is_lazy = whole.size >= thresholds.JOINED_LAZILY and len(pieces) <= thresholds.MOST_PIECES
    if not is_lazy and not scope.is_small(whole.shape):
        strided = strided_of(len(whole.shape), pieces)
        target = scope.allocate_for(whole, scope.lanes_axis(whole.shape, whole.dtype, 1, strided))
        for piece, start in zip(pieces, starts):
            at = tuple(start if k == axis else 0 for k in range(len(whole.shape)))
            scope.write(
                scope.part(target, piece.shape, list(map(Reading, range(len(at)))), at), piece
            )
        return target

    def element(position: Position) -> Register:
        # Its reader keeps to its cuts, so one piece has all that a position can stand for.
        bounds = scope.b.bounds(position[axis])
        assert bounds
        k = bisect_right(starts, bounds[0])
        assert k == bisect_right(starts, bounds[1])
        moved = position[axis] + -starts[k - 1]
        return pieces[k - 1].at((*position[:axis], moved, *position[axis + 1 :]))

    inner = (
        start + cut for piece, start in zip(pieces, starts) for cut in piece.cuts.get(axis, ())
    )
    cuts = {**cuts_of(pieces), axis: frozenset([*starts[1:], *inner])}
    cost = max((piece.cost for piece in pieces), default=0)
    strided = tuple(
        max((piece.strided[k] for piece in pieces), default=0) for k in range(len(whole.shape))
    )
    return Lazy(scope.b, whole.shape, whole.dtype, element, cost, reads_of(*pieces), strided, cuts)


def pad(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (x, fill), (y,) = instruction.inputs, instruction.outputs
    low, steps, b = instruction.params["low"], instruction.params["step"], scope.b
    value = scope[fill].at(())

    def filled(shape: Shape) -> Array:
        return Lazy(b, shape, y.dtype, lambda _: value, 0, {}, (0,) * len(shape))

    if max(steps, default=1) > 1 or x.size == 0:
        target = scope.allocate_for(y)
        scope.write(target, filled(y.shape))
        spaced = [Reading(k, step=step) for k, step in enumerate(steps)]
        scope.write(scope.part(target, x.shape, spaced, low), scope[x])
        return [target]
    array = scope.in_pieces(x)
    for axis in reversed([k for k in range(len(low)) if x.shape[k] < y.shape[k]]):
        sizes = low[axis], y.shape[axis] - low[axis] - x.shape[axis], y.shape[axis]
        before, after, whole = ((*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in sizes)
        array = _joined(scope, [filled(before), array, filled(after)], Tensor(whole, y.dtype), axis)
    return [array]


RULES: dict[str, Rule] = {
    "arrange": arrange,
    "concatenate": concatenate,
    "constant": constant,
    "empty": empty,
    "iota": iota,
    "pad": pad,
    "reshape": reshape,
    "view": view,
}
