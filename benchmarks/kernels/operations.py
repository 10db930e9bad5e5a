"""Counts a function's floating-point operations, from its jaxpr."""

from collections.abc import Callable
from math import prod

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from benchmarks.kernels.workloads import is_float

_NAMES = """abs add add_any cos div erf erf_inv exp expm1 integer_pow log log1p logistic max min mul
    neg pow rsqrt sin sqrt square sub tanh"""
_ELEMENTWISE = frozenset(_NAMES.split())


class _Uncountable(Exception):
    """The count depends on the data."""


def count(function: Callable[..., object], *args: jax.Array) -> float | None:
    """A division or an `exp` counts as one. None if there is a while loop."""
    try:
        return _in_jaxpr(jax.make_jaxpr(function)(*args))
    except _Uncountable:
        return None


def _in_jaxpr(jaxpr: Jaxpr) -> float:
    return sum(map(_in_equation, getattr(jaxpr, "jaxpr", jaxpr).eqns))


def _in_equation(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "while":
        raise _Uncountable
    if name == "custom_linear_solve":
        return _in_jaxpr(params["jaxprs"].solve)
    if bodies := list(jaxprs_in_params(params)):
        return params.get("length", 1) * max(map(_in_jaxpr, bodies))
    if not (equation.invars and equation.outvars and is_float(equation.outvars[0].aval)):
        return 0
    x, y = equation.invars[0].aval, equation.outvars[0].aval
    if name == "dot_general":
        terms = prod(x.shape[axis] for axis in params["dimension_numbers"][0][0])
        return y.size * (2 * terms - 1)
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return x.size - y.size
    if share := {"cholesky": 1 / 3, "lu": 2 / 3, "triangular_solve": 1}.get(name):
        return share * y.size * x.shape[-1]
    return y.size if name in _ELEMENTWISE else 0
