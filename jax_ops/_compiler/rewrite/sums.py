"""Adds each item's share of a sum straight into the sum's sink.

The gradient of a shared array is mostly a few updates of zeros, or a total that a loop carries.
Adding those to the sink one by one saves filling and adding a whole array for each item.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite.share import zeros_of
from jax_ops._compiler.rewrite.updates import operands_of, sole_makers, updates_of_zeros
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor.flow import LOOPS, UPDATES, Flow, Instruction, Tensor


def into_sinks(flow: Flow, summed: Sequence[bool], target: Target) -> Flow:
    """Gives a sink to each `summed` result, and to each large sum of a map."""
    zeros = zeros_of(flow)

    def with_sinks(body: Flow, chosen: Sequence[bool]) -> Flow:
        pairs = list(zip(body.outputs, chosen))
        sinks = [Tensor(y.shape, _dtypes.compute(y.dtype)) if on else None for y, on in pairs]
        shares = [(y, sink) for y, sink in zip(body.outputs, sinks) if sink]
        added = _Adder(body, zeros).add(shares).instructions
        outputs = [sink or y for y, sink in zip(body.outputs, sinks)]
        return of_maps(Flow([*body.inputs, *filter(None, sinks)], added, outputs))

    def of_maps(body: Flow) -> Flow:
        instructions = []
        for old in body.instructions:
            if old.kind == "map":
                (inner,) = old.bodies
                rows = zip(inner.outputs, old.params["folds"])
                chosen = [fold == "add" and _has_sink(inner, y, target) for y, fold in rows]
                instructions.append(replace(old, bodies=(with_sinks(inner, chosen),)))
            else:
                instructions.append(old.with_bodies(of_maps))
        return body.with_instructions(instructions)

    return with_sinks(flow, summed)


def _has_sink(body: Flow, term: Tensor, target: Target) -> bool:
    """Whether a map's sum is too large for registers."""
    most = thresholds.SUMMED_IN_REGISTERS
    # A scatter into registers takes a masked addition for each, and into a sink one for each lane.
    if any(each.kind == "scatter" and term in each.outputs for each in body.instructions):
        most = min(most, target.for_maps.lanes(term.dtype))
    return term.is_float and term.size > most


class _Adder:
    """What an addition takes over becomes dead, and is pruned later."""

    def __init__(self, flow: Flow, zeros: Set[Tensor], counted: Set[Tensor] = frozenset()) -> None:
        """The `counted` tensors are added to their sinks outside the flow."""
        self._flow, self._zeros, self._counted = flow, zeros, counted
        self._sole = sole_makers(flow)
        self._bases: set[Tensor] = set()  # Those that are counted here, for the bodies.
        self._makers = {y: each for each in flow.instructions for y in each.outputs}
        self._after: dict[Instruction | None, list[Instruction]] = {None: []}
        self._inside: dict[Instruction, list[tuple[int, Tensor]]] = {}  # Results, and their sinks.

    def add(self, shares: Sequence[tuple[Tensor, Tensor]]) -> Flow:
        """The flow that also adds each tensor to its sink."""
        pending = list(shares)
        while pending:
            tensor, sink = pending.pop()
            if tensor not in self._zeros and tensor not in self._counted:
                pending += [(term, sink) for term in self._take_over(tensor, sink)]
        instructions = self._after[None]
        for old in self._flow.instructions:
            instructions += [self._with_bodies(old), *self._after.get(old, ())]
        return self._flow.with_instructions(instructions)

    def _take_over(self, tensor: Tensor, sink: Tensor) -> list[Tensor]:
        """Adds what it can of the tensor, and returns the terms that are left."""
        maker = self._sole.get(tensor)
        if maker and maker.kind == "add" and all(x.shape == sink.shape for x in maker.inputs):
            return maker.inputs
        if maker and maker.kind in UPDATES and maker.params["combine"] == "add":
            self._add_update(maker, sink)
            return maker.inputs[:1]
        if chain := updates_of_zeros(tensor, self._sole, self._zeros):
            self._add_update(chain[0], sink)
            return []
        if maker and _is_sum_inside(maker, k := maker.outputs.index(tensor)):
            self._inside.setdefault(maker, []).append((k, sink))
            if maker.kind in LOOPS:
                self._bases.add(maker.bodies[-1].inputs[k])
                return [maker.inputs[k]]
            bases = [
                x for x in maker.captured if x.shape == sink.shape and _sum_with(maker, x) == k
            ]
            self._bases.update(bases)
            return bases
        whole = Instruction("add_into", [sink, tensor], [], {"window": None})
        self._after.setdefault(self._makers.get(tensor), []).append(whole)
        return []

    def _add_update(self, update: Instruction, sink: Tensor) -> None:
        after = self._after.setdefault(update, [])
        inputs, params = (
            [sink, *operands_of(update, after)],
            {"window": update.params.get("window")},
        )
        after.append(Instruction("add_into", inputs, [], params, line=update.line))

    def _with_bodies(self, old: Instruction) -> Instruction:
        if old not in self._inside:
            return old

        def added(body: Flow) -> Flow:
            shares = [(body.outputs[k], sink) for k, sink in self._inside[old]]
            return _Adder(body, self._zeros, self._bases).add(shares)

        if old.kind == "while":
            return replace(old, bodies=(old.bodies[0], added(old.bodies[1])))
        return old.with_bodies(added)


def _is_sum_inside(maker: Instruction, k: int) -> bool:
    """Whether its bodies can add their shares of a result themselves.

    A small total is better carried, in registers.
    """
    if maker.outputs[k].size <= thresholds.IN_REGISTERS:
        return False
    if maker.kind == "map":
        return maker.params["folds"][k] == "add" and "lanes" not in maker.params
    return maker.kind == "cond" or (maker.kind in LOOPS and _carries_a_sum(maker, k))


def _carries_a_sum(loop: Instruction, k: int) -> bool:
    *tests, body = loop.bodies
    if k >= loop.carried or any(test.inputs[k] in test.uses() for test in tests):
        return False
    return _only_added_to(body, body.inputs[k]) == k


def _only_added_to(flow: Flow, tensor: Tensor) -> int | None:
    """The output that is the tensor plus something else, if nothing else depends on the tensor."""
    uses = Counter(flow.uses())
    for reader in flow.instructions:
        if tensor in reader.reads:
            k = _sum_with(reader, tensor) if uses[tensor] == 1 else None
            if k is None:
                return None
            tensor = reader.outputs[k]
    return flow.outputs.index(tensor) if uses[tensor] == 1 and tensor in flow.outputs else None


def _sum_with(reader: Instruction, tensor: Tensor) -> int | None:
    """Which of an instruction's results is the tensor plus something else."""
    if reader.kind == "cond":
        k, *others = {_only_added_to(body, tensor) for body in reader.bodies}
        return None if others else k
    if tensor not in reader.inputs:
        return None
    k = reader.inputs.index(tensor)
    if reader.kind in LOOPS:
        return k if _carries_a_sum(reader, k) else None
    if reader.kind in UPDATES:
        return 0 if k == 0 and reader.params["combine"] == "add" else None
    is_sum = reader.kind == "add" and all(x.shape == tensor.shape for x in reader.inputs)
    return 0 if is_sum else None
