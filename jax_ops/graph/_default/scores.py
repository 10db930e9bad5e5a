"""Reads attention's scores back to the product of queries and keys: scale, cap, bias, masks."""

import math
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jax_ops.graph import Node, Value
from jax_ops.graph._default import layout
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.layout import AxisView

# A score this low has no weight beside any that a model gives, and absorbs what is added to it.
_HIDDEN = -1e9
_MOST_STEPS = 32
GROUP = 99  # The label of the query heads that share a key head. Higher ones are contracted.
_FARTHEST = 8  # Steps of arithmetic from the scores to their product.


@dataclass
class Scores:
    """`where(all masks, scale * product + sum of biases, fill)`.

    With a `cap`, the first term s is `cap * tanh(s / cap)` instead.
    """

    product: AxisView
    scale: float = 1.0
    biases: list[tuple[AxisView, float]] = field(default_factory=list)  # Each with its factor.
    # Each with the value that shows.
    masks: list[tuple[AxisView, bool]] = field(default_factory=list)
    fill: float | None = None
    cap: float | None = None
    # If the product has two axes for the scores' one of heads: its label, and the size of a group.
    grouped: tuple[int, int] | None = None


def read(x: AxisView, row: int) -> Scores | None:
    """None if no product is behind x."""
    if not _reaches_product(x.value, _FARTHEST):
        return None
    scores, size = Scores(x), layout.size(x.value)
    for _ in range(_MOST_STEPS):
        scores.product = at = layout.peel(scores.product, rounding=True)
        node = at.value.node
        if not node or set(at.named) - {GROUP} != set(x.named) or layout.size(at.value) != size:
            raise NearMiss("the product does not have all the axes of the scores")
        if node.op == "dot_general":
            return scores
        if scaled := unscale(at):
            scores.product, scores.scale = scaled[0], scores.scale * scaled[1]
        elif scores.grouped:
            raise NearMiss(f"{node.op} comes between the product and the merging of its heads")
        elif node.op == "reshape" and node.params["dimensions"] is None:
            _read_groups(scores, node, row)
        elif scores.cap:
            raise NearMiss(f"{node.op} comes between the product and the cap on the scores")
        elif node.op == "tanh" and 1e-6 < scores.scale < 1e6:
            scores.product, scores.cap = AxisView(node.inputs[0], at.labels), scores.scale
        elif node.op in ("add", "sub"):
            _read_bias(scores, node)
        elif node.op == "select_n" and node.inputs[0].dtype == bool:
            _read_mask(scores, node, row)
        else:
            raise NearMiss(f"{node.op} comes between the product and the softmax")
    return None


def _reaches_product(value: Value, depth: int) -> int:
    """How near a product of this size is, which is 0 if there is none within `depth` steps."""
    source = layout.peel(layout.own_axes(value), rounding=True).value
    node = source.node
    if not node or not depth or layout.size(source) != layout.size(value):
        return 0
    if node.op == "dot_general":
        return depth
    inputs = [v for v in node.inputs if layout.size(v) == layout.size(value)]
    return max((_reaches_product(v, depth - 1) for v in inputs if layout.is_float(v)), default=0)


def unscale(at: AxisView) -> tuple[AxisView, float] | None:
    """The operand and the factor, if the value is a positive constant multiple of another."""
    node = at.value.node
    if not node or node.op not in ("mul", "div"):
        return None
    for k in (0, 1) if node.op == "mul" else (0,):
        number = layout.scalar(node.inputs[1 - k])
        if number is not None and 0 < number < math.inf:
            factor = number if node.op == "mul" else 1 / number
            return layout.view(node.inputs[k], at.labels), factor
    return None


def _read_groups(scores: Scores, node: Node, row: int) -> None:
    at, parts = scores.product, [n for n in node.inputs[0].shape if n != 1]
    for label, major, minor in zip(at.named, parts, parts[1:]):
        found = layout.as_shaped(layout.split(at, label, GROUP, minor), node.inputs[0])
        if found and label != row and major * minor == at.sizes[label]:
            scores.product, scores.grouped = found, (label, minor)
            return
    raise NearMiss("a reshape mixes the axes of the product")


def _read_bias(scores: Scores, node: Node) -> None:
    first, second = (layout.view(value, scores.product.labels) for value in node.inputs)
    nearness = [_reaches_product(value, _FARTHEST) for value in node.inputs]
    if node.op == "add" and nearness[1] > nearness[0]:
        first, second = second, first
    scores.product = first
    scores.biases.append((layout.peel(second), scores.scale * (1 if node.op == "add" else -1)))


def _read_mask(scores: Scores, node: Node, row: int) -> None:
    test, *cases = (layout.view(value, scores.product.labels) for value in node.inputs)
    shows = layout.scalar(cases[1].value) is None
    fill = layout.scalar(cases[not shows].value)
    if fill is None:
        raise NearMiss("masked scores are not set to one constant")
    fill *= scores.scale
    if not hides(fill, node.outputs[0]):
        raise NearMiss(f"masked scores are set to {fill:g}, which does not hide them for certain")
    if scores.fill not in (None, fill):
        raise NearMiss("two masks set scores to different constants")
    masks = _conjuncts(test, shows)
    # The kernel masks last. The order matters to a row in which a later bias hides what is left.
    for bias, factor in scores.biases if fill > -math.inf else ():
        if not _leaves_a_key(test, shows, row) or not is_mild(bias, factor):
            raise NearMiss("a bias is added after the mask, and may outweigh it")
    scores.product, scores.fill = cases[shows], fill
    scores.masks += masks


def is_mild(bias: AxisView, factor: float) -> bool:
    """Whether a bias is known to hide no key."""
    largest = float(jnp.finfo(bias.value.dtype).max) if layout.is_float(bias.value) else math.inf
    return bias.value.is_constant and abs(factor) * float(abs(compact(bias)[0]).max()) < min(
        1e6, largest / 4
    )


def hides(score: float, like: Value) -> bool:
    # The margin admits -1e9 as bfloat16 rounds it.
    return score <= max(0.99 * _HIDDEN, float(jnp.finfo(like.dtype).min) / 2)


def compact(at: AxisView) -> tuple[np.ndarray, list[int]]:
    """A constant less the axes that it is broadcast along, and the labels of the others."""
    array = at.value.constant
    assert array is not None
    kept = [k if step else None for k, step in zip(at.labels, array.strides)]
    array = array[(..., *(0 if k is None else slice(None) for k in kept))]
    return array, [k for k in kept if k is not None]


def _leaves_a_key(mask: AxisView, shows: bool, row: int) -> bool:
    if not mask.value.is_constant:
        return False
    array, labels = compact(mask)
    return bool((array == shows).any(labels.index(row) if row in labels else ()).all())


def _conjuncts(mask: AxisView, shows: bool) -> list[tuple[AxisView, bool]]:
    """Splits a mask into those that must all show a score, so that a causal one stands alone."""
    found: list[tuple[AxisView, bool]] = []
    stack = [(mask, shows)]
    while stack:
        at, shows = stack.pop()
        at = layout.peel(at)
        node = at.value.node
        operands = [layout.view(value, at.labels) for value in node.inputs] if node else []
        if not node or len(found) + len(stack) > 8:
            found.append((at, shows))
        elif node.op == ("and" if shows else "or"):
            stack += [(operand, shows) for operand in operands]
        elif node.op == "not":
            stack.append((operands[0], not shows))
        elif source := _tested_mask(node, operands):
            stack.append((source, shows != (node.op == "eq")))
        else:
            found.append((at, shows))
    return found


def _tested_mask(node: Node, operands: list[AxisView]) -> AxisView | None:
    """The bools behind a test for zero of their numbers, which is how Flax passes masks."""
    compares = node.op in ("ne", "eq", "gt") and layout.scalar(node.inputs[1]) == 0
    if not compares and node.op != "convert_element_type":
        return None
    at = layout.peel(operands[0], rounding=True)
    if at.value.node and at.value.node.op == "convert_element_type":
        at = AxisView(at.value.node.inputs[0], at.labels)
    return at if at.value.dtype == bool else None
