"""Rounds the half types that a loop carries or a branch returns, as XLA does.

A half type is otherwise computed and held in float32. Where it is rounded is decided here, before
any schedule is, so that the batch has no say in an item's precision.
"""

from dataclasses import replace

from jax_ops._base import _dtypes
from jax_ops._compiler.tensor.flow import LOOPS, UPDATES, Flow, Instruction, Tensor


def round_states(flow: Flow, count: int = 0) -> Flow:
    """The first `count` results are rounded too."""
    instructions: list[Instruction] = []
    # An update rounds what it writes, so an array that a loop updates in place needs no pass.
    exact = set(flow.inputs[:count])

    def rounded(x: Tensor) -> Tensor:
        if x.dtype not in _dtypes.HALVES or x in exact:
            return x
        instructions.append(Instruction("barrier", [x], [Tensor(x.shape, x.dtype)]))
        return instructions[-1].outputs[0]

    for old in flow.instructions:
        new, state = old, len(old.outputs) if old.kind == "cond" else old.carried
        if old.kind in LOOPS:
            new = replace(old, inputs=[*map(rounded, old.inputs[:state]), *old.inputs[state:]])
        if old.bodies:
            counts = [0, state] if old.kind == "while" else [state] * len(old.bodies)
            new = replace(new, bodies=tuple(map(round_states, old.bodies, counts)))
        exact.update(old.outputs if old.kind in UPDATES else old.outputs[:state])
        instructions.append(new)
    outputs = [*map(rounded, flow.outputs[:count]), *flow.outputs[count:]]
    return Flow(flow.inputs, instructions, outputs)
