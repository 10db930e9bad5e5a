"""Lowers reads and writes at positions that only the running kernel knows."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_ops._codegen.arrays import Array, Lazy, Position, Scalars, Stored, positions, reads_of
from jax_ops._codegen.builder import Builder
from jax_ops._codegen.elementwise import combine
from jax_ops._codegen.graph import Axis, Node, Shape, Window
from jax_ops._codegen.ir import BOOL, INDEX, Index, Value
from jax_ops._codegen.scope import SMALL, Rule, Scope

_INDEXING_COST = 6


def _clamp(b: Builder, start: Value, last: int) -> tuple[Index, Value]:
    """A start moved into [0, last], and whether it was there already."""
    clamped = b.constant(0, start.dtype)
    if last > 0:
        bound = b.constant(min(last, np.iinfo(start.dtype).max), start.dtype)
        clamped = b.op("min", b.op("max", start, clamped), bound)
    return b.index(b.op("convert", clamped, dtype=INDEX)), b.op("eq", clamped, start)


def _starts(scope: Scope, node: Node, sizes: Shape) -> Position:
    whole = node.inputs[0].shape
    starts = [scope[var].at(()) for var in node.inputs[len(node.inputs) - len(whole) :]]
    return tuple(_clamp(scope.b, s, n - size)[0] for s, n, size in zip(starts, whole, sizes))


def slice_at(scope: Scope, node: Node) -> Sequence[Array]:
    shape = node.outputs[0].shape
    axes = [Axis(k) for k in range(len(shape))]
    return [scope.view(scope[node.inputs[0]], shape, axes, _starts(scope, node, shape))]


def _locate(
    b: Builder, window: Window, whole: Shape, indices: Array, position: Position
) -> tuple[Position, Value]:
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


def gather(scope: Scope, node: Node) -> Sequence[Array]:
    (x, where, fill), (out,) = node.inputs, node.outputs
    array = scope.cheap(x) if out.size > x.size else scope[x]
    indices = scope.cheap(where) if out.size > where.size else scope[where]
    outside = scope[fill].at(())

    def element(position: Position) -> Value:
        if x.size == 0:
            return outside
        place, inside = _locate(scope.b, node.params["window"], x.shape, indices, position)
        return scope.b.op("select", inside, array.at(place), outside)

    cost = array.cost + indices.cost + _INDEXING_COST
    return [Lazy(scope.b, out.shape, out.dtype, element, cost, reads_of(array, indices))]


def _target(scope: Scope, node: Node, updates: int) -> Scalars | Stored:
    x = node.inputs[0]
    if scope.is_small(x.shape) and updates <= SMALL:
        return Scalars(scope.b, x.shape, x.dtype, list(scope.scalars(scope[x]).values))
    return scope.take(x, node)


def _update(
    scope: Scope,
    node: Node,
    target: Scalars | Stored,
    updates: Array,
    locate: Callable[[Position], tuple[Position, Value]],
    ordered: int,
) -> Sequence[Array]:
    b, name = scope.b, node.params["combine"]

    def visit(position: Position) -> None:
        place, inside = locate(position)
        old, new = target.at(place), updates.at(position)
        if node.bodies:
            pair = [Scalars(b, (), target.dtype, [value]) for value in (old, new)]
            new = scope.inner().run(node.bodies[0], pair)[0].at(())
        elif name:
            new = combine(b, name, old, new)
        target.put(place, b.op("select", inside, new, old))

    if target.size and isinstance(target, Scalars):
        for position in positions(updates.shape):
            visit(position)
    elif target.size:
        scope.each(updates.shape, updates.cost + _INDEXING_COST, visit, ordered)
    return [target]


def update_at(scope: Scope, node: Node) -> Sequence[Array]:
    target = _target(scope, node, node.inputs[1].size)
    updates = scope[node.inputs[1]]
    starts, always = _starts(scope, node, updates.shape), scope.b.constant(True, BOOL)

    def locate(position: Position) -> tuple[Position, Value]:
        return tuple(start + index for start, index in zip(starts, position)), always

    return _update(scope, node, target, updates, locate, ordered=0)


def scatter(scope: Scope, node: Node) -> Sequence[Array]:
    x, where, values = node.inputs
    target, window = _target(scope, node, values.size), node.params["window"]
    indices = scope.cheap(where)

    def locate(position: Position) -> tuple[Position, Value]:
        return _locate(scope.b, window, x.shape, indices, position)

    # Two index vectors may name one element, so they cannot share a vector.
    axes = range(len(values.shape))
    ordered = max((a + 1 for a in axes if node.bodies or a not in window.offsets), default=0)
    return _update(scope, node, target, scope[values], locate, ordered)


RULES: dict[str, Rule] = {rule.__name__: rule for rule in (slice_at, gather, update_at, scatter)}
