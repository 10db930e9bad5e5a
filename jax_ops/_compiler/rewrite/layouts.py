"""Transposes, once, an array whose rows a map's lanes take at every step of a loop."""

from collections.abc import Set
from dataclasses import replace

from jax_ops._compiler.rewrite.hoist import invariants
from jax_ops._compiler.tensor.flow import LOOPS, Flow, Instruction, Tensor


def arrange(flow: Flow, changing: Set[Tensor] | None = None) -> Flow:
    """`changing` is what differs between the steps of the loop around the flow, if there is one.

    It only inserts the transpositions. Hoisting then takes them out of the loop.
    """
    instructions: list[Instruction] = []

    def arranged(x: Tensor) -> Tensor:
        if changing is None or x in changing or x.size == x.shape[0]:
            return x
        instructions.append(Instruction("arrange", [x], [Tensor(x.shape, x.dtype)], {"inner": 0}))
        return instructions[-1].outputs[0]

    for old in flow.instructions:
        if old.kind == "map" and old.params.get("lanes"):
            new = replace(old, inputs=list(map(arranged, old.inputs)))
        elif old.kind in LOOPS:
            new = old.with_bodies(lambda body: arrange(body, _changing(body)))
        else:
            new = old.with_bodies(arrange)
        instructions.append(new)
    return flow.with_instructions(instructions)


def _changing(body: Flow) -> set[Tensor]:
    fixed = set(invariants(body, body.inputs))
    return {
        *body.inputs,
        *(y for each in body.instructions if each not in fixed for y in each.outputs),
    }
