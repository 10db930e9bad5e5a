"""The first derivatives of an elementwise body, from the kernel that runs it on dual numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import (
    Arrays,
    Definition,
    Gaps,
    Point,
    Rank,
    Source,
    Unavailable,
)
from jax_ops._core.derivatives.references import RecordedBody
from jax_ops._core.recorded.solvers import require_plain_steps
from jax_ops._schema import Array, Attribute, Schema


def _require(derived: Definition, call: Call) -> None:
    if call.dtypes not in derived.served:
        raise Unavailable("it has no generated derivative kernel for these dtypes")
    if body := call.op.source(RecordedBody):
        require_plain_steps(body.record(call))


class ElementwiseDerivative(Source):
    """The fused kernel for the first derivatives of an elementwise body."""

    rank = Rank.GENERATED
    is_differentiable = False

    def __init__(self, schema: Schema) -> None:
        self.modes = _Mode(schema, reverse=False), _Mode(schema, reverse=True)

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        call = point.call
        given = [t for spec, t in zip(call.specs, tangents) if not spec.key]
        inexact = [_dtypes.is_inexact(r.dtype) for r in call.results]
        return self.modes[0].run(call, point.operands, given, inexact)

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        call = point.call
        numbers = [want for spec, want in zip(call.specs, point.wanted) if not spec.key]
        pulled = iter(self.modes[1].run(call, point.operands, cotangents, numbers))
        return [None if spec.key else next(pulled) for spec in call.specs]


class _Mode:
    """One mode of the fused derivative kernel, as an op of its own."""

    def __init__(self, schema: Schema, reverse: bool) -> None:
        self.reverse = reverse
        args = tuple(replace(arg, mut=False) for arg in schema.args)
        numbers = [arg for arg in args if not arg.key]

        def linear(spec: Array, like: str | None = None) -> Array:
            return Array(f"d.{spec.name}", spec.dtype, (), optional=True, like=like)

        if reverse:
            given = [linear(spec) for spec in schema.outputs]
            results = [linear(spec, like=spec.name) for spec in numbers]
        else:
            given = [linear(spec) for spec in numbers]
            results = [linear(spec, like=spec.like) for spec in schema.outputs]
        # The kernel reads the op's own attributes from the front, and the mode from the back.
        extra = Attribute("d.wanted", "bool", is_list=True), Attribute("d.reverse", "bool")
        name = f"{schema.name}.{'vjp' if reverse else 'jvp'}"
        derived = Schema(name, (*args, *given), (*schema.attrs, *extra), tuple(results), False)

        def leave_out(_items: Any, attrs: Attrs, _sizes: Any) -> dict[str, None]:
            return {r.name: None for r, wanted in zip(results, attrs["d.wanted"]) if not wanted}

        self.definition = Definition(derived, shape_functions=[leave_out])

    def slot_dtypes(self, dtype: np.dtype) -> list[np.dtype]:
        schema = self.definition.schema
        return [np.dtype(np.uint32) if a.key else dtype for a in (*schema.args, *schema.results)]

    def run(self, call: Call, operands: Arrays, linear: Gaps, wanted: Sequence[bool]) -> Gaps:
        _require(self.definition, call)
        attrs = Attrs(
            self.definition, {**call.attrs, "d.wanted": wanted, "d.reverse": self.reverse}
        )
        derived, results = primitive.apply(self.definition, [*operands, *linear], attrs)
        return derived.grouped(results)
