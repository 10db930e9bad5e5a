"""Which tensors are made from which, across the edges of loops and branches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor

Links = Mapping[Tensor, list[Tensor]]
T = TypeVar("T")


def is_control(instruction: Instruction) -> bool:
    return instruction.kind in ("scan", "while", "cond", "map")


def passed(instruction: Instruction) -> Iterator[tuple[Tensor, Tensor]]:
    """For a loop, a map or a branch, each tensor and one that it is handed on to."""
    inputs, outputs, bodies = instruction.inputs, instruction.outputs, instruction.bodies
    if instruction.kind == "cond":
        for body in bodies:
            yield from zip(body.outputs, outputs)
        return
    state = bodies[-1].outputs[: instruction.carried]
    for body in bodies:
        yield from zip(inputs, body.inputs)
        yield from zip(state, body.inputs)
    yield from zip(inputs[: instruction.carried], outputs)
    yield from zip(bodies[-1].outputs, outputs)


def deciders(instruction: Instruction) -> list[Tensor]:
    """What decides which of its bodies run, and how often."""
    if instruction.kind == "while":
        return instruction.bodies[0].outputs
    return instruction.inputs if instruction.kind == "cond" else []


def sources(flow: Flow, follows: Callable[[Instruction], bool] | None = None) -> Links:
    """For each tensor, those that it is directly made from.

    With `follows`, only through the instructions that pass that test, and not through what decides.
    """
    links: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for instruction in flow.walk():
        if is_control(instruction):
            for source, target in passed(instruction):
                links[target].append(source)
            reads = [] if follows else deciders(instruction)
        else:
            reads = instruction.reads if not follows or follows(instruction) else []
        for output in instruction.outputs:
            links[output] += reads
    return links


def inverted(links: Links) -> Links:
    targets: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for target, each in links.items():
        for source in each:
            targets[source].append(target)
    return targets


def reach(links: Mapping[T, list[T]], starts: Iterable[T]) -> set[T]:
    """The starts, and all that the links lead to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        for other in links.get(pending.pop(), ()):
            if other not in found:
                found.add(other)
                pending.append(other)
    return found


def downstream(flow: Flow, starts: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that depend on any of these."""
    return reach(inverted(sources(flow)), starts)
