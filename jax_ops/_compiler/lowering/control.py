"""Lowers loops and branches.

What a loop carries or a branch returns is its state. The small arrays of the state are values of
the statement. Each long one has a buffer, its slot, which the body updates in place where it can.
"""

from collections.abc import Sequence
from itertools import islice

from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import Array, Scalars, Stored
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.lowering.visits import Visit
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Index, Order, Register
from jax_ops._compiler.tensor.flow import UPDATES, Flow, Instruction, Tensor


def _overwrite(scope: Scope, arrays: dict[Stored, Array]) -> None:
    """Writes arrays into slots, as if all at once. They may read the slots."""

    def is_in_place(slot: Stored, array: Array) -> bool:
        return array.reads.get(slot.buffer) == slot.strides

    pending = {
        slot: array
        for slot, array in arrays.items()
        if not (isinstance(array, Stored) and is_in_place(slot, array))
    }
    while pending:
        # First the slots that no other array still reads.
        read = {b for s, array in pending.items() for b in array.reads if b is not s.buffer}
        slot = next((s for s in pending if s.buffer not in read), next(iter(pending)))
        for other, array in pending.items():
            if slot.buffer in array.reads and not (other is slot and is_in_place(slot, array)):
                pending[other] = scope.copy(array)
        scope.write(slot, pending.pop(slot))


class _State:
    def __init__(self, scope: Scope, tensors: Sequence[Tensor], slots: list[Stored | None]) -> None:
        self._scope, self._tensors, self.slots = scope, tensors, slots

    def arrays(self, values: list[Register]) -> list[Array]:
        given, b = iter(values), self._scope.b
        return [
            slot or Scalars(b, x.shape, x.dtype, list(islice(given, x.size)))
            for x, slot in zip(self._tensors, self.slots)
        ]

    def values(self, scope: Scope, arrays: Sequence[Array]) -> list[Register]:
        small = [scope.scalars(array) for array, slot in zip(arrays, self.slots) if not slot]
        return [value for array in small for value in array.values]

    def update(self, scope: Scope, arrays: Sequence[Array]) -> list[Register]:
        """Makes the arrays the new state."""
        values = self.values(scope, arrays)
        _overwrite(scope, {slot: array for slot, array in zip(self.slots, arrays) if slot})
        return values


def _enter(scope: Scope, loop: Instruction) -> tuple[_State, list[Register]]:
    carried = loop.inputs[: loop.carried]
    scope.prepare_for(loop)
    slots = [None if scope.is_small(x.shape) else scope.take(x, loop) for x in carried]
    state = _State(scope, carried, slots)
    return state, state.values(scope, [scope.in_pieces(x) for x in carried])


def is_short(length: int, body: Flow) -> bool:
    """Whether a loop is better written out."""
    is_simple = not any(instruction.bodies for instruction in body.instructions)
    return is_simple and length * len(body.instructions) <= thresholds.UNROLLED_INSTRUCTIONS


def allocate_stack(scope: Scope, y: Tensor) -> Stored:
    """For rows that are written one by one."""
    inner = scope.lanes_axis((1, *y.shape[1:]), y.dtype)
    return scope.allocate_for(y, inner)


def scan(scope: Scope, loop: Instruction) -> Sequence[Array]:
    (body,), count, length = loop.bodies, loop.carried, loop.params["length"]
    state, values = _enter(scope, loop)
    xs = [scope[x] for x in loop.inputs[count:]]
    ys = [allocate_stack(scope, y) for y in loop.outputs[count:]]

    def step(index: Index, carried: list[Register]) -> list[Register]:
        inner = scope.inner(state.slots)
        results = inner.run(body, [*state.arrays(carried), *(scope.row(x, (index,)) for x in xs)])
        for y, result in zip(ys, results[count:]):
            row = scope.row(y, (index,))
            assert isinstance(row, Stored)
            inner.write(row, result)
        return state.update(inner, results[:count])

    if length <= 1 or loop.params["unroll"] or (is_short(length, body) and not any(state.slots)):
        for index in range(length)[:: -1 if loop.params["reverse"] else 1]:
            values = step(index, values)
    else:
        values = scope.b.loop(length, values, step, Order(reverse=loop.params["reverse"]))
    return [*state.arrays(values), *ys]


def while_loop(scope: Scope, loop: Instruction) -> Sequence[Array]:
    test, body = loop.bodies
    state, values = _enter(scope, loop)

    def step(_: Index, carried: list[Register]) -> list[Register]:
        arrays = state.arrays(carried)
        scope.b.effect(ir.Break(scope.inner().run(test, arrays)[0].at(())))
        inner = scope.inner(state.slots)
        return state.update(inner, inner.run(body, arrays))

    return state.arrays(scope.b.loop(None, values, step))


def _origin(flow: Flow, tensor: Tensor) -> Tensor:
    """The array that a result of the flow is, or is an update of."""
    for maker in reversed(flow.instructions):
        if tensor not in maker.outputs:
            continue
        k = maker.outputs.index(tensor)
        if maker.kind == "cond":
            origins = (_origin(body, body.outputs[k]) for body in maker.bodies)
            tensor = next((origin for origin in origins if origin in maker.captured), tensor)
        elif maker.kind in UPDATES or k < maker.carried:
            tensor = maker.inputs[k]
    return tensor


def cond(scope: Scope, branch: Instruction) -> Sequence[Array]:
    b, slots = scope.b, list[Stored | None]()
    taken: dict[Tensor, Stored] = {}
    for k, y in enumerate(branch.outputs):
        origins = (_origin(body, body.outputs[k]) for body in branch.bodies)
        origin = next((x for x in origins if x in branch.captured and x not in taken), None)
        if scope.is_small(y.shape):
            slots.append(None)
        elif origin:
            slots.append(taken.setdefault(origin, scope.take(origin, branch)))
        else:
            slots.append(scope.allocate_for(y))
    state, index = _State(scope, branch.outputs, slots), scope[branch.inputs[0]].at(())

    def run(k: int) -> list[Register]:
        inner = scope.inner(slots)
        for x, slot in taken.items():
            inner.bind(x, slot)
        return state.update(inner, inner.run(branch.bodies[k], []))

    def among(first: int, end: int) -> list[Register]:
        if end - first == 1:
            return run(first)
        middle = (first + end) // 2
        is_low = b.op("lt", index, b.constant(middle, index.dtype))
        return b.branch(is_low, lambda: among(first, middle), lambda: among(middle, end))

    return state.arrays(among(0, len(branch.bodies)))


def check(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    holds, message, b = scope[instruction.inputs[0]], instruction.params["message"], scope.b
    Visit(holds.shape, holds.cost, ordered=len(holds.shape)).each(
        b, lambda position: b.effect(ir.Check(holds.at(position), message))
    )
    return [scope.in_pieces(x) for x in instruction.inputs[1:]]


RULES: dict[str, Rule] = {"check": check, "cond": cond, "scan": scan, "while": while_loop}
