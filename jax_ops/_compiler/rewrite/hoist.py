"""Moves work that is the same in every step of a loop, or for every item of a map, before it."""

from collections.abc import Iterable
from dataclasses import replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor


def hoist(flow: Flow) -> Flow:
    instructions: list[Instruction] = []
    for old in flow.instructions:
        new = old.with_bodies(hoist)
        if new.kind in ("scan", "while", "map"):
            bodies = []
            for body in new.bodies:
                taken = invariants(body, body.inputs)
                instructions += taken if new.kind == "map" else _worth_storing(taken, body)
                moved = set(instructions)
                bodies.append(
                    body.with_instructions([i for i in body.instructions if i not in moved])
                )
            new = replace(new, bodies=tuple(bodies))
        instructions.append(new)
    return flow.with_instructions(instructions)


def invariants(body: Flow, changing: Iterable[Tensor]) -> list[Instruction]:
    """The instructions that depend on none of these tensors."""
    changed, found = set(changing), []
    for instruction in body.instructions:
        if instruction.kind == "empty" or not changed.isdisjoint(instruction.reads):
            changed.update(instruction.outputs)
        else:
            found.append(instruction)
    return found


def _worth_storing(invariant: list[Instruction], body: Flow) -> list[Instruction]:
    """The dear ones and the indices of gathers and scatters, with all that they need."""
    indexing = (each for each in body.walk() if each.kind in ("gather", "scatter"))
    needed, taken = {each.inputs[1] for each in indexing}, []
    for instruction in reversed(invariant):
        if _is_dear(instruction) or not needed.isdisjoint(instruction.outputs):
            taken.append(instruction)
            needed.update(instruction.reads)
    return taken[::-1]


def _is_dear(instruction: Instruction) -> bool:
    if operation := OPERATIONS.get(instruction.kind):
        return operation.cost >= thresholds.HOISTED
    return instruction.kind in ("arrange", "dot", "gather", "map", "reduce", "scan")
