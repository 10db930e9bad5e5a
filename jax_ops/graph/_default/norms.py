"""Finds layer norm and RMS norm."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops import nn
from jax_ops.graph import Graph
from jax_ops.graph._default import fusion, layout
from jax_ops.graph._default.algebra import Polynomial
from jax_ops.graph._default.formulas import Formulas
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.layout import AxisView
from jax_ops.graph._default.switches import is_on


def norms(graph: Graph) -> None:
    """Starts from each sum of squares."""
    for node in graph.nodes if is_on(graph.options, "norms") else ():
        summed = fusion.sum_operand(node) if node in graph else None
        if not summed or not (base := _squared(summed[0])):
            continue
        reasons = []
        for x in filter(None, (fusion.unshifted(base, summed[1]), base)):
            row = fusion.row_axes(x, summed[1])
            try:
                if _replace(graph, Formulas(layout.uncast(x.value), row, weights=True)):
                    break
            except NearMiss as miss:
                reasons.append(str(miss))
        else:
            if reasons:
                graph.note(node, "norm", reasons[0])


def _squared(at: AxisView) -> AxisView | None:
    node = at.value.node
    if not node or not (
        node.op == "square"
        or (node.op == "integer_pow" and node.params["y"] == 2)
        or (node.op == "pow" and layout.scalar(node.inputs[1]) == 2)
        or (node.op == "mul" and _same(*(layout.view(v, at.labels) for v in node.inputs)))
    ):
        return None
    return AxisView(node.inputs[0], at.labels) if node.inputs[0].shape == at.value.shape else None


def _same(a: AxisView, b: AxisView) -> bool:
    """Also true of `x - mean` written twice. The formula has the last word."""
    first, second = layout.peel(a).value, layout.peel(b).value
    if first.node and second.node and first.node.op == second.node.op == "sub":
        return first.node.inputs[0] is second.node.inputs[0]
    return first is second


def _replace(graph: Graph, formulas: Formulas) -> bool:
    algebra, x = formulas.algebra, formulas.algebra.x
    roots = [atom for atom in algebra.atoms.get("sqrt", ()) if not atom.varies]
    if not roots:
        return False
    groups = fusion.last_axes(formulas.x, formulas.row)
    reason = "what is under the root is not the variance, or the mean square, plus a constant"
    replaced = False
    for root in roots:
        eps = root.args[0].offset
        spread = root.args[0] - eps
        is_rms = spread == algebra.mean_square
        if eps < 0 or not (is_rms or spread == algebra.variance):
            continue
        reason = "no value is the row, centred as its variance is, over the root of that"
        name = "rms_norm" if is_rms else "layer_norm"
        normalised = (x if is_rms else x - algebra.mean(x)) * algebra.of(root) ** -1
        for result, polynomial in formulas.candidates(graph):
            weights = _weights(polynomial, normalised) if root in polynomial.atoms else None
            if weights and not (is_rms and weights[1]):
                operands = [(formulas.x, groups), *(w and (w, groups[-1:]) for w in weights)]
                fusion.fuse(graph, name, _norm, operands, (result, groups), rms=is_rms, eps=eps)
                replaced = True
    if not replaced:
        raise NearMiss(reason)
    return True


def _weights(y: Polynomial, normalised: Polynomial) -> list[AxisView | None] | None:
    """The scale and bias, either of which may be absent, that make y of the normalised row."""
    algebra, atoms = y.algebra, y.atoms
    choices = [None, *(atom for atom in atoms if atom.kind == "weight")]
    for scale in choices:
        rest = y - (normalised * algebra.of(scale) if scale else normalised)
        bias = rest.as_atom()
        if not rest.terms or (bias and bias.kind == "weight"):
            return [scale.detail if scale else None, bias.detail if bias else None]
    return None


def _norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: DTypeLike,
    rms: bool,
    eps: float,
) -> jax.Array:
    x = x.astype(jnp.promote_types(x.dtype, dtype))
    return nn.rms_norm(x, scale, eps=eps) if rms else nn.layer_norm(x, scale, bias, eps=eps)
