"""Lets updates of an array happen in place."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite.share import zeros_of
from jax_ops._compiler.tensor import dependence, work
from jax_ops._compiler.tensor.flow import INDEXING, UPDATES, Flow, Instruction, Tensor

Makers = Mapping[Tensor, Instruction]


def sole_makers(flow: Flow) -> Makers:
    """What makes each tensor that has one reader."""
    uses = Counter(flow.uses())
    return {y: each for each in flow.instructions for y in each.outputs if uses[y] == 1}


def grazed_by(flow: Flow, zeros: Set[Tensor]) -> dict[Instruction, set[Tensor]]:
    """For each instruction, the arrays that it touches little of and that nothing here computes.

    A map along such an array would write all of it, and in a loop would do so at each step.
    """
    found, computed = {}, set[Tensor]()
    for each in flow.instructions:
        given = {x for x in each.reads if x in zeros or x not in computed}
        if each.kind in INDEXING or dependence.is_control(each):
            touched = each.outputs[0].size if each.kind == "slice_at" else work.work(each)
            found[each] = given = {x for x in given if x.size > thresholds.GRAZED * touched}
        elif each.kind not in ("add", "reshape", "view") or not given.issuperset(each.reads):
            given = set()
        sizes = {x.size for x in given}
        computed.update(y for y in each.outputs if y.size not in sizes)
    # Updates of zeros cost only themselves if they end in a sum, and else all that is read of them.
    read = set[Tensor]()
    for each in reversed(flow.instructions):
        if not read.isdisjoint(each.outputs) and each in found:
            found[each] -= zeros
        if not (read.isdisjoint(each.outputs) and computed.isdisjoint(each.outputs)):
            read.update(each.reads)
    return found


def as_sums(flow: Flow, zeros: Set[Tensor]) -> Flow:
    """Many additions to an array become additions to zeros, which a map's items can share."""

    def rewritten(old: Instruction) -> list[Instruction]:
        if old.kind != "scatter" or old.params["combine"] != "add":
            return [old]
        x, indices, terms = old.inputs
        is_wide = x.is_float and x.dtype not in _dtypes.HALVES
        if x in zeros or not is_wide or terms.size < thresholds.GRAZED * x.size:
            return [old]
        zero, filled, added = (Tensor(shape, x.dtype) for shape in ((), x.shape, x.shape))
        return [
            Instruction("constant", [], [zero], {"value": np.zeros((), x.dtype)}),
            Instruction("view", [zero], [filled], {"axes": ()}),
            replace(old, inputs=[filled, indices, terms], outputs=[added]),
            Instruction("add", [x, added], old.outputs, line=old.line),
        ]

    return flow.with_instructions([new for old in flow.instructions for new in rewritten(old)])


def add_in_place(flow: Flow) -> Flow:
    """Adding an array that is zero but for some updates becomes those updates.

    The gradient of x[i] has this form, and in a loop would cost all of x at each step.
    """
    zeros = zeros_of(flow)

    def rewritten(body: Flow) -> Flow:
        fused, instructions = _of_stencils(body), list[Instruction]()
        sole = {y: maker for y, maker in sole_makers(body).items() if maker not in fused}
        for old in body.instructions:
            made = as_updates(old, sole, zeros) or [old.with_bodies(rewritten)]
            sole.update((y, made[-1]) for y in old.outputs if y in sole)
            instructions += made
        return body.with_instructions(instructions)

    return rewritten(flow)


def _of_stencils(body: Flow) -> set[Instruction]:
    """The pads that shift a large array a little, and those for its edges. One pass sums them."""

    def is_near_edges(pad: Instruction) -> bool:
        rows = zip(pad.params["low"], pad.inputs[0].shape, pad.outputs[0].shape)
        cuts = (min(cut, whole - cut) for low, size, whole in rows for cut in (low, low + size))
        return max(cuts, default=0) <= thresholds.STENCIL_REACH and set(pad.params["step"]) == {1}

    pads = [each for each in body.instructions if each.kind == "pad" and is_near_edges(each)]
    shifted = {
        y.shape
        for pad in pads
        for y in pad.outputs
        if 2 * pad.inputs[0].size > y.size >= thresholds.JOINED_LAZILY
    }
    return {pad for pad in pads if pad.outputs[0].shape in shifted}


def as_updates(add: Instruction, sole: Makers, zeros: Set[Tensor]) -> list[Instruction]:
    if add.kind != "add" or not add.outputs[0].is_float:
        return []
    for total, sparse in (add.inputs, add.inputs[::-1]):
        if total.shape != sparse.shape or not (chain := updates_of_zeros(sparse, sole, zeros)):
            continue
        made: list[Instruction] = []
        for update in chain:
            result = add.outputs[0] if update is chain[-1] else Tensor(total.shape, total.dtype)
            inputs = [total, *operands_of(update, made)]
            if update.kind == "scatter":
                params = update.params | {"combine": "add"}
                made.append(Instruction("scatter", inputs, [result], params, line=update.line))
            else:
                params = {"combine": "add"}
                made.append(Instruction("update_at", inputs, [result], params, line=update.line))
            total = result
        return made
    return []


def operands_of(update: Instruction, instructions: list[Instruction]) -> list[Tensor]:
    """What an update writes and where. A pad's starts are appended to the instructions."""
    if update.kind != "pad":
        return update.inputs[1:]
    starts = [Tensor((), np.dtype(np.int32)) for _ in update.params["low"]]
    for start, low in zip(starts, update.params["low"]):
        instructions.append(Instruction("constant", [], [start], {"value": np.asarray(low, "i")}))
    return [update.inputs[0], *starts]


def updates_of_zeros(tensor: Tensor, sole: Makers, zeros: Set[Tensor]) -> list[Instruction]:
    """The updates that make a tensor out of zeros, in order, if adding them all gives the same."""
    chain: list[Instruction] = []
    while maker := sole.get(tensor):
        if maker.kind == "pad" and maker.inputs[1] in zeros and set(maker.params["step"]) == {1}:
            return [maker, *chain]
        if maker.kind not in UPDATES:
            break
        tensor, combine = maker.inputs[0], maker.params["combine"]
        if tensor in zeros and (combine == "add" or maker.kind == "update_at"):
            return [maker, *chain]
        if combine != "add":
            break
        chain.insert(0, maker)
    return []


def update_last(flow: Flow) -> Flow:
    """Delays each update until it is needed, since a later reader of its input forces a copy."""
    instructions = [each.with_bodies(update_last) for each in flow.instructions]
    return flow.with_instructions(delayed(instructions, flow.outputs))


def delayed(instructions: list[Instruction], outputs: list[Tensor]) -> list[Instruction]:
    waiting: dict[Tensor, Instruction] = {}
    ordered: list[Instruction] = []

    def release(tensors: list[Tensor]) -> None:
        ordered.extend(waiting.pop(x) for x in tensors if x in waiting)

    for instruction in instructions:
        release(instruction.reads)
        if instruction.kind in UPDATES:
            waiting[instruction.outputs[0]] = instruction
        else:
            ordered.append(instruction)
    release(outputs)
    return ordered
