"""Lowers the operations that work on each element alone.

A half type is computed in float32, as XLA's fusions do. A value is rounded to the type only where
the rounding decides something: in a conversion to it, a comparison or the like, and when a loop
carries it.
"""

from collections.abc import Sequence

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._codegen.arrays import Array, Lazy, Position, reads_of
from jax_ops._codegen.builder import Builder
from jax_ops._codegen.graph import Node
from jax_ops._codegen.ir import BOOL, INDEX, Value
from jax_ops._codegen.operations import COMPARISONS, OPERATIONS
from jax_ops._codegen.scope import Scope

_DISCONTINUOUS = COMPARISONS | {"convert", "bitcast", "floor", "ceil", "trunc", "round", "fmod"}
_DISCONTINUOUS |= {"sign", "isfinite"}
ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "ne": "xor"}
_BITS = np.dtype(np.uint16)


def lower(scope: Scope, node: Node) -> Sequence[Array]:
    arrays = [scope[var] for var in node.inputs]
    shape, dtype = node.outputs[0].shape, node.outputs[0].dtype
    cost = sum(array.cost for array in set(arrays)) + OPERATIONS[node.op].cost

    def result(k: int) -> Lazy:
        def element(position: Position) -> Value:
            values = [array.at(position if array.shape else ()) for array in arrays]
            if len(node.outputs) > 1:
                return scope.b.ops(node.op, values, dtype)[k]
            is_widened = node.op == "convert" and dtype in (np.float32, np.float64)
            if node.op in _DISCONTINUOUS and not is_widened:
                values = [rounded(scope.b, v, array.dtype) for v, array in zip(values, arrays)]
            return _apply(scope.b, node.op, values, arrays[-1].dtype, dtype)

        return Lazy(scope.b, shape, dtype, element, cost, reads_of(*arrays, in_place=True))

    return [result(k) for k in range(len(node.outputs))]


def rounded(b: Builder, value: Value, dtype: np.dtype) -> Value:
    if dtype not in _dtypes.HALVES:
        return value
    if value.constant is not None:
        with np.errstate(over="ignore"):
            return b.constant(value.constant.astype(dtype), value.dtype)
    return b.rounded(value, dtype)


def combine(b: Builder, name: str, x: Value, y: Value) -> Value:
    """A binary operation, at any dtype."""
    if x.dtype == BOOL and name in COMPARISONS and name != "ne":
        return b.op(name, convert(b, x, INDEX), convert(b, y, INDEX))
    return b.op(ON_BOOLS.get(name, name) if x.dtype == BOOL else name, x, y)


def convert(b: Builder, value: Value, dtype: np.dtype) -> Value:
    held = _dtypes.compute(dtype)
    if value.dtype == BOOL != dtype:
        return b.op("select", value, b.constant(1, held), b.constant(0, held))
    if dtype == BOOL != value.dtype:
        return b.op("ne", value, b.constant(0, value.dtype))
    return rounded(b, b.op("convert", value, dtype=held), dtype)


def _apply(b: Builder, name: str, values: list[Value], source: np.dtype, dtype: np.dtype) -> Value:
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
