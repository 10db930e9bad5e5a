"""Lowers loops and branches.

What a loop carries or a branch returns is its state. The small arrays of the state are values of
the statement. Each long one has a buffer, its slot, which the body updates in place where it can.
"""

from collections.abc import Sequence
from itertools import islice

from jax_ops._codegen.arrays import Array, Scalars, Stored
from jax_ops._codegen.elementwise import rounded
from jax_ops._codegen.graph import Axis, Graph, Node, Var
from jax_ops._codegen.ir import Index, Value
from jax_ops._codegen.scope import Rule, Scope

_SHORT = 48  # A loop whose steps have no more nodes in all is written out.


def overwrite(scope: Scope, arrays: dict[Stored, Array]) -> None:
    """Writes arrays into slots, as if all at once. They may read the slots."""
    pending = {
        slot: array
        for slot, array in arrays.items()
        if not (isinstance(array, Stored) and array.reads.get(slot.buffer))
    }
    while pending:
        # First the slots that no other array still reads.
        read = {b for s, array in pending.items() for b in array.reads if b is not s.buffer}
        slot = next((s for s in pending if s.buffer not in read), next(iter(pending)))
        for other, array in pending.items():
            if slot.buffer in array.reads and not (other is slot and array.reads[slot.buffer]):
                pending[other] = scope.copy(array)
        scope.write(slot, pending.pop(slot))


class _State:
    def __init__(self, scope: Scope, variables: Sequence[Var], slots: list[Stored | None]) -> None:
        self._scope, self._variables, self.slots = scope, variables, slots

    def arrays(self, values: list[Value]) -> list[Array]:
        given, b = iter(values), self._scope.b
        return [
            slot or Scalars(b, var.shape, var.dtype, list(islice(given, var.size)))
            for var, slot in zip(self._variables, self.slots)
        ]

    def values(self, scope: Scope, arrays: Sequence[Array]) -> list[Value]:
        small = [scope.scalars(array) for array, slot in zip(arrays, self.slots) if not slot]
        return [rounded(scope.b, value, array.dtype) for array in small for value in array.values]

    def update(self, scope: Scope, arrays: Sequence[Array]) -> list[Value]:
        """Makes the arrays the new state."""
        values = self.values(scope, arrays)
        overwrite(scope, {slot: array for slot, array in zip(self.slots, arrays) if slot})
        return values


def _enter_loop(scope: Scope, node: Node, carried: Sequence[Var]) -> tuple[_State, list[Value]]:
    for var in node.captured:
        scope.cheap(var)
    slots = [None if scope.is_small(var.shape) else scope.take(var, node) for var in carried]
    state = _State(scope, carried, slots)
    return state, state.values(scope, [scope[var] for var in carried])


def scan(scope: Scope, node: Node) -> Sequence[Array]:
    (body,), count, length = node.bodies, node.params["carried"], node.params["length"]
    state, values = _enter_loop(scope, node, node.inputs[:count])
    xs = [scope[var] for var in node.inputs[count:]]
    ys = [scope.allocate(var.shape, var.dtype) for var in node.outputs[count:]]

    def step(index: Index, carried: list[Value]) -> list[Value]:
        def row(array: Array) -> Array:
            rest = range(len(array.shape) - 1)
            starts = (index, *(0 for _ in rest))
            return scope.view(array, array.shape[1:], [Axis(None), *map(Axis, rest)], starts)

        inner = scope.inner(state.slots)
        results = inner.run(body, [*state.arrays(carried), *map(row, xs)])
        for y, result in zip(map(row, ys), results[count:]):
            assert isinstance(y, Stored)
            inner.write(y, result)
        return state.update(inner, results[:count])

    is_short = length * len(body.nodes) <= _SHORT and not any(n.bodies for n in body.nodes)
    if length <= 1 or node.params["unroll"] or (is_short and not any(state.slots)):
        for index in range(length)[:: -1 if node.params["reverse"] else 1]:
            values = step(index, values)
    else:
        values = scope.b.loop(length, values, step, node.params["reverse"])
    return [*state.arrays(values), *ys]


def while_loop(scope: Scope, node: Node) -> Sequence[Array]:
    test, body = node.bodies
    state, values = _enter_loop(scope, node, node.inputs)

    def step(_: Index, carried: list[Value]) -> list[Value]:
        arrays = state.arrays(carried)
        scope.b.leave_unless(scope.inner().run(test, arrays)[0].at(()))
        inner = scope.inner(state.slots)
        return state.update(inner, inner.run(body, arrays))

    return state.arrays(scope.b.loop(None, values, step))


def _origin(graph: Graph, var: Var) -> Var:
    """The array that a result of the graph is, or is an update of."""
    for node in reversed(graph.nodes):
        if var not in node.outputs:
            continue
        k = node.outputs.index(var)
        if node.op == "cond":
            origins = (_origin(body, body.outputs[k]) for body in node.bodies)
            var = next((origin for origin in origins if origin in node.captured), var)
        elif node.op in ("update_at", "scatter", "while") or k < node.params.get("carried", 0):
            var = node.inputs[k]
    return var


def cond(scope: Scope, node: Node) -> Sequence[Array]:
    b, slots = scope.b, list[Stored | None]()
    taken: dict[Var, Stored] = {}
    for k, out in enumerate(node.outputs):
        origins = (_origin(body, body.outputs[k]) for body in node.bodies)
        origin = next((v for v in origins if v in node.captured and v not in taken), None)
        if scope.is_small(out.shape):
            slots.append(None)
        elif origin:
            slots.append(taken.setdefault(origin, scope.take(origin, node)))
        else:
            slots.append(scope.allocate(out.shape, out.dtype))
    state, index = _State(scope, node.outputs, slots), scope[node.inputs[0]].at(())

    def run(k: int) -> list[Value]:
        inner = scope.inner(slots)
        for var, slot in taken.items():
            inner.bind(var, slot)
        return state.update(inner, inner.run(node.bodies[k], []))

    def among(first: int, end: int) -> list[Value]:
        if end - first == 1:
            return run(first)
        middle = (first + end) // 2
        is_low = b.op("lt", index, b.constant(middle, index.dtype))
        return b.branch(is_low, lambda: among(first, middle), lambda: among(middle, end))

    return state.arrays(among(0, len(node.bodies)))


def check(scope: Scope, node: Node) -> Sequence[Array]:
    holds = scope[node.inputs[0]]
    scope.each(
        holds.shape,
        holds.cost,
        lambda position: scope.b.check(holds.at(position), node.params["message"]),
        ordered=len(holds.shape),
    )
    return []


RULES: dict[str, Rule] = {"scan": scan, "while": while_loop, "cond": cond, "check": check}
