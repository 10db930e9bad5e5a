"""Finds softmax and its logarithm, and the attention or cross entropy that they are part of."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_ops import nn
from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import attention, fusion, layout
from jax_ops.graph._default.algebra import Polynomial
from jax_ops.graph._default.formulas import Formulas
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.switches import is_on


def softmaxes(graph: Graph) -> None:
    """Starts from each sum of exponentials."""
    masks: attention.MaskKinds = {}
    for node in graph.nodes:
        if node in graph and (start := _start(node)):
            _replace(graph, node, Formulas(layout.uncast(start[0]), start[1]), masks)
        elif node in graph and _sums_some_exponentials(node):
            graph.note(node, "softmax", "its sum leaves positions out, as with where=")


def _sums_some_exponentials(node: Node) -> bool:
    choice = node.inputs[0].node if node.op == "reduce_sum" else None
    cases = choice.inputs if choice and choice.op == "select_n" else ()
    return any(case.node and case.node.op == "exp" for case in cases)


def _start(node: Node) -> tuple[Value, list[int]] | None:
    """The logits, and the axes that the sum runs along."""
    if node.bodies and len(node.inputs) == 1 and node.jax_rule:
        body = node.bodies[0]
        starts = filter(None, map(_start, body.nodes))
        return next(((node.inputs[0], row) for x, row in starts if x is body.inputs[0]), None)
    summed = fusion.sum_operand(node)
    if not summed or not (exp := summed[0].value.node) or exp.op != "exp":
        return None
    exponent = layout.AxisView(exp.inputs[0], summed[0].labels)
    x = fusion.unshifted(exponent, summed[1])
    # vmap transposes x for the subtraction alone, and takes the largest from x as it was.
    while x and len(x.value.users) == 1 and (earlier := layout.step_back(x)):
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


def _replace(graph: Graph, anchor: Node, formulas: Formulas, masks: attention.MaskKinds) -> None:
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
        # As in x - logsumexp(x), where the shift and the logarithm are added, and so rounded.
        rounds = x != exp.args[0] and any(y == x - log for _, y in formulas.candidates(graph))
        if weights and is_on(options, "attention"):
            with _noting(graph, anchor, "attention"):
                attention.replace(graph, formulas.x, formulas.row, weights, masks, rounds)
        if is_on(options, "cross_entropy") and "pick" in algebra.atoms:
            found = True
            with _noting(graph, anchor, "cross_entropy"):
                _cross_entropy(graph, formulas, log, rounds)
        with _noting(graph, anchor, "softmax"):
            # The first value of each kind, so that its moves and casts share one call.
            for name, wanted in (("softmax", forms), ("log_softmax", (log,))):
                for at in [at for at, y in formulas.candidates(graph) if y in wanted][::-1]:
                    if is_on(options, "softmax") and not _is_moved(at.value):
                        groups = fusion.last_axes(formulas.x, formulas.row)
                        operands = [(formulas.x, groups)]
                        kernel = _log_softmax if name == "log_softmax" else _softmax
                        fusion.fuse(graph, name, kernel, operands, (at, groups), rounds=rounds)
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


def _cross_entropy(graph: Graph, formulas: Formulas, log: Polynomial, rounds: bool) -> None:
    algebra, replaced = formulas.algebra, False
    for pick in dict.fromkeys(atom.detail for atom in algebra.atoms["pick"]):
        forms = [algebra.reduce("pick", log, pick)]
        if pick.outside != "zero":
            forms.append(algebra.reduce("pick", algebra.x, pick) + (log - algebra.x))
        for at, y in formulas.candidates(graph):
            if factor := y.ratio(forms[0]) or y.ratio(forms[-1]):
                groups = fusion.last_axes(formulas.x, formulas.row)
                operands = [(formulas.x, groups), (pick.labels, groups[:-1])]
                fusion.fuse(
                    graph,
                    "cross_entropy",
                    _loss,
                    operands,
                    (at, groups[:-1]),
                    factor=-factor,
                    outside=pick.outside,
                    picks_logit=not y.ratio(forms[0]),
                    rounds=rounds,
                )
                replaced = True
    if not replaced:
        raise NearMiss("no value is a multiple of the log-probability of the label")


def _rounding(x: jax.Array, log_p: jax.Array) -> jax.Array:
    """What `x - logsumexp(x)` has over `log_p`, which is the exact log_softmax, in one column.

    Mostly it is next to nothing. But in a row that is -1e9 throughout, as a mask may leave it,
    logsumexp rounds to -1e9 too, and so every probability is 1.
    """
    x, log_p = lax.stop_gradient((x.astype(log_p.dtype), log_p))
    error = (x - (x - log_p)) - log_p
    return jnp.where(jnp.isfinite(error), error, 0)


def _softmax(x: jax.Array, *, dtype: DTypeLike, rounds: bool) -> jax.Array:
    p = nn.softmax(x.astype(jnp.promote_types(x.dtype, dtype)))
    return p * jnp.exp(_rounding(x[..., :1], jnp.log(p[..., :1]))) if rounds else p


def _log_softmax(x: jax.Array, *, dtype: DTypeLike, rounds: bool) -> jax.Array:
    log_p = nn.log_softmax(x.astype(jnp.promote_types(x.dtype, dtype)))
    return log_p + _rounding(x[..., :1], log_p[..., :1]) if rounds else log_p


def _loss(
    x: jax.Array,
    labels: jax.Array,
    *,
    dtype: DTypeLike,
    factor: float,
    outside: str,
    picks_logit: bool,
    rounds: bool,
) -> jax.Array:
    """`picks_logit` tells `logsumexp(x) - x[label]` from `-log_softmax(x)[label]`."""
    x = x.astype(jnp.promote_types(x.dtype, dtype)) if dtype == jnp.float64 else x
    labels = jnp.broadcast_to(labels, x.shape[:-1])
    classes = jnp.clip(labels, 0, min(x.shape[-1] - 1, jnp.iinfo(labels.dtype).max))
    loss = nn.softmax_cross_entropy(x, classes)
    logit = jnp.take_along_axis(x, classes[..., None], -1, mode="clip")[..., 0].astype(loss.dtype)
    if rounds:
        loss -= _rounding(logit, -loss)
    if outside != "clip":
        other = jnp.full_like(loss, jnp.nan if outside == "nan" else 0)
        other = lax.stop_gradient(loss) if outside == "nearest" else other
        # The pick of no class has no gradient, but logsumexp, which is loss + logit, keeps its own.
        other = _with_slope_of(loss + logit, other) if picks_logit else other
        loss = jnp.where(classes == labels, loss, other)
    return loss if factor == 1 else factor * loss


@jax.custom_jvp
def _with_slope_of(source: jax.Array, value: jax.Array) -> jax.Array:
    return value


_with_slope_of.defjvps(lambda tangent, *_: tangent, None)
