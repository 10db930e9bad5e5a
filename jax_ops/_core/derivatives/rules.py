"""The author's rules as sources: calls them on flat arrays, and checks what they return."""

from dataclasses import dataclass, field

import jax

from jax_ops._base import _dtypes, _jax
from jax_ops._core import primitive
from jax_ops._core.definition import (
    Arrays,
    Definition,
    Gaps,
    Point,
    Rank,
    Source,
    Unavailable,
    UserFunction,
)
from jax_ops._core.derivatives.linear import saved_p, spread
from jax_ops._core.view import View
from jax_ops._schema import storage


@dataclass
class Rule(Source):
    rank = Rank.RULE
    function: UserFunction
    symbolic_zeros: bool = False
    on_parts: bool = False  # As View has it.


class JvpRule(Rule):
    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        call, view = point.call, _view(point, self.on_parts)
        given = tangents if self.symbolic_zeros else _filled(tangents, point.operands)
        returned = self.function(view.inputs, view.outputs, view.like_inputs(given), **call.attrs)
        if returned is None:
            raise TypeError(call.schema.explain("its jvp rule returned None. Return the tangents"))
        return view.flat_result(returned, "its jvp rule")


class VjpRule(Rule):
    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        call, view = point.call, _view(point, self.on_parts)
        given = cotangents if self.symbolic_zeros else _filled(cotangents, point.results)
        options = (
            {**call.attrs, "wanted": view.flags(point.wanted)}
            if self.symbolic_zeros
            else call.attrs
        )
        returned = self.function(view.inputs, view.outputs, view.like_result(given), **options)
        if returned is None:
            problem = "its vjp rule returned None. Return the cotangents"
            raise TypeError(call.schema.explain(problem))
        return view.flat_inputs(returned, "its vjp rule")


@dataclass
class TransposeRules(Source):
    """A rule for each argument that the op is linear in."""

    rank = Rank.LINEAR
    by_argument: dict[str, Rule] = field(default_factory=dict)

    @classmethod
    def extend(cls, op: Definition, argument: str, rule: Rule) -> None:
        rules = op.source(cls) or cls()
        rules.by_argument[storage.values_of(op.schema, argument)] = rule
        op.add(rules)

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        """An op that is linear in an argument is its own derivative there."""
        dots = _filled(tangents, point.operands)
        total: Gaps = [None] * len(point.results)
        for own in self._arguments(point).values():
            mask = [k in own for k in range(len(dots))]
            arrays = spread(mask, [dots[k] for k in own], point.operands)
            terms = zip(total, primitive.bind(point.call, arrays), point.call.results)
            total = [None if r.spec.saved else b if a is None else a + b for a, b, r in terms]
        return total

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        call = point.call
        pulled: list[jax.Array | None] = [None] * len(point.operands)
        for name, own in self._arguments(point).items():
            rule, spec = self.by_argument[name], call.specs[own[0]]
            view = View(call, point.operands, point.results, rule.on_parts)
            inputs = view.like_inputs(
                jax.ShapeDtypeStruct(x.shape, x.dtype) if k in own else x
                for k, x in enumerate(point.operands)
            )
            given = view.like_result(_filled(cotangents, point.results))
            returned = rule.function(inputs, given, **call.attrs)
            linear = name if rule.on_parts else (spec.whole or spec).name
            source = f"its transpose rule for {linear}"
            if returned is None:
                raise TypeError(
                    call.schema.explain(f"{source} returned None. Return the cotangent")
                )
            values = tuple(returned if arg == linear else None for arg in view.named)
            flat = view.flat_inputs(values, source)
            for k in own:
                pulled[k] = flat[k]
        return pulled

    def transpose(self, point: Point, cotangents: Gaps) -> Gaps:
        if len(self._arguments(point)) > 1:
            raise Unavailable
        return self.vjp(point, cotangents)

    def _arguments(self, point: Point) -> dict[str, list[int]]:
        """The operands of each argument that is perturbed."""
        specs = point.call.specs
        names = dict.fromkeys(spec.name for spec, wanted in zip(specs, point.wanted) if wanted)
        if not names.keys() <= self.by_argument.keys():
            raise Unavailable
        return {name: [k for k, spec in enumerate(specs) if spec.name == name] for name in names}


def _view(point: Point, on_parts: bool) -> View:
    results = [
        saved_p.bind(y, call=point.call, name=result.spec.name)[0] if result.spec.saved else y
        for result, y in zip(point.call.results, point.results)
    ]
    return View(point.call, point.operands, results, on_parts)


def _filled(values: Gaps, arrays: Arrays) -> Gaps:
    """Zeros in the gaps, but for integers, which have no tangent."""
    return [
        _jax.zeros(jax.typeof(x)) if value is None and _dtypes.is_inexact(x.dtype) else value
        for value, x in zip(values, arrays)
    ]
