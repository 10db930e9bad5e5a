"""Computes a call in plain JAX, from the user's reference or an elementwise op's recorded body."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._core import expression, keys
from jax_ops._core.call import Call, map_axis
from jax_ops._core.definition import Arrays, Gaps, Unavailable

Reference = Callable[[Call, Arrays], Gaps]  # Saved results are None.


def references(call: Call) -> list[Reference]:
    """In the order of the derivative ladder."""
    return [from_expression] * bool(call.op.expression) + [from_function] * bool(call.op.reference)


def evaluate(call: Call, operands: Arrays) -> Gaps:
    for reference in references(call):
        try:
            return reference(call, operands)
        except Unavailable:
            continue
    raise Unavailable(call.schema.explain("it has no reference. Add one with def_reference"))


def from_function(call: Call, operands: Arrays) -> Gaps:
    function = call.op.reference
    assert function

    def item(*arrays: jax.Array) -> list[Any]:
        values = call.flatten_result(function(*call.inputs(arrays), **call.attrs), "the reference")
        for result, value in zip(call.results, values):
            if not result.spec.saved and (value is None or jnp.shape(value) != result.core):
                got = "nothing" if value is None else f"shape {jnp.shape(value)}"
                problem = f"the reference returned {got} for one item of {result.spec.name}"
                raise ValueError(call.schema.explain(f"{problem}, where {result.core} is due"))
        return values

    def items(rank: int, *arrays: jax.Array) -> Any:
        return map_axis(lambda *xs: items(rank - 1, *xs), 0, *arrays) if rank else item(*arrays)

    return _conform(call, operands, items(call.rank, *operands))


def from_expression(call: Call, operands: Arrays, plain: bool = False) -> Gaps:
    """With `plain` it can be transposed, but lacks the guards against NaN in derivatives."""
    assert call.op.expression
    text = call.op.expression(call)
    numbers = [x for spec, x in zip(call.specs, operands) if not spec.key]
    with jax.numpy_dtype_promotion("standard"):
        dtype = _dtypes.compute(jnp.result_type(*numbers, *(r.dtype for r in call.results)))
    batch = call.batch_shape(operands)
    draws = []
    for spec, key in zip(call.specs, operands):
        if spec.key:
            draws = keys.draw(call, key, batch, expression.draw_kinds(text), dtype)
    values = expression.evaluate(text, [x.astype(dtype) for x in numbers], draws, plain=plain)
    return _conform(call, operands, [jnp.broadcast_to(value, batch) for value in values])


def _conform(call: Call, operands: Arrays, values: Gaps) -> Gaps:
    return [
        None
        if result.spec.saved
        else call.conform(value, shape, result.dtype, f"the reference's {result.spec.name}", True)
        for result, shape, value in zip(call.results, call.result_shapes(operands), values)
    ]
