"""The JVP and transpose rules of the primitive, which try an op's sources in their order.

Between the author's own rules and the later sources come the other mode's rules, transposed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar

import jax
from jax.interpreters import ad

from jax_ops._base import _dtypes, _jax
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, Gaps, Point, Rank, Source, Unavailable
from jax_ops._core.derivatives.linear import (
    Linear,
    Way,
    attempt,
    instantiate,
    saved_p,
    select,
    spread,
    with_zeros,
    without_zeros,
)
from jax_ops._core.primitive import call_p

# Takes tangents of the operands and returns those of the results, or the reverse for cotangents.
Map = Callable[[Point, Gaps], Gaps]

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
        rules = [source for source in op.sources if source.rank in (Rank.RULE, Rank.LINEAR)]
        later = [source for source in op.sources if source.rank > Rank.LINEAR]
        kept = self._residuals(rules, bool(later))

        def ways(reverse: bool) -> tuple[Way, ...]:
            maps = _maps(rules, reverse)
            if (op, reverse) not in chain:
                longer = chain | {(op, reverse)}
                maps += [_transposed(rule, reverse, longer) for rule in _maps(rules, not reverse)]
            maps += _maps(later, reverse)
            return tuple(self._way(function, reverse, kept) for function in maps)

        names = dict.fromkeys((s.whole or s).name for s in select(self.wanted, self.call.specs))
        types = self._types(False), self._types(True)
        linear = Linear(op.schema, *types, ways(False), ways(True), arguments=tuple(names))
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

    def _residuals(self, rules: Sequence[Source], has_fallback: bool) -> list[bool]:
        """What the author's rules read, and the operands if a fallback may yet need them."""
        kept = [False] * len(self.avals)
        traces = []
        for reverse in (False, True):
            for function in _maps(rules, reverse):
                with suppress(Unavailable):
                    present = [True] * len(self._types(reverse))
                    traces.append(self._trace(function, reverse, present))
                    kept = [a or b for a, b in zip(kept, traces[-1].reads)]
        suffice = all(_is_differentiable(e) for t in traces for e in _jax.equations(t.jaxpr))
        # With no rule to say what the derivative depends on, it must depend on every operand, or
        # the next order would take it for a constant.
        if not traces or (has_fallback and not suffice):
            kept[: self.count] = [True] * self.count
        return kept

    def _way(self, function: Map, reverse: bool, kept: Sequence[bool]) -> Way:
        def way(residuals: Arrays, linear: Gaps) -> Gaps:
            # Told of zeros, a rule may read what it otherwise does not. It then gets real zeros.
            for fill in (False, True):
                given = instantiate(linear, self._types(reverse)) if fill else linear
                present = [x is not None for x in given]
                traced = self._trace(function, reverse, present)
                if all(select(traced.reads, kept)):
                    return traced(*spread(kept, residuals), *select(present, given))
            raise Unavailable("the arguments were not kept, since its own rules do not read them")

        return way


def _maps(sources: Sequence[Source], reverse: bool) -> list[Map]:
    """The methods for one mode, of the sources that have one."""
    name = "vjp" if reverse else "jvp"
    return [
        getattr(s, name) for s in sources if getattr(type(s), name) is not getattr(Source, name)
    ]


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


def _is_differentiable(equation: _jax.Equation) -> bool:
    if equation.primitive is call_p:
        return any(source.is_differentiable for source in equation.params["call"].op.sources)
    return equation.primitive is not saved_p and equation.primitive.name not in _OPAQUE


def _transposed(rule: Map, reverse: bool, chain: Chain) -> Map:
    """The other mode's rule is linear in its (co)tangents, so its own vjp there is this mode's."""

    def function(point: Point, linear: Gaps) -> Gaps:
        results = point.call.smooth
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


def _derivative(
    call: Call, avals: tuple[_jax.Aval, ...], wanted: tuple[bool, ...]
) -> tuple[Linear, list[bool]]:
    """Equal calls share one Linear, so that its rules are traced and lowered once."""
    cache, key = (
        call.op.derivatives,
        (call, avals, wanted, _chain.get(), _jax.option("jax_enable_x64"), _jax.generation()),
    )
    found = cache.get(key)
    if found is None:
        if len(cache) >= _CACHED_DERIVATIVES:
            cache.clear()
        found = cache[key] = _Ladder(call, avals, wanted).build(_chain.get())
    return found


def _primal(call: Call, operands: Arrays, wanted: Sequence[bool]) -> Arrays:
    for source in call.op.sources if any(wanted) else ():
        with suppress(Unavailable):
            return source.primal(call, operands, wanted)
    return call_p.bind(*operands, call=call)


def _jvp(operands: Arrays, tangents: Arrays, *, call: Call) -> tuple[Arrays, Arrays]:
    dots = without_zeros(tangents)
    wanted = tuple(dot is not None for dot in dots)
    for source in call.op.sources if any(wanted) else ():
        with suppress(Unavailable):
            results, pushed = source.instead(call, operands, dots)
            return results, with_zeros(pushed, results)
    results = _primal(call, operands, wanted)
    inexact = [_dtypes.is_inexact(result.dtype) for result in call.results]
    if not any(wanted) or not any(inexact):
        return results, with_zeros([None] * len(results), results)
    values = (*operands, *results)
    avals = tuple(map(jax.typeof, values))
    linear, kept = _derivative(call, avals, wanted)
    pushed = spread(inexact, linear(select(kept, values), select(wanted, dots)))
    if call.op.perturbs:
        pushed = [dot if moves else None for dot, moves in zip(pushed, call.op.perturbs(wanted))]
    return results, with_zeros(pushed, results)


def _transpose(
    cotangents: Sequence[_jax.MaybeLinear], *operands: _jax.MaybeLinear, call: Call
) -> Gaps:
    wanted = [ad.is_undefined_primal(x) for x in operands]
    arrays = [_jax.zeros(x.aval) if linear else x for x, linear in zip(operands, wanted)]
    given = without_zeros(cotangents)
    names = list(dict.fromkeys(spec.name for spec in select(wanted, call.specs)))
    results = [_jax.zeros(c.aval if type(c) is ad.Zero else jax.typeof(c)) for c in cotangents]
    point = Point(call, arrays, results, wanted)
    for source in call.op.sources:
        with suppress(Unavailable):
            return _apply(source.transpose, True, point, given)
    problem = (
        f"it is not known to be linear in {' and '.join(names)}, so it has no transpose "
        f"(linear_transpose). If it is, add def_transpose(rule, linear={names[0]!r})"
    )
    raise NotImplementedError(call.schema.explain(problem))


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
