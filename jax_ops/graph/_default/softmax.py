"""Finds softmax and its logarithm, and the attention or cross entropy that they are part of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import nn
from jax_ops._base import jaxprs
from jax_ops.graph._default import attention, fusion, layout
from jax_ops.graph._default.algebra import Polynomial
from jax_ops.graph._default.formulas import Formulas
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._graph import Graph
from jax_ops.graph._nodes import Node, Value


def softmaxes(graph: Graph) -> None:
    """Starts from each sum of exponentials."""
    for node in graph.nodes:
        if node in graph and (start := _start(node)):
            _replace(graph, node, Formulas(layout.uncast(start[0]), start[1]))
        elif node in graph and _sums_some_exponentials(node):
            graph.note(node, "softmax", "its sum leaves positions out, as with where=")


def _sums_some_exponentials(node: Node) -> bool:
    choice = node.inputs[0].node if node.op == "reduce_sum" else None
    cases = choice.inputs if choice and choice.op == "select_n" else ()
    return any(case.node and case.node.op == "exp" for case in cases)


def _start(node: Node) -> tuple[Value, list[int]] | None:
    """The logits, and the axes that the sum runs along."""
    if node._bodies and len(node.inputs) == 1 and jaxprs.builtin_rule(node.op, node.params):
        body = node._bodies[0]
        starts = filter(None, map(_start, body.nodes))
        return next(((node.inputs[0], row) for x, row in starts if x is body.inputs[0]), None)
    summed = fusion.sum_operand(node)
    if not summed or not (exp := summed[0].value.node) or exp.op != "exp":
        return None
    exponent = layout.View(exp.inputs[0], summed[0].labels)
    x = fusion.unshifted(exponent, summed[1])
    # vmap transposes x for the subtraction alone, and takes the largest from x as it was.
    while x and len(x.value._users) == 1 and (earlier := layout.step_back(x)):
        if layout.size(earlier.value) != layout.size(x.value):
            break
        x = earlier
    x = x or exponent
    return x.value, fusion.row_axes(x, summed[1])


@contextmanager
def _noting(graph: Graph, node: Node, name: str) -> Iterator[None]:
    try:
        yield
    except NearMiss as miss:
        graph.note(node, name, str(miss))


def _replace(graph: Graph, anchor: Node, formulas: Formulas) -> None:
    algebra, x, options = formulas.algebra, formulas.algebra.x, graph.options
    found = False
    for exp in list(algebra.atoms.get("exp", ())):
        # Any shift that is one number a row cancels, and so does its gradient, stopped or not.
        if (x - exp.args[0]).varies:
            continue
        total = algebra.reduce("sum", algebra.of(exp))
        log = exp.args[0] - algebra.atom("log", total)
        forms = (algebra.of(exp) * total**-1, algebra.atom("exp", log))
        weights = [at for at, y in formulas.candidates(graph) if y in forms]
        found |= bool(weights) or any(y == log for _, y in formulas.candidates(graph))
        if weights and options["attention"]:
            with _noting(graph, anchor, "attention"):
                attention.replace(graph, formulas.x, formulas.row, weights)
        if options["cross_entropy"] and "pick" in algebra.atoms:
            found = True
            with _noting(graph, anchor, "cross_entropy"):
                _cross_entropy(graph, formulas, log)
        with _noting(graph, anchor, "softmax"):
            # The first value of each kind, so that its moves and casts share one call.
            for name, wanted in (("softmax", forms), ("log_softmax", (log,))):
                for at in [at for at, y in formulas.candidates(graph) if y in wanted][::-1]:
                    if options["softmax"] and not _is_moved(at.value):
                        groups = fusion.last_axes(formulas.x, formulas.row)
                        operands = [(formulas.x, groups)]
                        fusion.fuse(
                            graph, name, _softmax, operands, (at, groups), log=name[0] == "l"
                        )
    divides = any(user.op == "div" for value in anchor.outputs for user in _readers(value))
    if not found and divides:
        reason = "the exponentials are not divided by their own sum along one set of axes"
        graph.note(anchor, "softmax", reason)


def _is_moved(value: Value) -> bool:
    return bool(
        value.node and (layout.is_cast(value.node) or layout.sources(value.node) is not None)
    )


def _readers(value: Value, depth: int = 3) -> Iterator[Node]:
    for user in value.users:
        yield user
        if depth and user.outputs:
            yield from _readers(user.outputs[0], depth - 1)


def _cross_entropy(graph: Graph, formulas: Formulas, log: Polynomial) -> None:
    algebra, replaced = formulas.algebra, False
    for pick in dict.fromkeys(atom.detail for atom in algebra.atoms["pick"]):
        forms = [algebra.reduce("pick", log, pick)]
        if pick.outside != "zero":
            forms.append(algebra.reduce("pick", algebra.x, pick) + (log - algebra.x))
        for at, y in formulas.candidates(graph):
            if factor := y.ratio(forms[0]) or y.ratio(forms[-1]):
                groups = fusion.last_axes(formulas.x, formulas.row)
                operands = [(formulas.x, groups), (pick.labels, groups[:-1])]
                attrs = {"factor": -factor, "outside": pick.outside}
                fusion.fuse(graph, "cross_entropy", _loss, operands, (at, groups[:-1]), **attrs)
                replaced = True
    if not replaced:
        raise NearMiss("no value is a multiple of the log-probability of the label")


def _softmax(x: jax.Array, *, dtype: Any, log: bool) -> jax.Array:
    return (nn.log_softmax if log else nn.softmax)(x.astype(jnp.promote_types(x.dtype, dtype)))


def _loss(x: jax.Array, labels: jax.Array, *, dtype: Any, factor: float, outside: str) -> jax.Array:
    x = x.astype(jnp.promote_types(x.dtype, dtype)) if dtype == jnp.float64 else x
    last = min(x.shape[-1] - 1, jnp.iinfo(labels.dtype).max)
    classes = labels if outside == "nan" else jnp.clip(labels, 0, last)
    loss = nn.softmax_cross_entropy(x, classes)
    loss = jnp.where(classes == labels, loss, 0) if outside == "zero" else loss
    return loss if factor == 1 else factor * loss
