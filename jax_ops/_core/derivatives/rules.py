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


@dataclass
class Rule(Source):
    rank = Rank.RULE
    function: UserFunction
    symbolic_zeros: bool = False


class JvpRule(Rule):
    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        call = point.call
        given = call.inputs(tangents if self.symbolic_zeros else _filled(tangents, point.operands))
        returned = self.function(call.inputs(point.operands), _outputs(point), given, **call.attrs)
        if returned is None:
            raise TypeError(call.schema.explain("its jvp rule returned None. Return the tangents"))
        return call.flatten_result(returned, "its jvp rule")


class VjpRule(Rule):
    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        call = point.call
        if not self.symbolic_zeros:
            cotangents = _filled(cotangents, point.results)
        extra = {"wanted": call.inputs(point.wanted)} if self.symbolic_zeros else {}
        inputs, given = call.inputs(point.operands), call.result(cotangents)
        returned = self.function(inputs, _outputs(point), given, **call.attrs, **extra)
        if returned is None:
            problem = "its vjp rule returned None. Return the cotangents"
            raise TypeError(call.schema.explain(problem))
        return call.flatten_inputs(returned, "its vjp rule")


@dataclass
class TransposeRules(Source):
    """A rule for each argument that the op is linear in."""

    rank = Rank.LINEAR
    by_argument: dict[str, UserFunction] = field(default_factory=dict)

    @classmethod
    def extend(cls, op: Definition, argument: str, function: UserFunction) -> None:
        rules = op.source(cls) or cls()
        rules.by_argument[argument] = function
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
        given = call.result(_filled(cotangents, point.results))
        pulled: list[jax.Array | None] = [None] * len(point.operands)
        for name, own in self._arguments(point).items():
            inputs = call.inputs(
                jax.ShapeDtypeStruct(x.shape, x.dtype) if k in own else x
                for k, x in enumerate(point.operands)
            )
            returned = self.by_argument[name](inputs, given, **call.attrs)
            if returned is None:
                problem = f"its transpose rule for {name} returned None. Return the cotangent"
                raise TypeError(call.schema.explain(problem))
            values = tuple(returned if arg.name == name else None for arg in call.schema.args)
            flat = call.flatten_inputs(values, f"its transpose rule for {name}")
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


def _outputs(point: Point) -> object:
    call = point.call
    return call.outputs(
        saved_p.bind(y, call=call, name=result.spec.name)[0] if result.spec.saved else y
        for result, y in zip(call.results, point.results)
    )


def _filled(values: Gaps, arrays: Arrays) -> Gaps:
    """Zeros in the gaps, but for integers, which have no tangent."""
    return [
        _jax.zeros(jax.typeof(x)) if value is None and _dtypes.is_inexact(x.dtype) else value
        for value, x in zip(values, arrays)
    ]
