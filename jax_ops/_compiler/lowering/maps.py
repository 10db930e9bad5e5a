"""Lowers a map: one loop over its items.

A map with folds is cut into parts, each with totals of its own, which are then joined in order. So
threads can share the parts, a sum does not depend on which thread ran what, and a long one stays
accurate.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering import control, reductions
from jax_ops._compiler.lowering.arrays import Array, Lazy, Scalars, Stored
from jax_ops._compiler.lowering.elementwise import ON_BOOLS, combine
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Index, Order, Register
from jax_ops._compiler.tensor import work
from jax_ops._compiler.tensor.flow import Instruction, Tensor

_UNIT = 64  # Parts start at multiples of this, and so at a whole vector of any width.


def lower(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    return _Map(scope, instruction).results()


class _Map:
    def __init__(self, scope: Scope, instruction: Instruction) -> None:
        self._scope, self._map, self._length = scope, instruction, instruction.params["length"]
        (self._body,), folds = instruction.bodies, instruction.params["folds"]
        self._lane = instruction.params.get("lanes") if scope.room.has_lanes else None
        scope.prepare_for(instruction)
        self._rows = [scope[x] for x in instruction.inputs]
        self._folds = {k: fold for k, fold in enumerate(folds) if fold}
        self._sunk = [
            k for k in self._folds if self._body.outputs[k] in self._body.inputs[len(self._rows) :]
        ]
        self._carried = [k for k in self._folds if k not in self._sunk]
        self._stacks = {
            k: scope.allocate_columns(y.shape, y.dtype)
            if self._lane and y not in scope.results
            else control.allocate_stack(scope, y)
            for k, y in enumerate(instruction.outputs)
            if k not in self._folds
        }

    def results(self) -> list[Array]:
        parts = self._parts()
        totals = self._run(self._scope, None, 1) if parts == 1 else self._in_parts(parts)
        return [self._stacks.get(k) or totals[k] for k in range(len(self._map.outputs))]

    def _parts(self) -> int:
        room, total = self._scope.room, work.work(self._map)
        lanes = room.target.lanes(self._lane) if self._lane else 1
        sizes = sum(self._map.outputs[k].size for k in self._folds)
        if not sizes:
            return 1
        for_threads = min(int(total / lanes / thresholds.WORTH_A_THREAD), room.threads)
        for_accuracy = self._length // (4 * thresholds.SUMMED_IN_TURN * lanes)
        affordable = int(total / (thresholds.PART_OVERHEAD * sizes))
        wanted = max(for_threads, -(-for_accuracy // room.threads) * room.threads)
        return max(min(wanted, affordable, self._length // (_UNIT if self._lane else 1)), 1)

    def _in_parts(self, parts: int) -> dict[int, Array]:
        scope, b, unit = self._scope, self._scope.b, _UNIT if self._lane else 1
        outputs = {k: self._map.outputs[k] for k in self._folds}
        shares = {
            k: control.allocate_stack(scope, Tensor((parts, *y.shape), y.dtype))
            for k, y in outputs.items()
        }
        each, extra = divmod(self._length // unit, parts)

        def first_of(part: Index) -> Register:
            more = b.index(b.op("min", b.value(part), b.constant(extra, INDEX)))
            return b.value((part * each + more) * unit)

        def step(part: Index, _: list[Register]) -> list[Register]:
            is_last = b.op("eq", b.value(part), b.constant(parts - 1, INDEX))
            end = b.op("select", is_last, b.constant(self._length, INDEX), first_of(part + 1))
            inner = scope.inner(room=replace(scope.room, threads=1))
            for k, total in self._run(inner, (first_of(part), end), parts).items():
                row = scope.row(shares[k], (part,))
                assert isinstance(row, Stored)
                inner.write(row, total)
            return []

        b.loop(parts, [], step, Order(is_parallel=self._is_parallel))
        return {
            k: reductions.reduced(scope, shares[k], [0], self._folds[k], y)
            for k, y in outputs.items()
        }

    @property
    def _is_parallel(self) -> bool:
        """Not if its items add to the sink of a map around it."""
        return self._scope.sinks.keys().isdisjoint(self._map.captured)

    def _run(
        self, scope: Scope, bounds: tuple[Register, Register] | None, parts: int
    ) -> dict[int, Array]:
        """Writes the loop, and returns its totals."""
        b, outputs = scope.b, self._map.outputs
        totals: dict[int, Array] = {}
        for k in self._sunk:
            y, zero = outputs[k], reductions.identity(b, "add", outputs[k].dtype)
            sink = scope.allocate_table(y.shape, y.dtype) if self._lane else scope.allocate_for(y)
            flat = Stored(b, sink.buffer, (sink.buffer.size,), y.dtype, (1,))
            scope.write(flat, Lazy(b, flat.shape, y.dtype, lambda _, zero=zero: zero, 0, {}, (0,)))  # type: ignore[misc]
            totals[k] = scope.sinks[self._body.outputs[k]] = sink
        names = [self._fold_name(k) for k in self._carried for _ in range(outputs[k].size)]
        dtypes = [outputs[k].dtype for k in self._carried for _ in range(outputs[k].size)]
        values = [reductions.identity(b, name, dtype) for name, dtype in zip(names, dtypes)]

        def step(index: Index, carried: list[Register]) -> list[Register]:
            terms = self._item(scope, index)
            return [combine(b, *triple) for triple in zip(names, carried, terms)]

        if (
            not self._lane
            and not bounds
            and (self._length == 1 or control.is_short(self._length, self._body))
        ):
            for index in range(self._length):
                values = step(index, values)
        else:
            is_parallel = self._is_parallel and not self._folds
            folds = tuple(names) if self._lane else None
            order = Order(
                is_parallel=is_parallel, folds=folds, lane=self._lane, bounds=bounds, parts=parts
            )
            values = b.loop(self._length, values, step, order)
        given = iter(values)
        for k in self._carried:
            totals[k] = Scalars(
                b, outputs[k].shape, outputs[k].dtype, list(islice(given, outputs[k].size))
            )
        return totals

    def _fold_name(self, k: int) -> str:
        name = self._folds[k]
        return ON_BOOLS.get(name, name) if self._map.outputs[k].dtype == BOOL else name

    def _item(self, scope: Scope, index: Index) -> list[Register]:
        """Writes one item's code, and returns its terms of the carried folds."""
        room = scope.room.for_items(self._lane) if self._lane else scope.room
        inner = scope.inner(room=replace(room, threads=1) if self._length >= room.threads else room)
        items = [scope.row(x, (index,)) for x in self._rows]
        for k, (whole, item) in enumerate(zip(self._rows, items)):
            if self._lane and whole.strided[0] and not inner.is_small(item.shape):
                items[k] = own = inner.allocate(item.shape, item.dtype, None)
                inner.write(own, item, in_rows=True)
        results = inner.run(self._body, items)
        for k, stack in self._stacks.items():
            row = scope.row(stack, (index,))
            assert isinstance(row, Stored)
            inner.write(row, results[k], in_rows=bool(self._lane and stack.strided[0]))
        return [value for k in self._carried for value in inner.scalars(results[k]).values]


RULES: dict[str, Rule] = {"map": lower}
