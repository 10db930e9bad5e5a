"""Turns a whole flow into a nest, whose last statement is the loop over the call's items."""

from collections.abc import Sequence

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler.lowering import (
    calls,
    control,
    elementwise,
    indexing,
    maps,
    movement,
    reductions,
)
from jax_ops._compiler.lowering.arrays import Array, Stored, in_memory, strides_for
from jax_ops._compiler.lowering.scope import Room, Scope
from jax_ops._compiler.refusals import TooLarge
from jax_ops._compiler.rewrite.hoist import invariants
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.tensor.flow import Convention, Flow, Instruction, Tensor

_RULES = movement.RULES | indexing.RULES | reductions.RULES | control.RULES | maps.RULES
_RULES |= calls.RULES
_SLACK = 3  # Lowering writes up to so many times the statements that dead code leaves.


def lower(flow: Flow, convention: Convention, room: Room) -> ir.Nest:
    """The buffer of a summed result starts with the total so far, and each item adds to it."""
    b = Builder(_SLACK * room.target.largest_kernel)
    try:
        return _lower(b, flow, convention, room)
    except RecursionError:
        raise TooLarge("a chain of its operations is too long") from None


def _lower(b: Builder, flow: Flow, convention: Convention, room: Room) -> ir.Nest:
    outer = Scope(
        b, lambda kind: _RULES.get(kind, elementwise.lower), Room(room.target, room.has_lanes, 1)
    )
    count, arrays = len(convention.shared), dict[Tensor, Stored]()
    shared = [x for x, is_shared in zip(flow.inputs, convention.shared) if is_shared]
    own = [x for x in flow.inputs[:count] if x not in shared]

    def declare(tensors: Sequence[Tensor], is_argument: bool) -> list[Stored]:
        for x in tensors:
            buffer = b.buffer(in_memory(x.dtype), x.size, is_argument)
            arrays[x] = Stored(b, buffer, x.shape, x.dtype, strides_for(x.shape))
        return [arrays[x] for x in tensors]

    once = invariants(flow, [*own, *flow.inputs[count:]]) if shared else []
    hoisted = set(once)
    body = Flow(own, [each for each in flow.instructions if each not in hoisted], flow.outputs)
    outer.sinks.update(zip(flow.inputs[count:], declare(flow.inputs[count:], False)))
    captured = [x for x in Instruction("", [], [], bodies=(body,)).captured if x not in outer.sinks]
    outer.run(Flow(shared, once, captured), declare(shared, True))
    for x in captured:
        outer.cheap(x)

    with b.items():
        scope = outer.inner(room=room)
        scope.results = set(flow.outputs)
        results: list[ir.Buffer] = []
        values = scope.run(body, declare(own, True))
        for array, is_widened, is_summed in zip(values, convention.widened, convention.summed):
            dtype = _dtypes.compute(array.dtype) if is_widened else in_memory(array.dtype)
            if is_summed:
                assert isinstance(array, Stored)
                results.append(array.buffer)
            else:
                results.append(_as_result(scope, array, dtype, results))
    return ir.Nest([arrays[x].buffer for x in flow.inputs[:count]], results, b.top)


def _as_result(scope: Scope, array: Array, dtype: np.dtype, taken: list[ir.Buffer]) -> ir.Buffer:
    """An array that has a buffer to itself is computed in the result's own memory."""
    b = scope.b
    if isinstance(array, Stored) and array.is_whole and array.is_row_major:
        buffer = array.buffer
        is_own = buffer.block is b.block and not buffer.is_argument and buffer not in taken
        # A half type would be rounded there, which what reads it must not see.
        is_same = buffer.dtype == dtype or (dtype in _dtypes.HALVES and buffer not in b.loaded)
        if is_own and is_same:
            buffer.dtype = dtype
            return buffer
    buffer = b.buffer(dtype, array.size)
    scope.write(Stored(b, buffer, array.shape, array.dtype, strides_for(array.shape)), array)
    return buffer
