"""Lays out, once, the arrays that a map's lanes read again and again.

It only inserts the copies. Hoisting then takes them out of the loops.
"""

from collections.abc import Set
from dataclasses import replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite.hoist import invariants
from jax_ops._compiler.tensor.flow import LOOPS, Flow, Instruction, Tensor


def arrange(flow: Flow, changing: Set[Tensor] | None = None) -> Flow:
    """`changing` is what differs between the steps of the loop around the flow, if there is one."""
    instructions: list[Instruction] = []

    def by_columns(x: Tensor) -> Tensor:
        if changing is None or x in changing or x.size == x.shape[0]:
            return x
        return _arranged(x, 0, instructions)

    for old in flow.instructions:
        if old.kind == "map" and old.params.get("lanes"):
            body = _with_tables(old.bodies[0], set(old.captured))
            new = replace(old, inputs=list(map(by_columns, old.inputs)), bodies=(body,))
        elif old.kind in LOOPS:
            new = old.with_bodies(lambda body: arrange(body, _changing(body)))
        else:
            new = old.with_bodies(arrange)
        instructions.append(new)
    return flow.with_instructions(instructions)


def _with_tables(flow: Flow, shared: Set[Tensor]) -> Flow:
    """Each lane then gathers a short row of a shared array in one access."""
    instructions: list[Instruction] = []
    for old in flow.instructions:
        new = old.with_bodies(lambda body: _with_tables(body, shared))
        if old.kind == "gather" and (x := old.inputs[0]) in shared and _takes_short_rows(old):
            table = _arranged(x, len(x.shape) - 1, instructions)
            new = replace(old, inputs=[table, *old.inputs[1:]])
        instructions.append(new)
    return flow.with_instructions(instructions)


def _takes_short_rows(gather: Instruction) -> bool:
    shape, sizes = gather.inputs[0].shape, gather.params["window"].sizes
    return len(shape) > 1 and 1 < sizes[-1] == shape[-1] <= thresholds.IN_REGISTERS


def _arranged(x: Tensor, inner: int, instructions: list[Instruction]) -> Tensor:
    instructions.append(Instruction("arrange", [x], [Tensor(x.shape, x.dtype)], {"inner": inner}))
    return instructions[-1].outputs[0]


def _changing(body: Flow) -> set[Tensor]:
    fixed = set(invariants(body, body.inputs))
    return {
        *body.inputs,
        *(y for each in body.instructions if each not in fixed for y in each.outputs),
    }
