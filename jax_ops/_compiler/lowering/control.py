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

    def moved(self, scope: Scope, arrays: Sequence[Array]) -> "_State":
        """The state with its slots so dealt, or replaced, that each array is written only once."""
        free, slots = [slot for slot in self.slots if slot], list(self.slots)
        large = [(k, slot, arrays[k]) for k, slot in enumerate(slots) if slot]
        large.sort(key=lambda row: (row[2] not in free, row[1].may_take(row[2])))
        for k, own, array in large:
            fitting = (slot for slot in (array, own, *free) if slot in free)
            found = next((s for s in fitting if isinstance(s, Stored) and s.may_take(array)), None)
            slots[k] = found or scope.allocate_for(self._tensors[k])
            free = [slot for slot in free if slot is not found]
        return _State(self._scope, self._tensors, slots)


_Step = tuple[_State, list[Register]]


def _enter(scope: Scope, loop: Instruction) -> _Step:
    carried = loop.inputs[: loop.carried]
    scope.prepare_for(loop)
    slots = [None if scope.is_small(x.shape) else scope.take(x, loop) for x in carried]
    state = _State(scope, carried, slots)
    return state, state.values(scope, [scope.in_pieces(x) for x in carried])


def is_short(length: int, body: Flow) -> bool:
    """Whether a loop is better written out."""
    is_simple = not any(instruction.bodies for instruction in body.instructions)
    size = max(len(body.instructions), 1)  # An empty step still passes its inputs on.
    return is_simple and length * size <= thresholds.UNROLLED_INSTRUCTIONS


def allocate_stack(scope: Scope, y: Tensor) -> Stored:
    """For rows that are written one by one."""
    inner = scope.lanes_axis((1, *y.shape[1:]), y.dtype)
    return scope.allocate_for(y, inner)


def scan(scope: Scope, loop: Instruction) -> Sequence[Array]:
    (body,), count, length = loop.bodies, loop.carried, loop.params["length"]
    state, values = _enter(scope, loop)
    xs = [scope[x] for x in loop.inputs[count:]]
    ys = [allocate_stack(scope, y) for y in loop.outputs[count:]]

    def advance(index: Index, carried: list[Register], old: _State, is_last: bool) -> _Step:
        inner, rows = scope.inner(old.slots), [scope.row(y, (index,)) for y in ys]
        homes = zip(body.outputs, [*(slot if is_last else None for slot in state.slots), *rows])
        inner.homes = {y: home for y, home in homes if isinstance(home, Stored)}
        results = inner.run(body, [*old.arrays(carried), *(scope.row(x, (index,)) for x in xs)])
        for row, result in zip(rows, results[count:]):
            assert isinstance(row, Stored)
            if result is not row:
                inner.write(row, result)
        new = state if is_last else state.moved(inner, results[:count])
        return new, new.update(inner, results[:count])

    def step(index: Index, carried: list[Register]) -> list[Register]:
        return advance(index, carried, state, is_last=True)[1]

    def two_steps(pair: Index, carried: list[Register]) -> list[Register]:
        first, second = (pair * 2, pair * 2 + 1)[::direction]
        between, carried = advance(first, carried, state, is_last=False)
        return advance(second, carried, between, is_last=True)[1]

    order, direction = Order(reverse=loop.params["reverse"]), -1 if loop.params["reverse"] else 1
    if length <= 1 or loop.params["unroll"] or (is_short(length, body) and not any(state.slots)):
        for index in range(length)[::direction]:
            values = step(index, values)
    elif scope.room.has_lanes and not scope.room.target.is_gpu and _moves_its_state(loop):
        if length % 2 and order.reverse:
            values = step(length - 1, values)
        values = scope.b.loop(length // 2, values, two_steps, order)
        if length % 2 and not order.reverse:
            values = step(length - 1, values)
    else:
        values = scope.b.loop(length, values, step, order)
    return [*state.arrays(values), *ys]


def _moves_its_state(loop: Instruction) -> bool:
    """Whether a short step, such as a stencil's, would end by copying a large array into its slot.

    Of two steps, the first can leave it elsewhere, and the second brings it back.
    """
    (body,), count = loop.bodies, loop.carried
    large = [x for x in body.inputs[:count] if x.size >= thresholds.SWAPPED]
    steps = body.instructions
    if not large or len(steps) > thresholds.SWAPPED_INSTRUCTIONS or any(s.bodies for s in steps):
        return False
    joined = {s.outputs[0].shape for s in steps if s.kind in ("concatenate", "pad")}
    passed_on = {y for x, y in zip(body.inputs, body.outputs[:count]) if y is not x}
    return any(x in passed_on or x.shape in joined for x in large)


def while_loop(scope: Scope, loop: Instruction) -> Sequence[Array]:
    test, body = loop.bodies
    state, values = _enter(scope, loop)

    def step(_: Index, carried: list[Register]) -> list[Register]:
        arrays = state.arrays(carried)
        scope.b.effect(ir.Break(scope.inner().run(test, arrays)[0].at(())))
        inner = scope.inner(state.slots)
        inner.homes = {y: slot for y, slot in zip(body.outputs, state.slots) if slot}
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
