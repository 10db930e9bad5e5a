"""Differentiates a recorded body forwards, by the rules of dual.h.

JAX's own rules would let a NaN from the unused side of a `select` into reverse mode. So JAX only
ever multiplies tangents by finished partials. Those are terms of the body again, and so give the
next order the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax_ops._core.recorded.body import Term


def _unit_sign(x: Term) -> Term:
    return x("ge", 0)("select", 1, -1)


def _nonzero(x: Term) -> Term:
    return x("eq", 0)("select", 1, x)


# For y = op(*args), the slope of y in each argument, as a function of (y, *args). An operation
# that is neither here nor in _tangent is piecewise constant.
_SLOPES: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "abs": (lambda y, x: _unit_sign(x),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "rsqrt": (lambda y, x: y * -0.5 * y * y,),
    "cbrt": (lambda y, x: (1 / 3) / (y * y),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: math.log2(math.e) / x,),
    "log10": (lambda y, x: math.log10(math.e) / x,),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "sin": (lambda y, x: x("cos"),),
    "cos": (lambda y, x: -x("sin"),),
    "tan": (lambda y, x: y * y + 1,),
    "asin": (lambda y, x: ((1 - x) * (x + 1))("rsqrt"),),
    "acos": (lambda y, x: -((1 - x) * (x + 1))("rsqrt"),),
    "atan": (lambda y, x: 1 / (x * x + 1),),
    "sinh": (lambda y, x: x("cosh"),),
    "cosh": (lambda y, x: x("sinh"),),
    "tanh": (lambda y, x: (1 - y) * (y + 1),),
    "asinh": (lambda y, x: 1 / x("hypot", 1),),
    "acosh": (lambda y, x: (x - 1)("rsqrt") * (x + 1)("rsqrt"),),
    "atanh": (lambda y, x: 1 / ((1 - x) * (x + 1)),),
    "erf": (lambda y, x: (-x * x)("exp") * (2 / math.sqrt(math.pi)),),
    "erfc": (lambda y, x: (-x * x)("exp") * (-2 / math.sqrt(math.pi)),),
    "erfinv": (lambda y, x: (y * y)("exp") * (math.sqrt(math.pi) / 2),),
    "lgamma": (lambda y, x: x("digamma"),),
    "digamma": (lambda y, x: y.body.apply("zeta", 2, x),),
    "polygamma": (None, lambda y, n, x: (n + 1)("polygamma", x)),
    "zeta": (None, lambda y, s, q: -s * (s + 1)("zeta", q)),
    "i0e": (lambda y, x: x("i1e") - x("sign") * y,),
    "i1e": (lambda y, x: x("i0e") - x("sign") * y - y.body.apply("i_ratio", 1, x),),
    "i_ratio": (None, lambda y, n, x: x * (n + 1)("i_ratio", x) - x("sign") * y),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "softplus": (lambda y, x: x("sigmoid"),),
    "copysign": (lambda y, a, b: _unit_sign(a) * b("signbit")("select", -1, 1), None),
    "hypot": (lambda y, a, b: a / _nonzero(y), lambda y, a, b: b / _nonzero(y)),
    "pow": (
        # Only at a = 0 is the slope for b = 0 replaced: elsewhere it still varies with b.
        lambda y, a, b: b("eq", 0)("and", a("eq", 0))("select", 0, b * a("pow", b - 1)),
        lambda y, a, b: y * _nonzero(a)("log"),
    ),
    "atan2": (
        lambda y, a, b: b / a("hypot", b) / a("hypot", b),
        lambda y, a, b: -a / a("hypot", b) / a("hypot", b),
    ),
    "fmod": (lambda y, a, b: y.body.one, lambda y, a, b: ((y - a) / b)("round")),
}


def sum_present(*values: Any) -> Any:
    """Adds the values that are not None, which stands for a structural zero."""
    total = None
    for value in values:
        if value is not None:
            total = value if total is None else total + value
    return total


def _tangent(y: Term, tangents: Sequence[Term | None]) -> Term | None:
    """The derivative of a term, from those of its arguments, of which some is not None."""
    if y.op in _SLOPES:
        pairs = zip(_SLOPES[y.op], tangents)
        return sum_present(*(slope(y, *y.args) * t for slope, t in pairs if slope and t))
    if y.op == "select":
        return y.args[0]("select", tangents[1] or 0, tangents[2] or 0)
    if y.op == "neg":
        return tangents[0] and -tangents[0]
    if y.op not in ("add", "sub", "div", "damp", "min", "max"):
        return None
    (a, b), (da, db) = y.args, tangents
    if y.op == "add":
        return sum_present(da, db)
    if y.op == "sub":
        return sum_present(da, db and -db)
    if y.op == "div":
        return sum_present(da, db and -y("damp", db)) / b
    if y.op == "damp":
        return sum_present(da and da("damp", b), db and a("damp", db))
    wins, loses = ("gt", "lt") if y.op == "max" else ("lt", "gt")
    tie = a("eq", b)("select", sum_present(da, db) * 0.5, 0)
    return a(wins, b)("select", da or 0, a(loses, b)("select", db or 0, tie))


def partials(roots: Sequence[Term], leaf: Term) -> list[Term | None]:
    """The derivative of each root by one leaf, or None where that is structurally zero."""
    tangents: dict[Term, Term | None] = {leaf: leaf.body.one}
    for term in leaf.body.needed_for(roots):
        of_args = [tangents.get(arg) for arg in term.args]
        if any(of_args):
            tangents[term] = _tangent(term, of_args)
    return [tangents.get(root) for root in roots]
