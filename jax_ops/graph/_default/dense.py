"""Finds dense layers with their bias and activation, and packs constant weights."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import fusion, layout, packing
from jax_ops.graph._default.algebra import Algebra, Polynomial
from jax_ops.graph._default.formulas import Formulas
from jax_ops.graph._default.fusion import Groups, NearMiss
from jax_ops.graph._default.layout import AxisView
from jax_ops.graph._default.switches import is_on
from jax_ops.nn import Int8Weight, linear

_DEPTH = 100  # The first label of a contracted axis.
_Operands = tuple[jax.Array, jax.Array | Int8Weight, jax.Array | None, jax.Array | None]
_NONLINEAR = {"relu", "maximum", "tanh", "erf", "erfc", "logistic", "exp"}


class Layer(NamedTuple):
    """A product, with the bias and the activation that follow it, if any."""

    x: AxisView
    w: AxisView
    bias: AxisView | None
    activation: str | None
    result: AxisView  # Before the activation.
    end: Value

    @property
    def axes(self) -> Groups:
        """The labels of the weight's rows, and of its columns."""
        inner = tuple(label for label in self.x.named if label >= _DEPTH)
        return inner, tuple(label for label in self.w.named if label < _DEPTH)

    @property
    def rows(self) -> Groups:
        return fusion.apart(label for label in self.x.named if label < _DEPTH)

    @property
    def width(self) -> int:
        return math.prod(self.w.sizes[label] for label in self.axes[1])

    def fuse(self, graph: Graph, way: str | None, panels: Value | None) -> None:
        """Replaces it by a kernel that reads the weight in this way, or else `panels`."""
        rows, (inner, columns) = self.rows, self.axes
        w = self.w, (columns, inner) if way == "transposed" else (inner, columns)
        fusion.fuse(
            graph,
            "_".join(filter(None, ("dense", self.activation, way))),
            _linear,
            [
                (self.x, (*rows, inner)),
                None if way == "int8" else w,
                self.bias and (self.bias, (columns,)),
                (AxisView(panels, ()), None) if panels else None,
            ],
            (self.result, (*rows, columns)),
            self.end,
            activation=self.activation,
            way=way,
            width=self.width,
        )


def products(graph: Graph) -> list[Node]:
    """Those without batch axes."""
    dots = (node for node in graph.nodes if node.op == "dot_general")
    return [dot for dot in dots if not dot.params["dimension_numbers"][1][0]]


def dense_layers(graph: Graph) -> None:
    for dot in products(graph) if is_on(graph.options, "dense") else ():
        try:
            layer = find_layer(graph, dot)
            if layer and (layer.bias or layer.activation or _gains_alone(layer)):
                way, panels = packing.choose(graph, layer.x, layer.w, layer.axes, layer.end.dtype)
                layer.fuse(graph, way, panels)
        except NearMiss as miss:
            graph.note(dot, "dense", str(miss))


def find_layer(
    graph: Graph, dot: Node, w_side: int | None = None, *, bare: bool = False
) -> Layer | None:
    """`w_side` says which factor is the weight, if known. A `bare` layer is the product alone."""
    fusion.check_product(dot)
    result = layout.own_axes(dot.outputs[0])
    views, depth = fusion.factors(dot, result.labels, _DEPTH)
    if not depth:
        return None
    # The weight is the factor that the bias goes with. Else it is the likelier, or the second.
    likelier = int(_likeness(views[1]) >= _likeness(views[0]))
    sides = [likelier, 1 - likelier] if w_side is None else [w_side]
    side, bias = sides[0], None
    if not bare and (biased := _bias(graph, result)) and biased[1].named:
        for k in sides:
            if set(biased[1].named).issubset(views[k].named):
                side, (result, bias) = k, biased
                break
    end, activation = (result.value, None) if bare else _activation(graph, dot, result.value)
    layer = Layer(views[1 - side], views[side], bias, activation, result, end)
    return layer if layer.axes[1] else None


def _likeness(factor: AxisView) -> int:
    """How much it looks like a weight: 2 for a constant, and 1 for a matrix that is an argument."""
    if factor.value.is_constant:
        return 2
    source = layout.peel(factor, rounding=True)
    return source.value.node is None and len(source.named) > 1


def _gains_alone(layer: Layer) -> bool:
    """Whether a product that has nothing to fuse with is better off in the kernel."""
    if layer.w.value.is_constant:
        return True
    inner, columns = map(list, layer.axes)
    x, w = layout.peel(layer.x), layout.peel(layer.w)
    return (
        jax.default_backend() == "cpu"
        and packing.is_large(layer.w, layer.axes)
        and layer.x.value.dtype == layer.w.value.dtype == layer.end.dtype
        # XLA reads either factor in any order, where the kernel would need a copy.
        and x.named[-len(inner) :] == inner
        and w.named in (inner + columns, columns + inner)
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
    w: jax.Array | None,
    b: jax.Array | None,
    panels: jax.Array | None,
    *,
    dtype: DTypeLike,
    activation: str | None,
    way: str | None,
    width: int,
) -> jax.Array:
    common = reduce(jnp.promote_types, (x.dtype, dtype if w is None else w.dtype, dtype))
    x, b = x.astype(common), None if b is None else b.astype(common)
    if w is None:
        assert panels is not None
        arrays: _Operands = x, Int8Weight(panels, width), b, None
    else:
        arrays = x, w.astype(common), b, panels

    def layer(arrays: _Operands, activation: str | None) -> jax.Array:
        x, w, b, panels = arrays
        return linear(x, w, b, activation=activation, packed=panels, transposed=way == "transposed")

    if activation != "maximum":
        return layer(arrays, activation)
    # maximum(z, 0) has relu's values, but a slope of 1/2 at 0, which padding makes common.
    maximum = jax.custom_jvp(lambda arrays: layer(arrays, "relu"))
    maximum.defjvp(partial(jax.jvp, lambda arrays: jnp.maximum(layer(arrays, None), 0)))
    return maximum(arrays)
