"""Finds the formula of each value that is computed from the rows of one array."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import layout, picks
from jax_ops.graph._default.algebra import Algebra, Polynomial
from jax_ops.graph._default.layout import AxisView, Labels

# No pattern is larger, and these bounds keep the search linear in the size of the graph.
_MOST_NODES = 96
_MOST_TERMS = 12
# A constant is rounded to its dtype, and people write one to 7 digits or more.
_TOLERANCES = {
    jnp.dtype("bfloat16"): 2**-7,
    jnp.dtype("float16"): 2**-10,
    jnp.dtype("float32"): 2e-6,
}
_OPAQUE = {"exp", "log", "tanh", "erf", "erfc", "logistic", "sqrt", "is_finite", "stop_gradient"}
_ELEMENTWISE = _OPAQUE | {
    *("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "rsqrt"),
    *("abs", "max", "select_n"),
}


class Formula(NamedTuple):
    polynomial: Polynomial
    labels: Labels  # The axes of x.
    precision: int  # The fewest bits of mantissa that it was rounded to on the way.


class Formulas:
    """`row` holds the axes of x that reductions may run along.

    With `weights`, a formula may also read arrays that vary along the row alone.
    """

    def __init__(self, x: Value, row: Collection[int] = (), weights: bool = False) -> None:
        self.x, self.row, self._weights = layout.own_axes(x), frozenset(row), weights
        self.algebra = Algebra(math.prod(x.shape[k] for k in row))
        self._found = {x: Formula(self.algebra.x, self.x.labels, layout.precision(x))}
        self.values: list[Value] = []
        waiting, seen = [], set()
        fresh: Sequence[Value] = [x]
        for _ in range(_MOST_NODES):
            for user in (user for value in fresh for user in value.users[:_MOST_NODES]):
                if user not in seen:
                    seen.add(user)
                    waiting.append((user.index, len(seen), user))
            heapq.heapify(waiting)
            if not waiting:
                break
            node = heapq.heappop(waiting)[2]
            fresh = node.outputs if self._visit(node) else ()
            self.values += fresh

    def candidates(self, graph: Graph) -> Iterator[tuple[AxisView, Polynomial]]:
        """The values that a kernel could give, last first, less those that edits have removed."""
        for value in reversed(self.values):
            formula = self._found[value]
            # Rounding below both ends' precision is deliberate, as when quantisation is simulated.
            if value.node in graph and layout.is_float(value):
                ends = min(layout.precision(value), layout.precision(self.x.value))
                if formula.precision >= ends:
                    yield AxisView(value, formula.labels), formula.polynomial

    def _visit(self, node: Node) -> bool:
        formula = self._formula(node) if len(node.outputs) == 1 else None
        if not formula or len(formula.polynomial.terms) > _MOST_TERMS:
            return False
        result = node.outputs[0]
        if layout.is_float(result):
            formula = formula._replace(precision=min(formula.precision, layout.precision(result)))
        self._found[result] = formula
        return True

    def _formula(self, node: Node) -> Formula | None:
        if node.op in _ELEMENTWISE:
            return self._elementwise(node)
        first = self._found.get(node.inputs[0]) if node.inputs else None
        if not first or layout.is_cast(node):
            return first
        if (axes := layout.sources(node)) is not None:
            return first._replace(labels=layout.moved(first.labels, axes))
        if node.op in ("reduce_sum", "reduce_max"):
            return self._reduction(node, first)
        if node.op == "gather" and (found := picks.gathered(node, first.labels, self.row)):
            picked = self.algebra.reduce("pick", first.polynomial, found[0])
            return Formula(picked, found[1], first.precision)
        rule = node.jax_rule if len(node.inputs) == 1 else None
        if rule == "relu":
            return first._replace(polynomial=self.algebra.atom("relu", first.polynomial))
        if rule and node.bodies:
            # The other rules are the derivatives of their bodies.
            body = node.bodies[0]
            self._found[body.inputs[0]] = first
            for inner in body.nodes:
                self._visit(inner)
            return self._found.get(body.outputs[0])
        return None

    def _reduction(self, node: Node, row: Formula) -> Formula | None:
        axes, shape = node.params["axes"], node.inputs[0].shape
        if not self.row or {row.labels[k] for k in axes if shape[k] != 1} != self.row:
            return None
        if node.op == "reduce_sum":
            reduced = self.algebra.reduce("sum", row.polynomial)
        else:
            reduced = self.algebra.atom("largest", row.polynomial, varies=False)
        labels = tuple(label for k, label in enumerate(row.labels) if k not in axes)
        return Formula(reduced, labels, row.precision)

    def _elementwise(self, node: Node) -> Formula | None:
        inputs = node.inputs
        if node.op == "select_n" and (choice := layout.scalar(inputs[0])) is not None:
            return self._found.get(inputs[1:][int(choice)]) if 0 <= choice <= 1 else None
        known = [self._found[value] for value in inputs if value in self._found]
        if not known or (labels := self._align(known, node.outputs[0].shape)) is None:
            return None
        operands = []
        for value in inputs:
            if value in self._found:
                operands.append(self._found[value].polynomial)
            elif (number := layout.scalar(value)) is not None:
                operands.append(self._number(number, value))
            elif node.op in ("add", "mul") and (leaf := self._leaf(value, labels)):
                operands.append(leaf[0])
                labels = leaf[1]
            else:
                return None
        try:
            polynomial = self._apply(node, *operands)
        except OverflowError:
            return None
        return Formula(polynomial, labels, min(formula.precision for formula in known))

    def _number(self, number: float, value: Value) -> Polynomial:
        if math.isfinite(number):
            return self.algebra.number(number, _TOLERANCES.get(value.dtype, 1e-10))
        return self.algebra.atom("special", detail=repr(number))

    def _align(self, operands: Sequence[Formula], shape: Sequence[int]) -> Labels | None:
        """The result's labels, unless the operands' axes of x meet the wrong ones."""
        labels: list[int | None] = [None] * len(shape)
        for operand in operands:
            for axis, label in enumerate(operand.labels):
                if label is not None and labels[axis] != label:
                    if labels[axis] is not None or label in labels:
                        return None
                    labels[axis] = label
        return tuple(labels)

    def _leaf(self, value: Value, labels: Labels) -> tuple[Polynomial, Labels] | None:
        """An operand that is not computed from x, with the labels of the result."""
        if not self.row:
            return None
        # A statistic times a scale has a row axis that neither got from x. If this guess is wrong,
        # the product will not align with x.
        blank = [k for k, size in enumerate(value.shape) if size != 1 and labels[k] is None]
        missing = sorted(self.row.difference(labels))
        if blank:
            if [value.shape[k] for k in blank] != [self.x.value.shape[k] for k in missing]:
                return None
            guesses = dict(zip(blank, missing))
            labels = tuple(guesses.get(k, label) for k, label in enumerate(labels))
        source = layout.peel(layout.view(value, labels))
        if self._weights and self.row.issuperset(source.named):
            return self.algebra.atom("weight", detail=source, varies=True), labels
        if not self._weights and (pick := picks.one_hot(source, self.row)):
            return self.algebra.atom("one_hot", detail=pick, varies=True), labels
        return None

    def _apply(self, node: Node, a: Polynomial, *others: Polynomial) -> Polynomial:
        algebra, b = self.algebra, others[0] if others else a
        match node.op:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "mul" | "square":
                return a * b
            case "div":
                return a * b**-1
            case "neg":
                return -a
            case "rsqrt":
                return algebra.atom("sqrt", a) ** -1
            case "integer_pow":
                return a ** node.params["y"]
            case "pow" if not b.atoms and b.offset in (2, 3):
                return a ** int(b.offset)
            case "pow" if not b.atoms and abs(b.offset) == 0.5:
                return algebra.atom("sqrt", a) ** int(2 * b.offset)
            case "abs" if self._is_never_negative(a):
                return a
            case "max" if not a.terms or not b.terms:
                return a + b if self._is_never_negative(a + b) else algebra.atom("maximum", a + b)
        return algebra.atom(node.op, a, *others)

    def _is_never_negative(self, polynomial: Polynomial) -> bool:
        if (atom := polynomial.as_atom()) and atom.kind == "sum":
            return bool((inner := atom.args[0].as_atom()) and inner.kind == "exp")
        return bool(self.row) and polynomial == self.algebra.variance
