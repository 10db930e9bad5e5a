"""Calls an author's derivative rules on the flat arrays of a call, and checks what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_ops._base import _dtypes, _jax
from jax_ops._core import primitive
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps
from jax_ops._core.derivatives.linear import saved_p


@dataclass(frozen=True)
class Point:
    """Where a derivative is taken."""

    call: Call
    operands: Arrays
    results: Arrays
    wanted: Sequence[bool]  # The operands that are perturbed.

    def outputs(self) -> Any:
        def guarded(result: Any, array: jax.Array) -> jax.Array:
            if not result.spec.saved:
                return array
            return saved_p.bind(array, call=self.call, name=result.spec.name)[0]

        return self.call.outputs(map(guarded, self.call.results, self.results))


# Takes tangents of the operands and returns those of the results, or the reverse for cotangents.
Map = Callable[[Point, Gaps], Gaps]


def _filled(values: Gaps, arrays: Arrays) -> Gaps:
    """Zeros in the gaps, but for integers, which have no tangent."""
    return [
        _jax.zeros(jax.typeof(x)) if value is None and _dtypes.is_inexact(x.dtype) else value
        for value, x in zip(values, arrays)
    ]


def jvp_rule(point: Point, tangents: Gaps) -> Gaps:
    call, rule = point.call, point.call.op.jvp
    assert rule
    given = call.inputs(tangents if rule.symbolic_zeros else _filled(tangents, point.operands))
    returned = rule.function(call.inputs(point.operands), point.outputs(), given, **call.attrs)
    if returned is None:
        raise TypeError(call.schema.explain("its jvp rule returned None. Return the tangents"))
    return call.flatten_result(returned, "its jvp rule")


def vjp_rule(point: Point, cotangents: Gaps) -> Gaps:
    call, rule = point.call, point.call.op.vjp
    assert rule
    given = call.result(cotangents if rule.symbolic_zeros else _filled(cotangents, point.results))
    extra = {"wanted": call.inputs(point.wanted)} if rule.symbolic_zeros else {}
    inputs = call.inputs(point.operands)
    returned = rule.function(inputs, point.outputs(), given, **call.attrs, **extra)
    if returned is None:
        raise TypeError(call.schema.explain("its vjp rule returned None. Return the cotangents"))
    return call.flatten_inputs(returned, "its vjp rule")


def _linear_arguments(point: Point) -> dict[str, list[int]]:
    """The operands of each argument that is perturbed."""
    specs = point.call.specs
    names = dict.fromkeys(spec.name for spec, wanted in zip(specs, point.wanted) if wanted)
    return {name: [k for k, spec in enumerate(specs) if spec.name == name] for name in names}


def linear_jvp(point: Point, tangents: Gaps) -> Gaps:
    """An op that is linear in an argument is its own derivative there."""
    dots = _filled(tangents, point.operands)
    total: Gaps = [None] * len(point.results)
    for own in _linear_arguments(point).values():
        arrays: list[Any] = [dots[k] if k in own else x for k, x in enumerate(point.operands)]
        terms = zip(total, primitive.bind(point.call, arrays), point.call.results)
        total = [None if r.spec.saved else b if a is None else a + b for a, b, r in terms]
    return total


def transpose_rules(point: Point, cotangents: Gaps) -> Gaps:
    call = point.call
    given = call.result(_filled(cotangents, point.results))
    pulled: list[jax.Array | None] = [None] * len(point.operands)
    for name, own in _linear_arguments(point).items():
        inputs = call.inputs(
            jax.ShapeDtypeStruct(x.shape, x.dtype) if k in own else x
            for k, x in enumerate(point.operands)
        )
        returned = call.op.transposes[name](inputs, given, **call.attrs)
        if returned is None:
            problem = f"its transpose rule for {name} returned None. Return the cotangent"
            raise TypeError(call.schema.explain(problem))
        values = tuple(returned if arg.name == name else None for arg in call.schema.args)
        flat = call.flatten_inputs(values, f"its transpose rule for {name}")
        for k in own:
            pulled[k] = flat[k]
    return pulled
