"""Follows axes by label through transposes, broadcasts and casts, so that patterns ignore those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_ops.graph import Node, Value

# One for each axis. None marks an axis of size 1, or one along which nothing varies.
Labels = tuple[int | None, ...]


class AxisView(NamedTuple):
    """A value, with a label for what each of its axes means."""

    value: Value
    labels: Labels
    reshaped: tuple[int, ...] | None = None  # The shape that is labelled, if not the value's own.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape if self.reshaped is None else self.reshaped

    @property
    def named(self) -> list[int]:
        return [label for label in self.labels if label is not None]

    @property
    def sizes(self) -> dict[int, int]:
        return {k: n for k, n in zip(self.labels, self.shape) if k is not None}


def own_axes(value: Value) -> AxisView:
    return view(value, range(len(value.shape)))


def view(value: Value, labels: Sequence[int | None]) -> AxisView:
    """Also views an operand of an elementwise node, given its result's labels."""
    return AxisView(value, tuple(k if n != 1 else None for k, n in zip(labels, value.shape)))


def size(value: Value) -> int:
    return math.prod(value.shape)


def is_float(value: Value) -> bool:
    return value.dtype in _MANTISSAS


def precision(value: Value) -> int:
    return _MANTISSAS[value.dtype]


_MANTISSAS = {
    jnp.dtype(name): int(jnp.finfo(name).nmant)
    for name in ("float16", "bfloat16", "float32", "float64")
}


def is_cast(node: Node) -> bool:
    return node.op == "convert_element_type" and all(map(is_float, (*node.inputs, *node.outputs)))


def is_widening(node: Node) -> bool:
    """Neither half type holds all values of the other."""
    if not is_cast(node):
        return False
    old, new = node.inputs[0].dtype, node.outputs[0].dtype
    return old == new or old.itemsize < new.itemsize


def sources(node: Node) -> Labels | None:
    """For a node that only moves elements, the operand's axis behind each axis of its result."""
    if node.op not in _MOVES:
        return None
    old, new = node.inputs[0].shape, node.outputs[0].shape
    found: Sequence[int | None]
    if node.op == "transpose":
        found = node.params["permutation"]
    elif node.op == "broadcast_in_dim":
        places = {int(place): k for k, place in enumerate(node.params["broadcast_dimensions"])}
        found = [places.get(axis) for axis in range(len(new))]
    elif [n for n in old if n != 1] == [n for n in new if n != 1] and _keeps_order(node):
        axes = iter(k for k, n in enumerate(old) if n != 1)
        found = [next(axes) if n != 1 else None for n in new]
    else:
        return None
    return tuple(None if k is None or old[k] == 1 else int(k) for k in found)


_MOVES = {"transpose", "broadcast_in_dim", "reshape", "squeeze", "copy", "slice", "gather"}


def _keeps_order(node: Node) -> bool:
    if node.op != "gather":
        return node.params.get("dimensions") is None or node.op == "squeeze"
    # Taking index 0 of an axis of size 1 is how optax squeezes it.
    array, index = node.inputs
    return node.params["slice_sizes"] == array.shape and scalar(index) == 0


def moved(labels: Labels, axes: Labels) -> Labels:
    return tuple(None if k is None else labels[k] for k in axes)


def step_back(at: AxisView) -> AxisView | None:
    """The view of the operand, if the value comes from a move."""
    node = at.value.node
    if node is None or (axes := sources(node)) is None:
        return None
    labels = dict(zip(axes, at.labels))
    return AxisView(node.inputs[0], tuple(labels.get(k) for k in range(len(node.inputs[0].shape))))


def step_on(at: AxisView) -> AxisView | None:
    """The view of the result, if all that reads the value is a move that copies no element."""
    if len(users := at.value.users) != 1 or (axes := sources(node := users[0])) is None:
        return None
    same = node.inputs[0] is at.value and size(node.outputs[0]) == size(at.value)
    return AxisView(node.outputs[0], moved(at.labels, axes)) if same else None


def peel(at: AxisView, rounding: bool = False) -> AxisView:
    """Goes back through moves and exact casts, and with `rounding` through all casts of floats."""
    while node := at.value.node:
        if is_cast(node) if rounding else is_widening(node):
            at = AxisView(node.inputs[0], at.labels)
        elif earlier := step_back(at):
            at = earlier
        else:
            break
    return at


def unrepeated(at: AxisView) -> tuple[AxisView, int, int] | None:
    """The array behind a `jnp.repeat`, the label that it repeats along, and how many times.

    A repeat is a broadcast along a new axis, and a reshape that merges that into the axis before.
    """
    node = at.value.node
    if not node or node.op != "reshape" or node.params["dimensions"] is not None:
        return None
    old = own_axes(node.inputs[0])
    varying, sizes = peel(old).named, old.sizes
    copied = [axis for axis in old.named if axis not in varying]
    if len(copied) != 1 or not (place := old.named.index(copied[0])):
        return None
    kept = [axis for axis in old.named if axis in varying]
    merged, times = [sizes[axis] for axis in kept], sizes[copied[0]]
    merged[place - 1] *= times
    if merged != list(at.sizes.values()):
        return None
    labels = dict(zip(kept, at.named))
    source = peel(AxisView(old.value, tuple(labels.get(axis) for axis in range(len(old.shape)))))
    return source, at.named[place - 1], times


def split(at: AxisView, label: int, minor: int, size: int) -> AxisView:
    """Views an axis as two, of which the second is labelled `minor` and has this size."""
    if label not in at.labels:
        return at
    k, labels, shape = at.labels.index(label), list(at.labels), list(at.shape)
    labels[k : k + 1], shape[k : k + 1] = (label, minor), (shape[k] // size, size)
    return AxisView(at.value, tuple(labels), tuple(shape))


def as_shaped(at: AxisView, value: Value) -> AxisView | None:
    """The labels on a value that is a reshape of it, if the two differ only in axes of size 1."""
    if list(at.sizes.values()) != [n for n in value.shape if n != 1]:
        return None
    labels = iter(at.named)
    return AxisView(value, tuple(None if n == 1 else next(labels) for n in value.shape))


def uncast(value: Value) -> Value:
    while value.node and is_widening(value.node):
        value = value.node.inputs[0]
    return value


def scalar(value: Value) -> float | None:
    """The number that a constant has everywhere, if it is a broadcast of one."""
    if not value.is_constant or value.dtype.kind == "c":
        return None
    source = peel(own_axes(value))
    while source.value.node and source.value.node.op == "pvary":
        source = peel(own_axes(source.value.node.inputs[0]))
    array = None if source.named else source.value.constant
    return None if array is None else float(array.reshape(()))
