"""Drops the instructions, the results of branches and the states of loops that nothing needs."""

from collections import defaultdict
from dataclasses import replace
from itertools import compress

from jax_ops._compiler.tensor import dependence
from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor

Thing = Tensor | Instruction


def prune(flow: Flow) -> Flow:
    needs: defaultdict[Thing, list[Thing]] = defaultdict(list)

    def link(body: Flow, around: Instruction | None) -> None:
        for instruction in body.instructions:
            if around:
                needs[instruction].append(around)
            for output in instruction.outputs:
                needs[output].append(instruction)
            if instruction.kind == "add_into":
                needs[instruction.inputs[0]].append(instruction)
            if dependence.is_control(instruction):
                needs[instruction] += dependence.deciders(instruction)
                for source, target in dependence.passed(instruction):
                    needs[target].append(source)
            else:
                needs[instruction] += instruction.inputs
                needs[instruction] += [y for inner in instruction.bodies for y in inner.outputs]
            for inner in instruction.bodies:
                link(inner, instruction)

    link(flow, None)
    return _swept(flow, dependence.reach(needs, flow.outputs))


def _swept(flow: Flow, live: set[Thing]) -> Flow:
    kept = [each for each in flow.instructions if each in live]
    return flow.with_instructions([_narrowed(each, live) if each.bodies else each for each in kept])


def _narrowed(instruction: Instruction, live: set[Thing]) -> Instruction:
    bodies = [_swept(body, live) for body in instruction.bodies]
    if not dependence.is_control(instruction):
        return replace(instruction, bodies=tuple(bodies))
    gives = [y in live for y in instruction.outputs]
    takes = [any(x in live for x in row) for row in zip(*(body.inputs for body in bodies))]
    for k in range(instruction.carried):
        gives[k] = takes[k] = gives[k] or takes[k]
    params = dict(instruction.params)
    if instruction.kind == "scan":
        params["carried"] = sum(gives[: instruction.carried])
    if instruction.kind == "map":
        params["folds"] = tuple(compress(params["folds"], gives))
    for body in bodies:
        body.inputs = list(compress(body.inputs, takes))
    for body in bodies[1:] if instruction.kind == "while" else bodies:
        body.outputs = list(compress(body.outputs, gives))
    inputs = instruction.inputs
    return replace(
        instruction,
        inputs=inputs if instruction.kind == "cond" else list(compress(inputs, takes)),
        outputs=list(compress(instruction.outputs, gives)),
        params=params,
        bodies=tuple(bodies),
    )
