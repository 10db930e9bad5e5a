"""Lowers the operations that make arrays, or move their elements."""

from collections.abc import Sequence
from math import prod

from jax_ops._base import _dtypes
from jax_ops._codegen.arrays import (
    Array,
    Lazy,
    Position,
    Scalars,
    Stored,
    flat,
    reads_of,
    row_major,
)
from jax_ops._codegen.elementwise import convert
from jax_ops._codegen.graph import Axis, Node, Shape
from jax_ops._codegen.ir import Value
from jax_ops._codegen.scope import Rule, Scope


def constant(scope: Scope, node: Node) -> Sequence[Array]:
    (out,) = node.outputs
    values = [scope.b.constant(x, _dtypes.compute(out.dtype)) for x in node.params["value"].flat]
    return [Scalars(scope.b, out.shape, out.dtype, values)]


def empty(scope: Scope, node: Node) -> Sequence[Array]:
    (out,) = node.outputs
    if not scope.is_small(out.shape):
        return [scope.allocate(out.shape, out.dtype)]
    zero = scope.b.constant(0, _dtypes.compute(out.dtype))
    return [Scalars(scope.b, out.shape, out.dtype, [zero] * out.size)]


def iota(scope: Scope, node: Node) -> Sequence[Array]:
    (out,), b = node.outputs, scope.b

    def element(position: Position) -> Value:
        return convert(b, b.value(position[node.params["axis"]]), out.dtype)

    return [Lazy(b, out.shape, out.dtype, element, 1, {})]


def view(scope: Scope, node: Node) -> Sequence[Array]:
    (x,), (out,) = node.inputs, node.outputs
    array = scope.cheap(x) if out.size > x.size else scope[x]
    return [scope.view(array, out.shape, node.params["axes"])]


def reshape(scope: Scope, node: Node) -> Sequence[Array]:
    array, shape = scope[node.inputs[0]], node.outputs[0].shape
    if isinstance(array, Scalars):
        return [Scalars(scope.b, shape, array.dtype, array.values)]
    if not (isinstance(array, Stored) and array.is_dense):
        if groups := _split_axes(array.shape, shape):

            def element(position: Position, source: Array = array) -> Value:
                return source.at(tuple(flat(position[g], row_major(shape[g])) for g in groups))

            reads = reads_of(array, in_place=True)
            return [Lazy(scope.b, shape, array.dtype, element, array.cost, reads)]
        # Joining axes would take a division for each element.
        array = scope.copy(array)
    return [Stored(scope.b, array.buffer, shape, start=array.start)]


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


def concatenate(scope: Scope, node: Node) -> Sequence[Array]:
    (out,), axis = node.outputs, node.params["axis"]
    target = scope.allocate(out.shape, out.dtype)
    axes, starts = [Axis(k) for k in range(len(out.shape))], [0] * len(out.shape)
    for var in node.inputs:
        scope.write(scope.part(target, var.shape, axes, tuple(starts)), scope[var])
        starts[axis] += var.shape[axis]
    return [target]


def pad(scope: Scope, node: Node) -> Sequence[Array]:
    (x, fill), (out,) = node.inputs, node.outputs
    low, steps = node.params["low"], node.params["step"]
    target, value = scope.allocate(out.shape, out.dtype), scope[fill].at(())
    axes = [Axis(k) for k in range(len(out.shape))]

    def fill_box(shape: Shape, starts: Shape) -> None:
        box = scope.part(target, shape, axes, starts)
        scope.each(shape, 1, lambda position: box.put(position, value))

    if max(steps, default=1) > 1 or x.size == 0:
        fill_box(out.shape, (0,) * len(low))
    else:
        for k, size in enumerate(out.shape):
            for start, end in ((0, low[k]), (low[k] + x.shape[k], size)):
                rest = out.shape[k + 1 :]
                fill_box((*x.shape[:k], end - start, *rest), (*low[:k], start, *[0] * len(rest)))
    spaced = [Axis(k, step=step) for k, step in enumerate(steps)]
    scope.write(scope.part(target, x.shape, spaced, low), scope[x])
    return [target]


RULES: dict[str, Rule] = {
    rule.__name__: rule for rule in (constant, empty, iota, view, reshape, concatenate, pad)
}
