"""Puts a kernel into the graph, between the layouts that the graph has and those that it takes."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import layout
from jax_ops.graph._default.layout import AxisView, Labels

# For each axis that a kernel takes, the labels that are merged into it.
Groups = tuple[tuple[int, ...], ...]
# What the kernels do with half types, and what jax.nn's attention asks for.
_ALGORITHMS = {"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}


class NearMiss(Exception):
    """Nodes look like a pattern, but must stay as they are. The text says why."""


def apart(labels: Iterable[int]) -> Groups:
    return tuple((label,) for label in labels)


def arrange(
    array: jax.Array, labels: Labels, groups: Groups, sizes: Mapping[int, int]
) -> jax.Array:
    """An axis has size 1 where the array has none of its labels."""
    named = [label for label in labels if label is not None]
    used = [group if not set(group).isdisjoint(named) else () for group in groups]
    order = [label for group in used for label in group]
    if order != named:
        array = array.reshape([sizes[label] for label in named])
        array = array.transpose([named.index(label) for label in order if label in named])
    if len(order) > len(named):
        array = array.reshape([sizes[label] if label in named else 1 for label in order])
        array = jnp.broadcast_to(array, [sizes[label] for label in order])
    return array.reshape([math.prod(sizes[label] for label in group) for group in used])


@dataclass(frozen=True)
class _Arranged:
    function: Callable[..., jax.Array]
    attrs: tuple[tuple[str, Hashable], ...]
    sizes: tuple[tuple[int, int], ...]
    # None for an absent operand, and no groups for one that is to be passed as it is.
    operands: tuple[tuple[Labels, Groups | None] | None, ...]
    result: tuple[Groups, Labels, tuple[int, ...]]
    shape: tuple[int, ...]
    dtype: DTypeLike

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        sizes, given = dict(self.sizes), iter(arrays)

        def take(labels: Labels, groups: Groups | None) -> jax.Array:
            return next(given) if groups is None else arrange(next(given), labels, groups, sizes)

        operands = [operand and take(*operand) for operand in self.operands]
        y = self.function(*operands, dtype=self.dtype, **dict(self.attrs)).astype(self.dtype)
        groups, labels, shape = self.result
        flat = tuple(label for group in groups for label in group)
        y = arrange(y, flat, tuple(() if k is None else (k,) for k in labels), sizes)
        return (y if y.shape == shape else jnp.broadcast_to(y, shape)).reshape(self.shape)


def fuse(
    graph: Graph,
    name: str,
    function: Callable[..., jax.Array],
    operands: Sequence[tuple[AxisView, Groups | None] | None],
    result: tuple[AxisView, Groups],
    end: Value | None = None,
    **attrs: Hashable,
) -> None:
    """Replaces the result, or `end`, a reshape of it, by `function(*operands, dtype=, **attrs)`."""
    views = [operand[0] for operand in operands if operand]
    target, groups = result
    end = end or target.value
    specs = [value.type.sharding.spec for value in (end, *(at.value for at in views))]
    if any(axis is not None for spec in specs for axis in spec):
        raise NearMiss("an operand is sharded along an explicit mesh axis")
    sizes = {label: size for at in (*views, target) for label, size in at.sizes.items()}
    kernel = _Arranged(
        function,
        tuple(attrs.items()),
        tuple(sorted(sizes.items())),
        tuple(operand and (operand[0].labels, operand[1]) for operand in operands),
        (groups, target.labels, target.shape),
        end.shape,
        end.dtype,
    )
    inputs = [at.value for at in views]
    graph.replace(end, graph.call(kernel, *inputs, name=name, derivative="own", reuse=True))


def is_eligible(value: Value) -> bool:
    return layout.is_float(value) and all(isinstance(n, Integral) and n for n in value.shape)


def check_product(dot: Node) -> None:
    if not all(map(is_eligible, (*dot.inputs, *dot.outputs))):
        raise NearMiss("a product is not of real floats, or is empty")
    asked = dot.params["precision"]
    if all(_ALGORITHMS.get(value.dtype.name) == getattr(asked, "name", "") for value in dot.inputs):
        return
    # A CPU computes in full precision whatever is asked. A GPU's kernels use the default.
    if asked and not (isinstance(asked, tuple) and jax.default_backend() == "cpu"):
        raise NearMiss(f"a product asks for the precision {asked}")


def product_axes(dot: Node) -> list[tuple[int | None, int | None]]:
    """For each axis of a dot_general's result, the axes of the two factors that it comes from."""
    contracted, batch = dot.params["dimension_numbers"]
    left, right = (
        [k for k in range(len(value.shape)) if k not in (*contracted[side], *batch[side])]
        for side, value in enumerate(dot.inputs)
    )
    return [*zip(*batch), *((k, None) for k in left), *((None, k) for k in right)]


def factors(dot: Node, labels: Labels, fresh: int) -> tuple[list[AxisView], list[int]]:
    """Views of both factors, given the result's labels, and the labels of the contracted axes."""
    contracted = dot.params["dimension_numbers"][0]
    views = []
    for side, value in enumerate(dot.inputs):
        found = {pair[side]: label for pair, label in zip(product_axes(dot), labels)}
        found.update((axis, fresh + k) for k, axis in enumerate(contracted[side]))
        views.append(layout.view(value, [found[axis] for axis in range(len(value.shape))]))
    return views, [label for label in views[0].named if label >= fresh]


def sum_operand(node: Node) -> tuple[AxisView, set[int]] | None:
    """What a reduce_sum adds up, behind any moves and casts, and the labels that it sums along."""
    if node.op != "reduce_sum" or not is_eligible(node.inputs[0]):
        return None
    operand = layout.own_axes(node.inputs[0])
    source = layout.peel(operand, rounding=True)
    row = {k for k in node.params["axes"] if k in operand.labels}
    return (source, row) if row and row.issubset(source.named) else None


def unshifted(at: AxisView, row: set[int]) -> AxisView | None:
    """The `x` of `x - s`, where `s` is one number a row."""
    node = at.value.node
    if not node or node.op != "sub" or node.inputs[0].shape != at.value.shape:
        return None
    shift = layout.peel(layout.view(node.inputs[1], at.labels))
    return AxisView(node.inputs[0], at.labels) if row.isdisjoint(shift.named) else None


def row_axes(at: AxisView, row: set[int]) -> list[int]:
    return [axis for axis, label in enumerate(at.labels) if label in row]


def last_axes(x: AxisView, row: Iterable[int]) -> Groups:
    """The layout of a row kernel. Moving other axes to the end would cost more than it saves."""
    axes = tuple(sorted(row))
    if tuple(x.named[-len(axes) :]) != axes:
        raise NearMiss(f"it runs along the axes {axes} of {x.value}, and not along the last")
    return (*apart(x.named[: -len(axes)]), axes)
