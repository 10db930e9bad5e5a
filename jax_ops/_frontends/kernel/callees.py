"""Lets a generated kernel compute an op that someone wrote: by its reference, or by calling it."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ops import _compiler
from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import Unsupported
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.linear import Linear, derivative_p
from jax_ops._core.derivatives.references import Reference
from jax_ops._core.primitive import call_p, has_kernel
from jax_ops._native.custom_call import Options


def objection(equation: Equation) -> str | None:
    """Why a kernel should not make this call of an op, if it should not."""
    call = equation.params["call"]
    schema, avals = call.schema, [x.aval for x in (*equation.invars, *equation.outvars)]
    specs = (*schema.args, *schema.results)
    if sum(aval.size for aval in avals) > _compiler.LARGEST_CALL:
        return f"{schema.name} has a kernel of its own, and large arrays"
    if schema.is_random or any(spec.dims is None for spec in specs):
        return f"{schema.name} has a kernel of its own, and a key or arrays of any rank"
    return None


def unasked_objection(equation: Equation) -> str | None:
    """The same where nobody asked for a kernel. A reference lacks the checks of the op's own."""
    call = equation.params["call"]
    if call.op.source(Reference):
        return f"{call.schema.name} has a kernel of its own, which its reference would replace"
    return objection(equation)


def op_form(equation: Equation, platform: str, *operands: jax.Array, call: Call) -> Arrays:
    if call.op.has_reference or platform != "cpu" or not has_kernel(call, platform):
        values = jaxprs.plain_form(call_p)(*operands, call=call)
        reason = f"the reference of {call.schema.name} does not give its saved results"
        return [
            _compiler.refused_p.bind(y, reason=reason)[0] if result.spec.saved else y
            for y, result in zip(values, call.results)
        ]
    if obstacle := objection(equation):
        raise Unsupported(obstacle)
    return call.op.kernels[platform, call.dtypes](call, operands, 0)


def derivative_form(platform: str, *operands: jax.Array, linear: Linear) -> Arrays:
    try:
        return jaxprs.plain_form(derivative_p)(*operands, linear=linear)
    except NotImplementedError:
        return jaxprs.EXPANSIONS[derivative_p](platform, 1, *operands, linear=linear)


def custom_call_form(*operands: jax.Array, types: Sequence[_jax.Aval], options: Options) -> Any:
    names, arrays = options.attributes, (*operands, *types)
    if not names.keys() >= set(_compiler.CALLEE):
        raise Unsupported(f"{options.target} is an XLA handler")
    if names["library"].startswith("@jax_ops.op"):
        raise Unsupported(f"{names['op']} calls Python")
    is_plain = all(x.size and x.dtype not in _dtypes.HALVES and x.dtype.kind != "c" for x in arrays)
    if options.aliases or not is_plain:
        raise Unsupported(
            f"{names['op']} has a kernel of its own, and an array that is updated, empty, complex "
            "or of a half type"
        )
    callee = tuple(names[key] for key in _compiler.CALLEE)
    return _compiler.call_op_p.bind(*operands, callee=callee, types=tuple(types))
