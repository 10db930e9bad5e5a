"""Computes each value once, and applies the few identities that XLA applies too.

What is written twice becomes one tensor, so it cannot come out in two ways.
"""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping
from dataclasses import replace

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler.operations import COMMUTATIVE
from jax_ops._compiler.tensor.flow import Flow, Instruction, Reading, Tensor

_UNIQUE = ("barrier", "check", "empty")  # Two of these are never one.


def share(flow: Flow) -> Flow:
    return _Sharer().flow(flow, ChainMap())


def note_filling(instruction: Instruction, fillings: dict[Tensor, np.generic]) -> None:
    """Records its result, if that is known to have one number throughout."""
    if instruction.kind == "constant":
        value = instruction.params["value"]
        if value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
            fillings[instruction.outputs[0]] = value.flat[0]
    elif instruction.kind in ("view", "reshape", "convert") and instruction.inputs[0] in fillings:
        (y,), number = instruction.outputs, fillings[instruction.inputs[0]]
        if instruction.kind != "convert" or y.is_float or number == 0:
            with np.errstate(over="ignore"):
                fillings[y] = number.astype(y.dtype)


def zeros_of(flow: Flow) -> set[Tensor]:
    fillings: dict[Tensor, np.generic] = {}
    for instruction in flow.walk():
        note_filling(instruction, fillings)
    return {tensor for tensor, number in fillings.items() if number == 0}


class _Sharer:
    def __init__(self) -> None:
        self._same: dict[Tensor, Tensor] = {}  # What stands for each tensor that is gone.
        self._views: dict[Tensor, Instruction] = {}
        self._fillings: dict[Tensor, np.generic] = {}

    def flow(self, flow: Flow, known: ChainMap[Hashable, list[Tensor]]) -> Flow:
        kept: list[Instruction] = []
        for old in flow.instructions:
            inputs = [self._same.get(x, x) for x in old.inputs]
            bodies = tuple(self.flow(body, known.new_child()) for body in old.bodies)
            new = Instruction(old.kind, inputs, old.outputs, old.params, bodies, old.line)
            for instruction in self._simplified(new):
                self._add(instruction, known, kept)
        return Flow(flow.inputs, kept, [self._same.get(y, y) for y in flow.outputs])

    def _add(
        self,
        new: Instruction,
        known: MutableMapping[Hashable, list[Tensor]],
        kept: list[Instruction],
    ) -> None:
        new.inputs = [self._same.get(x, x) for x in new.inputs]
        if not new.bodies and new.kind not in _UNIQUE:
            first = known.setdefault(_key(new), new.outputs)
            if first is not new.outputs:
                self._same.update(zip(new.outputs, first))
                return
        if new.kind == "view":
            self._views[new.outputs[0]] = new
        note_filling(new, self._fillings)
        kept.append(new)

    def _simplified(self, new: Instruction) -> list[Instruction]:
        if new.kind == "reduce" and new.inputs[0].size == new.outputs[0].size > 0:
            new = replace(new, kind="reshape", params={})
        if new.kind == "reshape" and (readings := _as_view(new)) is not None:
            new = replace(new, kind="view", params={"axes": readings})
        if new.kind == "view":
            return self._one_view(new)
        if new.kind in ("add", "sub", "mul", "div"):
            return self._arithmetic(new)
        return [new]

    def _one_view(self, view: Instruction) -> list[Instruction]:
        (x,), (y,), readings = view.inputs, view.outputs, view.params["axes"]
        if earlier := self._views.get(x):
            (x,) = earlier.inputs
            readings = [_through(first, readings) for first in earlier.params["axes"]]
        # An axis of one element is read at its start, whatever runs along it.
        readings = tuple(
            Reading(None, start) if source is None or y.shape[source] == 1 else reading
            for reading in readings
            for source, start, _ in [reading]
        )
        pairs = enumerate(zip(x.shape, readings))
        if x.shape == y.shape and all(size == 1 or own == Reading(k) for k, (size, own) in pairs):
            self._same[y] = x
            return []
        return [replace(view, inputs=[x], params={"axes": readings})]

    def _arithmetic(self, new: Instruction) -> list[Instruction]:
        (x, other), (y,) = new.inputs, new.outputs
        if new.kind in COMMUTATIVE and x in self._fillings:
            x, other = other, x
        if (number := self._fillings.get(other)) is None:
            return [new]
        if number == (0 if new.kind in ("add", "sub") else 1) and x.shape == y.shape:
            self._same[y] = x
            return []
        is_wide = y.is_float and y.dtype not in _dtypes.HALVES
        if new.kind == "div" and is_wide and 2.0**-120 < abs(number.item()) < 2.0**120:
            inverse, value = Tensor((), y.dtype), np.asarray(np.reciprocal(number))
            constant = Instruction("constant", [], [inverse], {"value": value})
            return [constant, replace(new, kind="mul", inputs=[x, inverse])]
        return [new]


def _key(instruction: Instruction) -> Hashable:
    kind, inputs, y = instruction.kind, instruction.inputs, instruction.outputs[0]
    params = instruction.params
    return (
        kind,
        frozenset(inputs) if kind in COMMUTATIVE else tuple(inputs),
        params["value"].tobytes() if kind == "constant" else tuple(params.items()),
        y.shape,
        y.dtype,
    )


def _as_view(reshape: Instruction) -> tuple[Reading, ...] | None:
    """If it only adds and drops axes of one element."""
    old, new = reshape.inputs[0].shape, reshape.outputs[0].shape
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    places = (axis for axis, size in enumerate(new) if size != 1)
    return tuple(Reading(None if size == 1 else next(places)) for size in old)


def _through(first: Reading, then: tuple[Reading, ...]) -> Reading:
    if first.source is None:
        return first
    source, start, step = then[first.source]
    return Reading(source, first.start + first.step * start, first.step * step)
