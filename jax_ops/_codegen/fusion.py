"""Merges loops of equal length, so that an array passes from one to the next in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax_ops._codegen import ir
from jax_ops._codegen.builder import Builder

_LARGEST = 160  # Statements in a merged loop. More would not keep their values in registers.
_REACH = 256  # How many statements back a partner is looked for.


@dataclass(eq=False)
class _Step:
    """A statement of the block being fused, with all that happens inside it."""

    statement: ir.Statement
    size: int = 0
    operands: set[ir.Value] = field(default_factory=set)
    read: set[ir.Buffer] = field(default_factory=set)
    written: set[ir.Buffer] = field(default_factory=set)

    def add(self, statement: ir.Statement) -> "_Step":
        for s in statement.walk():
            self.size += 1
            self.operands.update(s.operands)
            if isinstance(s, ir.Access):
                (self.written if isinstance(s, ir.Store) else self.read).add(s.buffer)
        return self

    def conflicts(self, earlier: "_Step") -> set[ir.Buffer]:
        return earlier.written & (self.read | self.written) | earlier.read & self.written

    def takes_from(self, earlier: "_Step") -> bool:
        return not self.operands.isdisjoint(earlier.statement.results)


def fuse(function: ir.Function) -> ir.Function:
    fuser = _Fuser()
    fuser.block(function.body)
    return _Rebuilder(fuser).function(function) if fuser.counters else function


class _Fuser:
    def __init__(self) -> None:
        self.counters: dict[ir.Value, ir.Value] = {}  # That of the loop which took each one in.
        self.bodies: dict[ir.Block | None, ir.Block] = {}  # Likewise.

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
        for k in range(len(steps) - 1, -1, -1)[: _REACH if is_counted else 0]:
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
        if (a.count, a.reverse, a.folds is None) != (b.count, b.reverse, b.folds is None):
            return False
        conflicts = later.conflicts(earlier)
        return earlier.size + later.size <= _LARGEST and all(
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
    ) -> Iterator[tuple[int, frozenset[tuple[ir.Value, int]], int, int]]:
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
        a.folds = None if a.folds is None or b.folds is None else a.folds + b.folds
        a.is_parallel &= b.is_parallel
        earlier.add(b)


class _Rebuilder:
    """Emits a function again, so that the builder reuses what merged loops now have in common."""

    def __init__(self, fuser: _Fuser) -> None:
        self._b, self._counters, self._bodies = Builder(), fuser.counters, fuser.bodies
        self._values: dict[ir.Value, ir.Value] = {}
        self._homes: dict[ir.Block | None, ir.Block | None] = {None: None}
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}

    def function(self, old: ir.Function) -> ir.Function:
        self._block(old.body, [])
        results = [self._buffer(buffer) for buffer in old.results]
        return ir.Function(list(map(self._buffer, old.arguments)), results, self._b.top)

    def _buffer(self, old: ir.Buffer) -> ir.Buffer:
        if old not in self._buffers:
            home = self._homes[self._bodies.get(old.block, old.block)]
            self._buffers[old] = ir.Buffer(old.dtype, old.size, home)
        return self._buffers[old]

    def _value(self, old: ir.Value) -> ir.Value:
        if old.constant is not None:
            return self._b.constant(old.constant, old.dtype)
        return self._values[self._counters.get(old, old)]

    def _index(self, old: ir.Index) -> ir.Index:
        terms = (self._b.index(self._value(value)) * step for value, step in ir.terms_of(old))
        return sum(terms, ir.offset_of(old))

    def _block(self, block: ir.Block, last: Sequence[ir.Value]) -> list[ir.Value]:
        self._homes[block] = self._b.block
        for statement in block.statements:
            self._b.line = statement.line
            self._values.update(zip(statement.results, self._statement(statement)))
        return list(map(self._value, last))

    def _statement(self, s: ir.Statement) -> Sequence[ir.Value]:
        b = self._b
        if isinstance(s, ir.Op):
            return b.ops(s.name, list(map(self._value, s.args)), s.results[0].dtype)
        if isinstance(s, ir.Load):
            return [b.load(self._buffer(s.buffer), self._index(s.index))]
        if isinstance(s, ir.If):
            first, second = (partial(self._block, *side) for side in zip(s.branches, s.values))
            return b.branch(self._value(s.condition), first, second)
        if isinstance(s, ir.Loop):

            def step(counter: ir.Index, carried: list[ir.Value]) -> list[ir.Value]:
                self._values.update(zip([s.counter, *s.carried], [b.value(counter), *carried]))
                return self._block(s.body, s.nexts)

            starts = list(map(self._value, s.starts))
            return b.loop(s.count, starts, step, s.reverse, s.folds, s.is_parallel)
        if isinstance(s, ir.Store):
            b.store(self._buffer(s.buffer), self._index(s.index), self._value(s.value))
        elif isinstance(s, ir.Check):
            b.check(self._value(s.condition), s.message)
        elif isinstance(s, ir.Break):
            b.leave_unless(self._value(s.condition))
        return []
