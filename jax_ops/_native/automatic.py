"""Derivatives from the kernels that the C++ header generates by running a body on dual numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._base.errors import SchemaError
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import (
    Arrays,
    Definition,
    DTypes,
    Gaps,
    Point,
    Rank,
    Source,
    Unavailable,
)
from jax_ops._schema import Array, Attribute, DTypeSpec, Schema, Size


def _require(derived: Definition, call: Call) -> None:
    if call.dtypes not in derived.served:
        raise Unavailable("it has no generated derivative kernel for these dtypes")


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


class EachDerivative(Source):
    """An `.each` body on dual numbers. Its arrays are packed as JO_PURPOSE_DERIVATIVE describes."""

    rank = Rank.GENERATED
    is_differentiable = False

    def __init__(self, schema: Schema) -> None:
        if any(result.like for result in schema.results):
            raise SchemaError(schema.explain(".autodiff() cannot sum a `like` result. Add a rule"))
        self._schema = schema
        self._by_dtypes: dict[DTypes, Definition] = {}

    def definition(self, dtypes: DTypes, slot_dtypes: Sequence[np.dtype]) -> Definition:
        """The op that the dual kernels of these dtypes belong to."""
        if dtypes not in self._by_dtypes:
            schema, variables = self._schema, dict(zip(self._schema.variables, dtypes))

            def packed(spec: Array, dtype: np.dtype) -> Array:
                is_dual = dtype.kind == "u" and _dtypes.is_inexact(spec.dtype.resolve(variables))
                dims = (*spec.dims, Size(3)) if is_dual and spec.dims is not None else spec.dims
                return replace(spec, dtype=DTypeSpec(dtype.name), dims=dims)

            args = tuple(map(packed, schema.args, slot_dtypes))
            results = tuple(
                map(packed, schema.results, slot_dtypes[len(slot_dtypes) - len(schema.results) :])
            )
            if any(r.fill and r.dims != s.dims for r, s in zip(results, schema.results)):
                problem = ".autodiff() needs float results that are unfilled, or filled with 0"
                raise SchemaError(schema.explain(problem))
            self._by_dtypes[dtypes] = Definition(
                replace(schema, name=f"{schema.name}.jvp", args=args, results=results)
            )
        return self._by_dtypes[dtypes]

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        call, operands = point.call, point.operands
        if call.dtypes not in self._by_dtypes:
            raise Unavailable("it has no generated derivative kernel for these dtypes")
        derived = self._by_dtypes[call.dtypes]
        types = {spec.name: spec for spec in derived.schema.args}
        arrays = []
        for spec, operand, tangent in zip(call.specs, operands, tangents):
            dtype = types[spec.name].dtype.resolve({})
            if _is_dual(operand.dtype, dtype):
                arrays.append(_pack(operand, tangent, dtype))
            elif tangent is None:
                arrays.append(_opaque(lambda x: x)(operand).astype(dtype))
            else:
                raise Unavailable(f".autodiff() does not follow {spec.name}, whose dtype is fixed")

        outputs = {spec.name: spec for spec in derived.schema.outputs}
        results = []
        for result in call.results:
            spec = outputs[result.spec.name]
            dtype = spec.dtype.resolve({})
            if _dtypes.is_inexact(dtype) and not spec.saved:
                raise Unavailable(f".autodiff() does not follow {spec.name}, whose dtype is fixed")
            core = result.core + (3,) * _is_dual(result.dtype, dtype)
            results.append(replace(result, spec=spec, core=core, dtype=dtype))
        values = primitive.bind(
            replace(call, op=derived, dtypes=(), results=tuple(results)), arrays
        )
        return [
            _unpack(value) if _is_dual(result.dtype, value.dtype) else None
            for result, value in zip(call.results, values)
        ]


def _is_dual(dtype: np.dtype, taken: np.dtype) -> bool:
    return _dtypes.is_inexact(dtype) and taken.kind == "u"


def _opaque(function: Callable[..., Any]) -> Any:
    """JAX takes a bit cast for a constant, which would make the next order silently zero."""

    def refuse(*_: Any) -> Any:
        raise Unavailable(".autodiff() gives first derivatives in forward mode only")

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


def _pack(value: jax.Array, tangent: jax.Array | None, dtype: np.dtype) -> jax.Array:
    floats = [value, _jax.zeros(jax.typeof(value)) if tangent is None else tangent]
    floats = _opaque(lambda *xs: [x.astype(_dtypes.compute(x.dtype)) for x in xs])(*floats)
    bits = [jax.lax.bitcast_convert_type(x, dtype) for x in floats]
    return jnp.stack([*bits, jnp.full_like(bits[0], tangent is not None)], axis=-1)


def _unpack(packed: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed[..., 1], f"float{8 * packed.dtype.itemsize}")
