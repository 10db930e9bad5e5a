"""Lowers the call of an op, which takes and gives whole arrays in memory."""

from collections.abc import Sequence

from jax_ops._compiler.lowering.arrays import Array, Stored, in_memory, strides_for
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.refusals import Unsupported
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.tensor.flow import Instruction, Tensor


def call(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    if scope.room.target.is_gpu:
        raise Unsupported("on a GPU a kernel cannot call an op", instruction.line)
    b = scope.b

    def allocate(x: Tensor) -> Stored:
        buffer = b.buffer(in_memory(x.dtype), x.size)
        return Stored(b, buffer, x.shape, x.dtype, strides_for(x.shape))

    def argument(x: Tensor) -> Array:
        array = scope.in_pieces(x)
        # What all items share lies as the op wants it.
        is_plain = isinstance(array, Stored) and array.is_whole and array.is_row_major
        if is_plain and all(each.is_argument and each.block is b.top for each in array.reads):
            return array
        scope.write(copy := allocate(x), array)
        return copy

    arguments, results = map(argument, instruction.inputs), list(map(allocate, instruction.outputs))
    arrays = [*arguments, *results]
    buffers = [buffer for x in arrays for buffer in x.reads]
    types = [(x.dtype, x.shape) for x in arrays]
    b.effect(ir.Call(instruction.params["callee"], buffers, types, len(instruction.inputs)))
    return results


RULES: dict[str, Rule] = {"call": call}
