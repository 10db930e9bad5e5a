"""Merges loops of equal length, so that an array passes from one to the next in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from sys import maxsize

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.dead_code import eliminate


@dataclass(eq=False)
class _Step:
    """A statement of the block being fused, with all that happens inside it."""

    statement: ir.Statement
    size: int = 0
    operands: set[ir.Register] = field(default_factory=set)
    read: set[ir.Buffer] = field(default_factory=set)
    written: set[ir.Buffer] = field(default_factory=set)
    is_opaque: bool = False  # What it touches cannot be told from its indices alone.

    def add(self, statement: ir.Statement) -> "_Step":
        for s in statement.walk():
            self.size += 1
            self.operands.update(s.operands)
            self.read.update(s.reads)
            self.written.update(s.writes)
            self.is_opaque |= s.may_fail
        return self

    def conflicts(self, earlier: "_Step") -> set[ir.Buffer]:
        return earlier.written & (self.read | self.written) | earlier.read & self.written

    def takes_from(self, earlier: "_Step") -> bool:
        return not self.operands.isdisjoint(earlier.statement.results)


def fuse(nest: ir.Nest) -> ir.Nest:
    fuser = _Fuser()
    fuser.block(nest.body)
    return eliminate(_Rebuilder(fuser).nest(nest)) if fuser.counters else nest


class _Fuser:
    def __init__(self) -> None:
        self.counters: dict[
            ir.Register, ir.Register
        ] = {}  # That of the loop which took each one in.
        self.bodies: dict[ir.Block, ir.Block] = {}  # Likewise.

    def block(self, block: ir.Block) -> None:
        if sum(isinstance(s, ir.Loop) for s in block.statements) > 1:
            steps: list[_Step] = []
            for statement in block.statements:
                self._place(steps, _Step(statement).add(statement))
            block.statements = [step.statement for step in steps]
        for statement in block.statements:
            for inner in statement.blocks:
                self.block(inner)

    def _place(self, steps: list[_Step], new: _Step) -> None:
        """Moves a loop up into an earlier one, and with it the single statements that it needs."""
        loop, moved = new.statement, [new]
        is_counted = isinstance(loop, ir.Loop) and loop.count is not None
        for k in range(len(steps) - 1, -1, -1)[: thresholds.FUSION_REACH if is_counted else 0]:
            earlier = steps[k]
            blocks = [m for m in moved if m.takes_from(earlier) or m.conflicts(earlier)]
            if blocks in ([], [new]) and self._may_merge(earlier, new):
                self._merge(earlier, new)
                steps[k:] = [*moved[:0:-1], *(step for step in steps[k:] if step not in moved)]
                return
            if isinstance(earlier.statement, ir.Break) or (blocks and earlier.statement.blocks):
                break
            if blocks:
                moved.append(earlier)
        steps.append(new)

    def _may_merge(self, earlier: _Step, later: _Step) -> bool:
        a, b = earlier.statement, later.statement
        if not (isinstance(a, ir.Loop) and isinstance(b, ir.Loop)) or later.takes_from(earlier):
            return False
        if earlier.is_opaque or later.is_opaque or not _run_alike(a, b):
            return False
        conflicts = later.conflicts(earlier)
        return earlier.size + later.size <= thresholds.FUSED_STATEMENTS and all(
            self._steps_are_apart([a, b], buffer) for buffer in conflicts
        )

    def _steps_are_apart(self, loops: Sequence[ir.Loop], buffer: ir.Buffer) -> bool:
        """Whether each step of the loops touches a part of the buffer that no other step does."""
        footprints = [each for loop in loops for each in self._footprints(loop, buffer)]
        if len({(stride, around) for stride, around, _, _ in footprints}) > 1:
            return False
        low, high = min(each[2] for each in footprints), max(each[3] for each in footprints)
        return high - low < abs(footprints[0][0])

    def _footprints(
        self, loop: ir.Loop, buffer: ir.Buffer
    ) -> Iterator[tuple[int, frozenset[tuple[ir.Register, int]], int, int]]:
        """For each access: its step along the loop, its terms from outside, the rest's range."""
        inside = list(loop.body.walk())
        counts = {s.counter: s.count or 0 for s in inside if isinstance(s, ir.Loop)}
        carried = [v for s in (loop, *inside) if isinstance(s, ir.Loop) for v in s.carried]
        own = {*carried, *(value for s in inside for value in s.results)}
        for s in inside:
            if not isinstance(s, ir.Access) or s.buffer is not buffer:
                continue
            stride, around = 0, []
            low = high = ir.offset_of(s.index)
            for value, step in ir.terms_of(s.index):
                value = self.counters.get(value, value)
                if value is loop.counter:
                    stride += step
                elif value in counts or value in own:
                    reach = step * (counts[value] - 1) if value in counts else buffer.size
                    low, high = low + min(reach, 0), high + max(reach, 0)
                else:
                    around.append((value, step))
            yield stride, frozenset(around), low, high

    def _merge(self, earlier: _Step, later: _Step) -> None:
        a, b = earlier.statement, later.statement
        assert isinstance(a, ir.Loop) and isinstance(b, ir.Loop)
        self.counters[b.counter], self.bodies[b.body] = a.counter, a.body
        a.body.statements += b.body.statements
        a.carried, a.starts = a.carried + b.carried, a.starts + b.starts
        a.nexts, a.results = a.nexts + b.nexts, a.results + b.results
        first, second = a.order, b.order
        folds = None if first.folds is None or second.folds is None else first.folds + second.folds
        a.order = replace(first, folds=folds, is_parallel=first.is_parallel and second.is_parallel)
        earlier.add(b)


def _run_alike(a: ir.Loop, b: ir.Loop) -> bool:
    """A map has taken in all that it should, and a tile of registers has no room for more."""
    if any(order.lane or order.bounds or order.registers for order in (a.order, b.order)):
        return False
    kinds = {(loop.count, loop.order.reverse, loop.order.folds is None) for loop in (a, b)}
    return len(kinds) == 1


class _Rebuilder:
    """Emits a nest again, so that the builder reuses what merged loops now have in common."""

    def __init__(self, fuser: _Fuser) -> None:
        self._b, self._counters, self._bodies = Builder(maxsize), fuser.counters, fuser.bodies
        self._values: dict[ir.Register, ir.Register] = {}
        self._homes: dict[ir.Block, ir.Block] = {}
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}

    def nest(self, old: ir.Nest) -> ir.Nest:
        self._block(old.body, [])
        results = [self._buffer(buffer) for buffer in old.results]
        return ir.Nest(list(map(self._buffer, old.arguments)), results, self._b.top)

    def _buffer(self, old: ir.Buffer) -> ir.Buffer:
        if old not in self._buffers:
            home = self._homes[self._bodies.get(old.block, old.block)]
            self._buffers[old] = replace(old, block=home)
        return self._buffers[old]

    def _value(self, old: ir.Register) -> ir.Register:
        if old.constant is not None:
            return self._b.constant(old.constant, old.dtype)
        return self._values[self._counters.get(old, old)]

    def _index(self, old: ir.Index) -> ir.Index:
        terms = (self._b.index(self._value(value)) * step for value, step in ir.terms_of(old))
        return sum(terms, ir.offset_of(old))

    def _block(self, block: ir.Block, last: Sequence[ir.Register]) -> list[ir.Register]:
        self._homes[block] = self._b.block
        for statement in block.statements:
            self._b.line = statement.line
            self._values.update(zip(statement.results, self._statement(statement)))
        return list(map(self._value, last))

    def _statement(self, s: ir.Statement) -> Sequence[ir.Register]:
        b = self._b
        if isinstance(s, ir.Op):
            args, dtype = list(map(self._value, s.args)), s.results[0].dtype
            may_reuse = s.name in ("exp", "mask_from_bits", "ne")  # What another loop computed.
            return [b.op(s.name, *args, dtype=dtype)] if may_reuse else b.ops(s.name, args, dtype)
        if isinstance(s, ir.Load):
            return [b.load(self._buffer(s.buffer), self._index(s.index))]
        if isinstance(s, ir.If):
            first, second = (partial(self._block, *side) for side in zip(s.branches, s.values))
            return b.branch(self._value(s.condition), first, second)
        if isinstance(s, ir.Loop):

            def step(counter: ir.Index, carried: list[ir.Register]) -> list[ir.Register]:
                self._values.update(zip([s.counter, *s.carried], [b.value(counter), *carried]))
                return self._block(s.body, s.nexts)

            starts = list(map(self._value, s.starts))
            bounds = s.order.bounds and (
                self._value(s.order.bounds[0]),
                self._value(s.order.bounds[1]),
            )
            return b.loop(s.count, starts, step, replace(s.order, bounds=bounds))
        if isinstance(s, ir.Items):
            with b.items():
                self._block(s.body, [])
        elif isinstance(s, ir.Accumulate):
            b.effect(
                ir.Accumulate(self._buffer(s.buffer), self._index(s.index), self._value(s.value))
            )
        elif isinstance(s, ir.Store):
            b.store(self._buffer(s.buffer), self._index(s.index), self._value(s.value))
        elif isinstance(s, ir.Call):
            b.effect(replace(s, arrays=list(map(self._buffer, s.arrays))))
        elif isinstance(s, ir.Conditional):
            b.effect(replace(s, condition=self._value(s.condition)))
        return []
