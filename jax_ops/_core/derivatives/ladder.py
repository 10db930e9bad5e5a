"""The JVP and transpose rules of the primitive: which sources a derivative has, and what they keep.

In each mode the order is the author's rule, the other mode's rule transposed, a generated
derivative kernel, and a reference.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import jax
from jax.interpreters import ad

from jax_ops._base import _dtypes, _jax
from jax_ops._core import reference
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, Gaps, Unavailable
from jax_ops._core.derivatives import rules
from jax_ops._core.derivatives.linear import (
    Linear,
    Source,
    attempt,
    differentiate,
    instantiate,
    saved_p,
    select,
    spread,
    with_zeros,
    without_zeros,
)
from jax_ops._core.derivatives.rules import Map, Point
from jax_ops._core.primitive import call_p

# The rules that are being transposed. A rule may call its own op, whose derivative must then not
# be sought from the same transposition.
Chain = frozenset[tuple[Definition, bool]]
_chain: ContextVar[Chain] = ContextVar("transposing", default=frozenset())

_CACHED_DERIVATIVES = 128

# Primitives that JAX cannot differentiate in both modes.
_OPAQUE = {
    "pure_callback",
    "io_callback",
    "buffer_callback",
    "ffi_call",
    "while",
    "custom_vjp_call",
}


class _Ladder:
    def __init__(self, call: Call, avals: Sequence[_jax.Aval], wanted: Sequence[bool]) -> None:
        self.call, self.wanted = call, wanted
        self.avals = avals  # Of the operands, then the results.
        self.count = len(wanted)
        self.inexact = [_dtypes.is_inexact(result.dtype) for result in call.results]

    def build(self, chain: Chain) -> tuple[Linear, list[bool]]:
        """Returns the derivative, and which operands and results are its residuals."""
        op = self.call.op
        is_linear = all(s.name in op.transposes for s in select(self.wanted, self.call.specs))
        own: dict[bool, list[Map]] = {
            False: select([bool(op.jvp), is_linear], [rules.jvp_rule, rules.linear_jvp]),
            True: select([bool(op.vjp), is_linear], [rules.vjp_rule, rules.transpose_rules]),
        }
        kept = self._residuals(own)

        def sources(reverse: bool) -> tuple[Source, ...]:
            maps = list(own[reverse])
            if (op, reverse) not in chain:
                longer = chain | {(op, reverse)}
                maps += [_transposed(rule, reverse, longer) for rule in own[not reverse]]
            maps += _fallbacks(self.call, reverse)
            return tuple(self._source(function, reverse, kept) for function in maps)

        linear = Linear(
            self.call.schema, self._types(False), self._types(True), sources(False), sources(True)
        )
        return linear, kept

    def _types(self, reverse: bool) -> tuple[_jax.Aval, ...]:
        """Of the linear inputs in a mode."""
        mask = self.inexact if reverse else self.wanted
        return tuple(select(mask, self.avals[self.count :] if reverse else self.avals))

    def _trace(self, function: Map, reverse: bool, present: Sequence[bool]) -> _jax.Traced:
        """Traces a map as a function of all operands and results, and then the linear inputs."""

        def run(*arrays: jax.Array) -> Gaps:
            values, given = arrays[: len(self.avals)], spread(present, arrays[len(self.avals) :])
            linear = spread(self.inexact if reverse else self.wanted, given)
            point = Point(self.call, values[: self.count], values[self.count :], self.wanted)
            results = _apply(function, reverse, point, linear)
            return select(self.wanted if reverse else self.inexact, results)

        return _jax.Traced(run, [*self.avals, *select(present, self._types(reverse))])

    def _residuals(self, own: dict[bool, list[Map]]) -> list[bool]:
        """What the author's rules read, and the operands if a fallback may yet need them."""
        kept = [False] * len(self.avals)
        traces = []
        for reverse, maps in own.items():
            for function in maps:
                with suppress(Unavailable):
                    present = [True] * len(self._types(reverse))
                    traces.append(self._trace(function, reverse, present))
                    kept = [a or b for a, b in zip(kept, traces[-1].reads)]
        op = self.call.op
        suffice = all(_is_differentiable(e) for t in traces for e in _jax.equations(t.jaxpr))
        # With no rule to say what the derivative depends on, it must depend on every operand, or
        # the next order would take it for a constant.
        if not traces or (not suffice and (op.has_reference or op.automatic_jvp)):
            kept[: self.count] = [True] * self.count
        return kept

    def _source(self, function: Map, reverse: bool, kept: Sequence[bool]) -> Source:
        def source(residuals: Arrays, linear: Gaps) -> Gaps:
            # Told of zeros, a rule may read what it otherwise does not. It then gets real zeros.
            for fill in (False, True):
                given = instantiate(linear, self._types(reverse)) if fill else linear
                present = [x is not None for x in given]
                traced = self._trace(function, reverse, present)
                if all(select(traced.reads, kept)):
                    return traced(*spread(kept, residuals), *select(present, given))
            raise Unavailable("the arguments were not kept, since its own rules do not read them")

        return source


def _apply(function: Map, reverse: bool, point: Point, linear: Gaps) -> Gaps:
    """Runs a map, and gives what it returns the shapes and dtypes that are due."""
    if reverse:
        linear = [None if r.spec.saved else x for r, x in zip(point.call.results, linear)]
    if all(x is None for x in linear):
        return [None] * len(point.operands if reverse else point.results)

    def run(call: Call, operands: Arrays, results: Arrays, given: Gaps) -> Gaps:
        inner = Point(call, operands, results, point.wanted)
        return _conform(inner, reverse, function(inner, given))

    values = point.call.per_example(run, point.operands, point.results, linear)
    return _conform(point, reverse, values)


def _conform(point: Point, reverse: bool, values: Gaps) -> Gaps:
    call = point.call
    if reverse:
        labels = [f"the cotangent of {spec.name}" for spec in call.specs]
        arrays, due = point.operands, point.wanted
    else:
        labels = [f"the tangent of {result.spec.name}" for result in call.results]
        arrays, due = point.results, [_dtypes.is_inexact(y.dtype) for y in point.results]
    return [
        call.conform(value, x.shape, x.dtype, label, spread=not reverse)
        if value is not None and is_due
        else None
        for value, x, label, is_due in zip(values, arrays, labels, due)
    ]


def _is_differentiable(equation: Any) -> bool:
    if equation.primitive is call_p:
        op = equation.params["call"].op
        return bool(op.has_reference or op.jvp or op.vjp or op.transposes)
    return equation.primitive is not saved_p and equation.primitive.name not in _OPAQUE


def _transposed(rule: Map, reverse: bool, chain: Chain) -> Map:
    """The other mode's rule is linear in its (co)tangents, so its own vjp there is this mode's."""

    def function(point: Point, linear: Gaps) -> Gaps:
        results = [_dtypes.is_inexact(r.dtype) and not r.spec.saved for r in point.call.results]
        mask, arrays = (point.wanted, point.operands) if reverse else (results, point.results)
        targets = point.results if reverse else point.operands
        present = [x is not None for x in linear]

        def other(*given: jax.Array) -> Arrays:
            values = _conform(point, not reverse, rule(point, spread(mask, given)))
            return select(present, instantiate(values, [jax.typeof(x) for x in targets]))

        token = _chain.set(chain)
        try:
            with attempt(f"transposing its {'jvp' if reverse else 'vjp'} rule"):
                # Not at 0, where a rule's guard against 0 * inf would switch it off.
                ones = [_jax.zeros(jax.typeof(x)) + 1 for x in select(mask, arrays)]
                return spread(mask, jax.vjp(other, *ones)[1](select(present, linear)))
        finally:
            _chain.reset(token)

    return function


def _fallbacks(call: Call, reverse: bool) -> list[Map]:
    jvp, vjp = call.op.automatic_jvp, call.op.automatic_vjp
    maps: list[Map] = []
    if reverse and vjp:
        maps.append(lambda at, cotangents: vjp(at.call, at.operands, cotangents, at.wanted))
    if not reverse and jvp:
        maps.append(lambda at, tangents: jvp(at.call, at.operands, tangents))
    return maps + [_through(function, reverse) for function in reference.references(call)]


def _through(evaluate: reference.Reference, reverse: bool) -> Map:
    def function(point: Point, linear: Gaps) -> Gaps:
        call = point.call
        smooth = [_dtypes.is_inexact(r.dtype) and not r.spec.saved for r in call.results]
        mask = point.wanted if reverse else [x is not None for x in linear]
        forward, backward = differentiate(
            lambda *xs: select(smooth, evaluate(call, xs)), mask, "its reference"
        )
        if reverse:
            return spread(mask, backward(point.operands, select(smooth, linear)))
        return spread(smooth, forward(point.operands, select(mask, linear)))

    return function


def _derivative(
    call: Call, avals: tuple[_jax.Aval, ...], wanted: tuple[bool, ...]
) -> tuple[Linear, list[bool]]:
    """Equal calls share one Linear, so that its rules are traced and lowered once."""
    cache, key = (
        call.op.derivatives,
        (call, avals, wanted, _chain.get(), _jax.option("jax_enable_x64")),
    )
    found = cache.get(key)
    if found is None:
        if len(cache) >= _CACHED_DERIVATIVES:
            cache.clear()
        found = cache[key] = _Ladder(call, avals, wanted).build(_chain.get())
    return found


def _jvp(operands: Arrays, tangents: Sequence[Any], *, call: Call) -> Any:
    results = call_p.bind(*operands, call=call)
    dots = without_zeros(tangents)
    wanted = tuple(dot is not None for dot in dots)
    inexact = [_dtypes.is_inexact(result.dtype) for result in call.results]
    if not any(wanted) or not any(inexact):
        return results, with_zeros([None] * len(results), results)
    values = (*operands, *results)
    avals = tuple(map(jax.typeof, values))
    linear, kept = _derivative(call, avals, wanted)
    pushed = linear(select(kept, values), select(wanted, dots))
    return results, with_zeros(spread(inexact, pushed), results)


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> Gaps:
    wanted = [ad.is_undefined_primal(x) for x in operands]
    arrays = [_jax.zeros(x.aval) if linear else x for x, linear in zip(operands, wanted)]
    given = without_zeros(cotangents)
    names = list(dict.fromkeys(spec.name for spec in select(wanted, call.specs)))
    results = [_jax.zeros(c.aval if type(c) is ad.Zero else jax.typeof(c)) for c in cotangents]
    point = Point(call, arrays, results, wanted)
    if len(names) == 1 and names[0] in call.op.transposes:
        return _apply(rules.transpose_rules, True, point, given)
    plain = lambda call, xs: reference.from_expression(call, xs, plain=True)  # noqa: E731
    for evaluate in [plain] * bool(call.op.expression) + [reference.from_function] * bool(
        call.op.reference
    ):
        try:
            return _apply(_linear_reference(evaluate), True, point, given)
        except Unavailable:
            continue
    problem = (
        f"it is not known to be linear in {' and '.join(names)}, so it has no transpose "
        f"(linear_transpose). If it is, add def_transpose(rule, linear={names[0]!r})"
    )
    raise NotImplementedError(call.schema.explain(problem))


def _linear_reference(evaluate: Callable[..., Gaps]) -> Map:
    def function(point: Point, cotangents: Gaps) -> Gaps:
        present = [cotangent is not None for cotangent in cotangents]

        def linear(*xs: jax.Array) -> Gaps:
            return select(present, evaluate(point.call, spread(point.wanted, xs, point.operands)))

        with attempt("transposing its reference"):
            transposed = jax.linear_transpose(linear, *select(point.wanted, point.operands))
            return spread(point.wanted, transposed(select(present, cotangents)))

    return function


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
