"""Takes out of a scan over a few numbers what is not part of its recurrence.

A step may draw random numbers from its own key, or take the logarithm of its state for a sum. No
step waits for another to do so, so that work becomes a map over the steps, which has lanes:

    a map for what needs no state; the scan; a map for what no state needs; a scan for the totals

The totals take their terms in the same order as before.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor import work
from jax_ops._compiler.tensor.flow import Flow, Instruction, Tensor


def may_split(scan: Instruction) -> bool:
    if scan.kind != "scan" or scan.params["length"] < thresholds.SPLIT_STEPS:
        return False
    steps = scan.bodies[0].instructions
    if scan.params["unroll"] or any(s.bodies or s.kind in ("check", "empty") for s in steps):
        return False
    return all(size < thresholds.SHORTEST_ROW for each in steps for size in work.space(each))


def split_scan(scan: Instruction, target: Target) -> list[Instruction]:
    if not may_split(scan):
        return [scan]
    (body,), count = scan.bodies, scan.carried
    steps = body.instructions
    totals = [k for k in range(count) if _is_total(body, k)]
    states = [k for k in range(count) if k not in totals]
    last = _readers(steps, (body.inputs[k] for k in totals))
    stateful = _readers(steps, body.inputs[:count])
    needed = _makers(steps, (body.outputs[k] for k in states))
    first = (_readers(steps, body.inputs[count:]) - stateful) & needed
    after = _readers(steps, body.inputs) - needed - last
    first, after = (own if _is_dear(own) else set() for own in (first, after))
    if not first and not after:
        return [scan]
    if not after:
        totals, states, last = [], list(range(count)), set()
    rest = _readers(steps, body.inputs) - first - after - last
    parts = _Parts(scan, [first, rest, after, last], [None, states, None, totals])
    return parts.instructions if parts.passed <= target.caches[1] // 2 else [scan]


def _readers(steps: Sequence[Instruction], tensors: Iterable[Tensor]) -> set[Instruction]:
    """Those that depend on any of the tensors."""
    reached, found = set(tensors), set[Instruction]()
    for each in steps:
        if not reached.isdisjoint(each.inputs):
            found.add(each)
            reached.update(each.outputs)
    return found


def _makers(steps: Sequence[Instruction], tensors: Iterable[Tensor]) -> set[Instruction]:
    """Those that any of the tensors depends on."""
    reached, found = set(tensors), set[Instruction]()
    for each in reversed(steps):
        if not reached.isdisjoint(each.outputs):
            found.add(each)
            reached.update(each.inputs)
    return found


def _is_total(body: Flow, k: int) -> bool:
    """Whether nothing but a carried value's own successor depends on it, and cheaply."""
    readers = _readers(body.instructions, [body.inputs[k]])
    made = {body.inputs[k], *(y for each in readers for y in each.outputs)}
    return not _is_dear(readers) and [j for j, y in enumerate(body.outputs) if y in made] == [k]


def _is_dear(instructions: set[Instruction]) -> bool:
    return any(work.cost_each(each) >= thresholds.HOISTED for each in instructions)


class _Parts:
    """A loop for each group of a scan's instructions: a scan of those carried values, or a map.

    What depends on no step goes before them all.
    """

    def __init__(
        self,
        scan: Instruction,
        groups: Sequence[set[Instruction]],
        carried: Sequence[Sequence[int] | None],
    ) -> None:
        (body,), count, length = scan.bodies, scan.carried, scan.params["length"]
        self.instructions = [s for s in body.instructions if not any(s in own for own in groups)]
        self.passed = 0  # The bytes that go from one loop to another.
        stacks = dict(zip(body.inputs[count:], scan.inputs[count:]))
        results = list(zip(body.outputs[count:], scan.outputs[count:]))
        for place, (group, own) in enumerate(zip(groups, carried)):
            if not group and not own and place != 1:
                continue
            steps = [each for each in body.instructions if each in group]
            states, nexts = ([row[k] for k in own or ()] for row in (body.inputs, body.outputs))
            made = [*states, *(y for each in steps for y in each.outputs)]
            later = {x for other in groups[place + 1 :] for each in other for x in each.inputs}
            later.update(body.outputs[k] for other in carried[place + 1 :] for k in other or ())
            # The recurrence's loop also gives the results that no instruction of a step makes.
            left = {y for other in groups for each in other for y in each.outputs}
            given = [(y, ys) for y, ys in results if y in made or (place == 1 and y not in left)]
            given += [(y, Tensor((length, *y.shape), y.dtype)) for y in made if y in later]
            self.passed += sum(length * y.size * y.dtype.itemsize for y in made if y in later)
            outputs = [*nexts, *(y for y, _ in given)]
            rows = [x for x in dict.fromkeys(Flow(states, steps, outputs).free()) if x in stacks]
            params = {"length": length, "folds": (None,) * len(given)}
            whole = replace(
                scan,
                kind="map" if own is None else "scan",
                inputs=[*(scan.inputs[k] for k in own or ()), *(stacks[x] for x in rows)],
                outputs=[*(scan.outputs[k] for k in own or ()), *(ys for _, ys in given)],
                params=params if own is None else scan.params | {"carried": len(own)},
                bodies=(_copy(Flow([*states, *rows], steps, outputs)),),
            )
            self.instructions.append(whole)
            stacks.update((y, ys) for y, ys in given if y in made)


def _copy(flow: Flow) -> Flow:
    """With tensors of its own, since several loops read the same one."""
    own = [*flow.inputs, *(y for each in flow.instructions for y in each.outputs)]
    names = {x: Tensor(x.shape, x.dtype) for x in own}

    def new(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [names.get(x, x) for x in tensors]

    steps = [replace(s, inputs=new(s.inputs), outputs=new(s.outputs)) for s in flow.instructions]
    return Flow(new(flow.inputs), steps, new(flow.outputs))
