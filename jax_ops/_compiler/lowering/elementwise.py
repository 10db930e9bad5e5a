"""Lowers the operations that work on each element alone.

A half type is computed in float32, as XLA's fusions do. A value is rounded to the type only where
the rounding decides something: in a conversion to it, a comparison or the like, and at a barrier.
"""

from collections.abc import Sequence

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler.lowering.arrays import Array, Lazy, Position, cuts_of, reads_of, strided_of
from jax_ops._compiler.lowering.scope import Scope
from jax_ops._compiler.operations import COMPARISONS, OPERATIONS, PREDICATES
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Register
from jax_ops._compiler.tensor.flow import Instruction

_DISCONTINUOUS = PREDICATES | {"convert", "bitcast", "floor", "ceil", "trunc", "round", "fmod"}
_DISCONTINUOUS |= {"sign", "barrier"}
ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "ne": "xor"}
_BITS = np.dtype(np.uint16)


def lower(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    arrays, name, b = list(map(scope.in_pieces, instruction.inputs)), instruction.kind, scope.b
    shape, dtype = instruction.outputs[0].shape, instruction.outputs[0].dtype
    if name == "barrier" and dtype not in _dtypes.HALVES:
        return arrays
    distinct = list(dict.fromkeys(arrays))
    cost = sum(array.cost for array in distinct) + OPERATIONS[name].cost
    reads, strided = reads_of(*distinct, in_place=True), strided_of(len(shape), distinct)
    is_widened = name == "convert" and dtype in (np.float32, np.float64)

    def result(k: int) -> Lazy:
        def element(position: Position) -> Register:
            values = [array.at(position if array.shape else ()) for array in arrays]
            if name == "complex_sqrt":  # XLA takes -0 for 0, so the root of -1 is always i.
                values[1] = b.op("add", values[1], b.constant(0, dtype))
            if len(instruction.outputs) > 1:
                return b.ops(name, values, dtype)[k]
            if name in _DISCONTINUOUS and not is_widened:
                values = [rounded(b, value, array.dtype) for value, array in zip(values, arrays)]
            return _apply(b, name, values, arrays[-1].dtype, dtype)

        return Lazy(b, shape, dtype, element, cost, reads, strided, cuts_of(distinct))

    return [result(k) for k in range(len(instruction.outputs))]


def rounded(b: Builder, value: Register, dtype: np.dtype) -> Register:
    if dtype not in _dtypes.HALVES:
        return value
    if value.constant is not None:
        with np.errstate(over="ignore"):
            return b.constant(value.constant.astype(dtype), value.dtype)
    return b.rounded(value, dtype)


def combine(b: Builder, name: str, x: Register, y: Register) -> Register:
    """A binary operation, at any dtype."""
    if x.dtype == BOOL and name == "eq":
        return b.op("not", b.op("xor", x, y))
    if x.dtype == BOOL and name in COMPARISONS and name != "ne":
        return b.op(name, convert(b, x, INDEX), convert(b, y, INDEX))
    return b.op(ON_BOOLS.get(name, name) if x.dtype == BOOL else name, x, y)


def convert(b: Builder, value: Register, dtype: np.dtype) -> Register:
    held = _dtypes.compute(dtype)
    if value.dtype == BOOL != dtype:
        return b.op("select", value, b.constant(1, held), b.constant(0, held))
    if dtype == BOOL != value.dtype:
        return b.op("ne", value, b.constant(0, value.dtype))
    return rounded(b, b.op("convert", value, dtype=held), dtype)


def _apply(
    b: Builder, name: str, values: list[Register], source: np.dtype, dtype: np.dtype
) -> Register:
    if name == "barrier":
        return values[0]
    if name == "convert":
        return convert(b, values[0], dtype)
    if name == "bitcast":
        bits = values[0]
        if source in _dtypes.HALVES:
            bits = b.op(f"{source}_bits", bits, dtype=_BITS)
        if dtype not in _dtypes.HALVES:
            return b.op("bitcast", bits, dtype=dtype)
        return b.op(f"{dtype}_from_bits", b.op("bitcast", bits, dtype=_BITS), dtype=_dtypes.FLOAT32)
    return combine(b, name, *values) if len(values) == 2 else b.op(name, *values)
