"""Finds dense layers with their bias and activation, and packs constant weights."""

import math
from collections.abc import Iterator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import fusion, layout, packing
from jax_ops.graph._default.algebra import Algebra, Polynomial
from jax_ops.graph._default.formulas import Formulas
from jax_ops.graph._default.fusion import NearMiss
from jax_ops.graph._default.layout import AxisView
from jax_ops.nn import linear

_DEPTH = 100  # The first label of a contracted axis.
_Operands = tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]
_NONLINEAR = {"relu", "maximum", "tanh", "erf", "erfc", "logistic", "exp"}


def dense_layers(graph: Graph) -> None:
    for node in graph.nodes if graph.options["dense"] else ():
        if node.op == "dot_general" and not node.params["dimension_numbers"][1][0]:
            try:
                _replace(graph, node)
            except NearMiss as miss:
                graph.note(node, "dense", str(miss))


def _replace(graph: Graph, dot: Node) -> None:
    fusion.check_product(dot)
    result = layout.own_axes(dot.outputs[0])
    views, depth = fusion.factors(dot, result.labels, _DEPTH)
    if not depth:
        return
    # The weight is the factor that the bias goes with. Else it is the constant, or the second.
    x, w = views[::-1] if views[0].value.is_constant > views[1].value.is_constant else views
    bias = None
    if biased := _bias(graph, result):
        for x_side, w_side in ((x, w), (w, x)):
            if biased[1].named and set(biased[1].named).issubset(w_side.named):
                x, w, (result, bias) = x_side, w_side, biased
                break
    end, activation = _activation(graph, dot, result.value)
    columns = tuple(label for label in w.named if label < _DEPTH)
    if not columns or not (bias or activation or w.value.is_constant):
        return
    rows = fusion.apart(label for label in x.named if label < _DEPTH)
    inner = tuple(label for label in x.named if label >= _DEPTH)
    way, panels = packing.choose(graph, x, w, (inner, columns), end.dtype)
    fusion.fuse(
        graph,
        "_".join(filter(None, ("dense", activation, way))),
        _linear,
        [
            (x, (*rows, inner)),
            (w, (columns, inner) if way == "transposed" else (inner, columns)),
            bias and (bias, (columns,)),
            panels and (panels, None),
        ],
        (result, (*rows, columns)),
        end,
        activation=activation,
        way=way,
    )


def _only_user(graph: Graph, value: Value) -> Node | None:
    return users[0] if len(users := value.users) == 1 and value not in graph.outputs else None


def _bias(graph: Graph, at: AxisView) -> tuple[AxisView, AxisView] | None:
    """The sum that a product goes into, after any moves and casts, and its other operand."""
    size, exact = layout.size(at.value), layout.precision(at.value)
    while (node := _only_user(graph, at.value)) and len(node.outputs) == 1:
        result = node.outputs[0]
        if layout.size(result) != size:
            return None
        if node.op == "add" and node.inputs[0] is not node.inputs[1]:
            other = node.inputs[node.inputs[0] is at.value]
            return AxisView(result, at.labels), layout.peel(layout.view(other, at.labels))
        if (axes := layout.sources(node)) is not None:
            at = AxisView(result, layout.moved(at.labels, axes))
        elif layout.is_cast(node) and (layout.precision(result) <= exact):
            at, exact = AxisView(result, at.labels), layout.precision(result)
        else:
            return None
    return None


def _activations(algebra: Algebra, kinds: set[str]) -> Iterator[tuple[str, Polynomial]]:
    """Those that can be made of these kinds of atoms."""
    x, f = algebra.x, algebra.atom
    for name in kinds & {"relu", "maximum"}:
        yield name, f(name, x)
    if kinds & {"tanh", "logistic"}:
        cubic = (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)
        yield "gelu", x * 0.5 * (f("tanh", cubic) + 1)
        yield "gelu", x * f("logistic", cubic * 2)
    if kinds & {"erf", "erfc"}:
        yield "gelu_exact", x * 0.5 * (f("erf", x * math.sqrt(0.5)) + 1)
        yield "gelu_exact", x * 0.5 * f("erfc", -x * math.sqrt(0.5))
    if kinds & {"logistic", "exp"}:
        yield "silu", x * f("logistic", x)
        yield "silu", x * (f("exp", -x) + 1) ** -1


def _activation(graph: Graph, dot: Node, z: Value) -> tuple[Value, str | None]:
    """The activation that is all that reads z, and its result. Else z itself."""
    start = z
    while (node := _only_user(graph, start)) and node.op == "reshape":
        if node.params["dimensions"] is not None:
            break
        start = node.outputs[0]
    formulas = Formulas(start)
    kinds = set(formulas.algebra.atoms) & _NONLINEAR
    known = list(_activations(formulas.algebra, kinds))
    for at, polynomial in formulas.candidates(graph):
        name = next((name for name, form in known if form == polynomial), None)
        if name and (at.labels, at.value.shape) == (formulas.x.labels, start.shape):
            if _is_enclosed(graph, start, at.value):
                return at.value, name
            reason = f"a value before or within its {name} is also used elsewhere"
            break
    else:
        reason = f"its activation, with {' and '.join(sorted(kinds))}, is none of the kernel's"
    if kinds - {"exp"}:
        graph.note(dot, "activation", reason)
    return z, None


def _is_enclosed(graph: Graph, start: Value, end: Value) -> bool:
    """Whether every path from `start` leads to `end`."""
    stack, seen = [start], {start, end}
    while stack:
        value = stack.pop()
        if value in graph.outputs or not value.node or not end.node:
            return False
        for user in value.users:
            if user.index > end.node.index or user.has_effects:
                return False
            stack += [result for result in user.outputs if result not in seen]
            seen.update(user.outputs)
    return True


def _linear(
    x: jax.Array,
    w: jax.Array,
    b: jax.Array | None,
    panels: jax.Array | None,
    *,
    dtype: DTypeLike,
    activation: str | None,
    way: str | None,
) -> jax.Array:
    common = reduce(jnp.promote_types, (x.dtype, w.dtype, dtype))
    arrays = x.astype(common), w.astype(common), None if b is None else b.astype(common), panels

    def layer(arrays: _Operands, activation: str | None) -> jax.Array:
        x, w, b, panels = arrays
        return linear(x, w, b, activation=activation, packed=panels, transposed=way == "transposed")

    if activation != "maximum":
        return layer(arrays, activation)
    # maximum(z, 0) has relu's values, but a slope of 1/2 at 0, which padding makes common.
    maximum = jax.custom_jvp(lambda arrays: layer(arrays, "relu"))
    maximum.defjvp(partial(jax.jvp, lambda arrays: jnp.maximum(layer(arrays, None), 0)))
    return maximum(arrays)
