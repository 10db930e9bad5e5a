"""Recognises the ways to take one element of each row by an integer label."""

import math
from collections.abc import Set
from typing import Literal, NamedTuple

import numpy as np

from jax_ops.graph import Node
from jax_ops.graph._default import layout
from jax_ops.graph._default.layout import AxisView, Labels


class Pick(NamedTuple):
    labels: AxisView
    # What a label that is no class gives: NaN, 0, or the nearest class. "clip" passes a gradient
    # to that class, and "nearest", which is what indexing does, passes none.
    outside: Literal["nan", "zero", "clip", "nearest"]


_MODES: dict[str, Literal["nan", "clip", "nearest"]] = {
    "FILL_OR_DROP": "nan",
    "CLIP": "clip",
    "PROMISE_IN_BOUNDS": "nearest",
}


def gathered(node: Node, labels: Labels, row: Set[int]) -> tuple[Pick, Labels] | None:
    """The pick that a gather makes, and the labels of its result."""
    numbers, index = node.params["dimension_numbers"], node.inputs[1]
    if len(row) != 1 or any(size != 1 for size in node.params["slice_sizes"]):
        return None
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims)
    along = {place: labels[axis] for place, axis in pairs}
    indexed = [labels[axis] for axis in numbers.start_index_map]
    joined = index.node
    # logits[arange(n), labels] spells its batch axis out as a first column of indices.
    if len(indexed) == len(index.shape) == 2 and joined and joined.op == "concatenate":
        rows = np.arange(node.inputs[0].shape[numbers.start_index_map[0]])[:, None]
        column = joined.inputs[0].constant
        if column is None or not np.array_equal(column, rows):
            return None
        index, along, indexed = joined.inputs[1], {0: indexed[0]}, indexed[1:]
    found = layout.view(index, [along.get(axis) for axis in range(len(index.shape))])
    covers = math.prod(found.sizes.values()) == math.prod(index.shape)
    if indexed != list(row) or not covers or {*found.named, *row} != set(labels) - {None}:
        return None
    outside = _MODES.get(node.params["mode"].name)
    if not outside or (outside == "nan" and not math.isnan(node.params["fill_value"])):
        return None
    batch = iter(found.labels)
    axes = range(len(node.outputs[0].shape))
    result = tuple(None if axis in numbers.offset_dims else next(batch) for axis in axes)
    return Pick(layout.peel(found), outside), result


def one_hot(at: AxisView, row: Set[int]) -> Pick | None:
    """The pick that summing a product with this array makes."""
    cast = at.value.node
    if len(row) != 1 or not cast or cast.op != "convert_element_type":
        return None
    at = layout.peel(AxisView(cast.inputs[0], at.labels))
    if not at.value.node or at.value.node.op != "eq":
        return None
    sides = [layout.peel(layout.view(value, at.labels)) for value in at.value.node.inputs]
    for index, classes in (sides, sides[::-1]):
        counts = classes.value.constant if classes.named == list(row) else None
        if counts is None or index.value.dtype.kind not in "iu" or not row.isdisjoint(index.named):
            continue
        if np.array_equal(counts.ravel(), np.arange(counts.size)):
            return Pick(index, "zero")
    return None
