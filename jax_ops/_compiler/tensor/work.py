"""Counts the work in a flow, in simple operations on one element."""

from collections.abc import Iterator
from math import prod

from jax_ops._compiler import thresholds
from jax_ops._compiler.operations import OPERATIONS, call_cost
from jax_ops._compiler.tensor.flow import UPDATES, Flow, Instruction, Shape


def space(instruction: Instruction) -> Shape:
    """The axes that it loops over. A loop or a branch has none of its own."""
    kind, inputs = instruction.kind, instruction.inputs
    if kind == "reduce":
        return inputs[0].shape
    if kind == "dot":
        summed = (inputs[0].shape[axis] for axis in instruction.params["contracted"][0])
        return (*instruction.outputs[0].shape, *summed)
    if kind == "call":
        return ()
    if kind in (*UPDATES, "add_into"):
        return inputs[2 if instruction.params.get("window") else 1].shape
    if instruction.bodies or kind in ("check", "constant", "empty", "reshape", "slice_at", "view"):
        return (0,)
    return max((y.shape for y in instruction.outputs), key=prod, default=())


def cost_each(instruction: Instruction) -> int:
    """For each point of its space."""
    if operation := OPERATIONS.get(instruction.kind):
        return operation.cost
    if instruction.kind == "call":
        return call_cost(sum(x.size for x in (*instruction.inputs, *instruction.outputs)))
    return 3 if instruction.kind in ("gather", "scatter") else 1


def runs(instruction: Instruction) -> float:
    """How often each of its bodies runs."""
    if instruction.kind == "while":
        return instruction.params.get("steps", thresholds.ASSUMED_STEPS)
    if instruction.kind == "cond":
        return 1 / len(instruction.bodies)
    return instruction.params.get("length", 1)


def counted(flow: Flow, times: float = 1) -> Iterator[tuple[Instruction, float]]:
    """Every instruction, with how often it runs."""
    for instruction in flow.instructions:
        yield instruction, times
        for body in instruction.bodies:
            yield from counted(body, times * runs(instruction))


def own_work(instruction: Instruction) -> int:
    return prod(space(instruction)) * cost_each(instruction)


def work(*instructions: Instruction) -> float:
    """With that of their bodies."""
    flow = Flow([], list(instructions), [])
    return sum(times * own_work(instruction) for instruction, times in counted(flow))


def written_out(flow: Flow) -> int:
    """About how many statements its arithmetic takes along axes that could be loops instead."""
    spaces = (space(each) for each in flow.walk() if each.kind in (*OPERATIONS, "dot", "reduce"))
    rolled = (
        s for s in spaces if thresholds.SHORTEST_ROW <= max(s, default=0) <= thresholds.IN_REGISTERS
    )
    return sum(prod(s) for s in rolled if prod(s) <= thresholds.UNROLLED)
