"""Follows attention's weights through dropout, to their product with the values."""

from dataclasses import dataclass

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import layout, scores
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.layout import AxisView


@dataclass
class Dropped:
    """`weights` are the softmax times `boost` where `mask` has the value `keeps`, and else 0."""

    weights: AxisView
    user: Node
    mask: AxisView | None = None
    keeps: bool = True
    boost: float = 1.0


def read(graph: Graph, weights: AxisView, user: Node, grouped: tuple[int, int] | None) -> Dropped:
    """Its `user` is the product. Heads that the scores merged must be `grouped` again for that."""
    found = Dropped(weights, user)
    precisions = [layout.precision(weights.value)]
    while found.user.op != "dot_general":
        found.weights = (grouped and _regrouped(found, *grouped)) or _step(found)
        value = found.weights.value
        if len(value.users) != 1 or value in graph.outputs:
            raise NearMiss("the attention weights are also used elsewhere")
        [found.user] = value.users
        precisions.append(layout.precision(value))
    if grouped and scores.GROUP not in found.weights.labels:
        raise NearMiss("the heads are grouped for the keys, but not for the values")
    if min(precisions) < min(precisions[0], precisions[-1]):
        raise NearMiss("the attention weights are rounded on purpose")
    if not 1 <= found.boost <= (1e6 if found.mask else 1):
        raise NearMiss(f"the attention weights are multiplied by {found.boost:g}")
    return found


def _regrouped(found: Dropped, label: int, size: int) -> AxisView | None:
    node, at = found.user, found.weights
    if node.op != "reshape" or node.params["dimensions"] is not None or scores.GROUP in at.labels:
        return None
    return layout.as_shaped(layout.split(at, label, scores.GROUP, size), node.outputs[0])


def _step(found: Dropped) -> AxisView:
    node, at = found.user, found.weights
    if moved := layout.step_on(at):
        return moved
    if len(node.outputs) == 1 and node.outputs[0].shape == at.value.shape:
        result = AxisView(node.outputs[0], at.labels)
        if layout.is_cast(node):
            return result
        if scaled := scores.unscale(result):
            found.boost *= scaled[1]
            return result
        if scores.GROUP in at.labels:
            raise NearMiss(f"{node.op} comes between the grouping of the heads and the values")
        if node.op == "select_n" and _read_choice(found, result) is at.value:
            return result
        if node.op == "mul":
            other = node.inputs[node.inputs[0] is at.value]
            if _read_factors(found, layout.view(other, at.labels)):
                return result
    raise NearMiss(f"{node.op} comes between the softmax and the values, and is no dropout")


def _read_choice(found: Dropped, at: AxisView) -> Value | None:
    """Takes the mask of a choice between 0 and another value, and returns that value."""
    assert at.value.node
    test, *cases = at.value.node.inputs
    keeps = layout.scalar(cases[0]) == 0
    if test.dtype != bool or found.mask or layout.scalar(cases[not keeps]) != 0:
        return None
    found.mask, found.keeps = layout.peel(layout.view(test, at.labels)), keeps
    return cases[keeps]


def _read_factors(found: Dropped, at: AxisView) -> bool:
    """Takes the mask and the boost of an array that is a multiple of bools, if it is one."""
    dtype, boost = at.value.dtype, 1.0
    while scaled := scores.unscale(at := layout.peel(at, rounding=True)):
        at, boost = scaled[0], boost * scaled[1]
    node = at.value.node
    if not node or found.mask:
        return False
    if node.op == "convert_element_type" and node.inputs[0].dtype == bool:
        found.mask = layout.peel(AxisView(node.inputs[0], at.labels))
    elif node.op == "select_n" and (kept := _read_choice(found, at)):
        boost *= layout.scalar(kept) or 0
    else:
        return False
    found.boost *= float(dtype.type(boost))
    return boost > 0
