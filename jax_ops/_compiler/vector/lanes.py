"""Rewrites the code of one step of a loop, so that it runs as many steps as a vector has lanes.

A branch or a loop whose condition differs between lanes runs under a mask, for as long as any lane
needs it. Only stores, and the values that such a statement gives, have to heed the mask.
"""

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from math import inf

import numpy as np

from jax_ops._compiler.refusals import Line
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Affine, Block, Buffer, Index, Register
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.ir import Places
from jax_ops._compiler.vector.varying import Varying


def constant(number: object, dtype: np.dtype) -> Register:
    return Register(dtype, constant=np.asarray(number).astype(dtype).flat[0])


class Writer:
    """Appends statements to a block."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.line: Line | None = None

    def add(self, statement: ir.Statement) -> None:
        statement.line = statement.line or self.line
        self.block.statements.append(statement)

    def register(self, dtype: np.dtype, lanes: int = 1) -> Register:
        return Register(dtype, self.block, lanes=lanes)

    def op(
        self, name: str, *args: Register, dtype: np.dtype | None = None, lanes: int = 0
    ) -> Register:
        result = self.register(dtype or args[-1].dtype, lanes or max(arg.lanes for arg in args))
        self.add(ir.Op(name, args, results=[result]))
        return result

    def load(self, buffer: Buffer, index: Index) -> Register:
        result = self.register(buffer.held, buffer.lanes)
        self.add(ir.Load(buffer, index, results=[result]))
        return result

    def select(self, mask: Register, chosen: Register, other: Register) -> Register:
        if chosen.dtype != BOOL:
            return self.op("select", mask, chosen, other)
        return self.op(
            "or", self.op("and", mask, chosen), self.op("and", self.op("not", mask), other)
        )

    def both(self, mask: Register | None, condition: Register) -> Register:
        return self.op("and", mask, condition) if mask else condition


@dataclass
class Step:
    """What the lanes of one vector stand for."""

    lanes: int
    counter: Register | None = None  # The lanes have its consecutive values,
    first: Index = 0  # from this on.
    n: Register | None = None  # If given, only so many lanes are real.
    counted: Register | None = None  # If given, the mask of the lanes whose `Accumulate`s count.
    # Buffers from outside to which each lane adds in a copy of its own: the copies, by the
    # original.
    copies: dict[Buffer, Buffer] = field(default_factory=dict)
    spread: Set[Buffer] = frozenset()  # Arguments of which each lane has its own, where that lies.


class Lanes:
    def __init__(self, varying: Varying, step: Step, target: Target) -> None:
        self._varying, self._step, self._target = varying, step, target
        self._out = Writer(Block())
        self._mask: Register | None = None  # The lanes that the current block runs for.
        self._masks: dict[Block, Register | None] = {}
        self._known: dict[Hashable, Places] = {}  # Those that the current block can see.
        self._breaks: dict[ir.Break, Register] = {}  # The mask of the lanes that go on.
        self._products: dict[Register, Sequence[Register]] = {}
        self._spans: dict[Register, float] = {}  # Integers from 0 to below this.

    def widen(self, things: Sequence[Register | Buffer]) -> None:
        for thing in things:
            if thing in self._varying:
                thing.lanes = self._step.lanes

    def block(self, block: Block, start: Sequence[ir.Statement] = ()) -> Writer:
        """Rewrites it in place, after the `start`, and returns what appends to it."""
        old, block.statements = block.statements, list(start)
        around, known, mask = self._out, dict(self._known), self._mask
        self._out, self._masks[block] = Writer(block), mask
        for statement in old:
            self._out.line = statement.line
            self.widen(statement.results)
            self._statement(statement)
        written, self._out, self._known, self._mask = self._out, around, known, mask
        return written

    def _statement(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Op):
            self._op(s)
        elif isinstance(s, ir.Access):
            self._access(s)
        elif isinstance(s, ir.Loop):
            self._loop(s)
        elif isinstance(s, ir.If):
            self._if(s)
        elif isinstance(s, ir.Break):
            self._break(s)
        elif isinstance(s, ir.Call):
            self.widen(s.arrays)
            s.mask = self._mask if any(x.lanes > 1 for x in s.arrays) else None
            self._out.add(s)
        elif isinstance(s, vir.Stage):
            s.mask = self._mask
            self._out.add(s)
        else:
            assert isinstance(s, ir.Check)
            fails = self._out.both(self._mask, self._out.op("not", s.condition))
            s.condition = self._out.op("not", self._any(fails))
            self._out.add(s)

    def _any(self, mask: Register) -> Register:
        return self._out.op("any", mask, lanes=1) if mask.lanes > 1 else mask

    def _op(self, s: ir.Op) -> None:
        if s.name == "largest" and self._mask and s.args[0].lanes > 1:
            s.args = [self._out.op("select", self._mask, s.args[0], constant(0, s.args[0].dtype))]
        if s.name == "mul" and s.results[0].dtype.kind == "f":
            self._products[s.results[0]] = s.args
        elif s.results[0].dtype.kind in "iu":
            self._note_span(s)
        self._out.add(s)

    def _note_span(self, s: ir.Op) -> None:
        """Follows the operations that clamp an index."""
        (y, *_), bound, span = s.results, s.args[-1].constant, self._spans.get(s.args[0])
        if s.name == "max" and bound == 0:
            self._spans[y] = inf
        elif s.name == "min" and span and bound is not None and int(bound) >= 0:
            self._spans[y] = int(bound) + 1
        elif s.name == "convert" and span and span <= np.iinfo(y.dtype).max:
            self._spans[y] = span

    def _if(self, s: ir.If) -> None:
        if not self._varying.diverges(s):
            for branch in s.branches:
                self.block(branch)
            return self._out.add(s)
        out, around, sides = self._out, self._mask, []
        for branch, values, is_first in zip(s.branches, s.values, (True, False)):
            if branch.statements:
                self._mask = out.both(
                    around, s.condition if is_first else out.op("not", s.condition)
                )
                self.block(branch)
                given = [out.register(result.dtype, result.lanes) for result in s.results]
                zeros = [constant(0, result.dtype) for result in s.results]
                out.add(
                    ir.If(self._any(self._mask), [branch, Block()], [values, zeros], results=given)
                )
                values = given
            sides.append(values)
        self._mask = around
        for result, first, second in zip(s.results, *sides):
            out.add(ir.Op("barrier", [out.select(s.condition, first, second)], results=[result]))

    def _loop(self, s: ir.Loop) -> None:
        self.widen(s.carried)
        if not self._varying.diverges(s):
            self.block(s.body)
            return self._out.add(s)
        around, going = self._mask, Register(BOOL, s.body, lanes=self._step.lanes)
        self._mask = going
        out = self.block(s.body)
        self._mask = around
        assert s.exit
        mask, rows = self._breaks[s.exit], list(zip(s.results, s.carried, s.starts, s.nexts))
        s.results, s.carried, s.starts, s.nexts = [], [], [], []

        def carry(
            result: Register, carried: Register, start: Register, following: Register
        ) -> None:
            for row, register in zip(
                (s.results, s.carried, s.starts, s.nexts), (result, carried, start, following)
            ):
                row.append(register)

        carry(self._out.register(BOOL, going.lanes), going, around or constant(True, BOOL), mask)
        for result, carried, start, following in rows:
            if carried.lanes == 1:  # Each lane keeps the value that it had when it left.
                carry(self._out.register(carried.dtype), carried, start, following)
                carried = out.register(carried.dtype, going.lanes)
            carry(result, carried, start, out.select(mask, following, carried))
        self._out.add(s)

    def _break(self, s: ir.Break) -> None:
        if s.condition.lanes > 1:
            self._mask = self._breaks[s] = self._out.both(self._mask, s.condition)
            s.condition = self._any(self._mask)
        self._out.add(s)

    def _access(self, s: ir.Access) -> None:
        step, out = self._step, self._out
        buffer = step.copies.get(s.buffer, s.buffer)
        self.widen([buffer] if buffer not in step.spread else [])
        index, places = self._split(s, buffer)
        is_own = self._varying.is_inside(buffer) and buffer not in step.spread
        if not isinstance(s, ir.Store):
            if places == Places(stride=1, n=step.n) and buffer.lanes == 1:
                out.add(vir.LoadRun(buffer, index, step.n, results=s.results))
            elif places or buffer in step.spread:
                out.add(vir.Gather(buffer, index, places or Places(), results=s.results))
            else:
                out.add(ir.Load(buffer, index, results=s.results))
            return
        # A lane that is masked off may overwrite what only it will read again, or nothing will.
        mask = None if is_own and self._masks[buffer.block] is self._mask else self._mask
        if isinstance(s, ir.Accumulate):
            is_repeated = not is_own and (buffer.lanes == 1 or step.counter)
            mask = out.both(mask, step.counted) if is_repeated and step.counted else mask
            self._accumulate(buffer, index, places, s.value, mask, is_own)
        elif places == Places(stride=1, n=step.n) and buffer.lanes == 1:
            out.add(vir.StoreRun(buffer, index, s.value, step.n))
        elif places:
            out.add(vir.Scatter(buffer, index, places, [s.value], self._real(mask), adds=False))
        else:
            value = out.select(mask, s.value, out.load(buffer, index)) if mask else s.value
            out.add(ir.Store(buffer, index, value))

    def _real(self, mask: Register | None) -> Register | None:
        """The mask, less the lanes past the end of a last step."""
        step = self._step
        return self._out.both(mask, step.counted) if step.n and step.counted else mask

    def _accumulate(
        self,
        buffer: Buffer,
        index: Index,
        places: Places | None,
        value: Register,
        mask: Register | None,
        is_own: bool,
    ) -> None:
        out, step = self._out, self._step
        if places == Places(stride=1, n=step.n) and buffer.lanes == 1:
            old = out.register(buffer.held, step.lanes)
            out.add(vir.LoadRun(buffer, index, step.n, results=[old]))
            total = self._sum(old, value)
            out.add(
                vir.StoreRun(
                    buffer,
                    index,
                    out.select(mask, total, old) if mask and not step.n else total,
                    step.n,
                )
            )
        elif places:
            # A lane that is masked off adds nothing, which is faster than passing it by.
            value = out.select(mask, value, constant(-0.0, value.dtype)) if mask else value
            out.add(vir.Scatter(buffer, index, places, [value], None, adds=True))
        elif buffer.lanes > 1 or is_own:
            total = self._sum(old := out.load(buffer, index), value)
            out.add(ir.Store(buffer, index, out.select(mask, total, old) if mask else total))
        else:
            terms = out.op(
                "select",
                mask or constant(True, BOOL),
                value,
                constant(0, value.dtype),
                lanes=step.lanes,
            )
            total = out.op("add", out.load(buffer, index), out.op("fold_add", terms, lanes=1))
            out.add(ir.Store(buffer, index, total))

    def _sum(self, old: Register, value: Register) -> Register:
        if factors := self._products.get(value):
            return self._out.op("fma", *factors, old)
        return self._out.op("add", old, value)

    def _split(self, s: ir.Access, buffer: Buffer) -> tuple[Index, Places | None]:
        """The part of its index that all lanes have, and what each adds to it, if anything."""
        step, stride, index = self._step, 0, s.index
        common: Index = ir.offset_of(index)
        wide: list[tuple[Register, int]] = []
        for register, factor in ir.terms_of(index):
            if register is step.counter:
                common, stride = common + step.first * factor, stride + factor
            elif register.lanes > 1:
                wide.append((register, factor))
            else:
                common = common + Affine(((register, factor),))
        if not wide and buffer.lanes == 1:
            return common, Places(stride=stride, n=step.n) if stride else None
        if stride and step.counter:
            common = common + step.first * -stride
            wide.append((step.counter, stride))
        if not wide:
            return common, None
        is_plain = [factor for _, factor in wide] == [1]
        if is_plain and (in_table := self._in_table(s, buffer, wide[0][0])):
            return common, in_table
        # Items that take the same steps have the same index, and an access is then one instruction.
        is_copy = buffer in step.copies.values()
        may_agree = (buffer.lanes > 1 or not step.counter) and buffer not in step.spread
        may_agree &= not is_copy
        key = (tuple(wide), self._mask if may_agree else False)
        if key not in self._known:
            self._known[key] = self._places(wide, may_agree)
        return common, self._known[key]

    def _in_table(self, s: ir.Access, buffer: Buffer, each: Register) -> Places | None:
        """For a table that all lanes read or add to, such as one of a model's groups."""
        step, span, adds = self._step, self._spans.get(each, inf), isinstance(s, ir.Accumulate)
        is_copy = buffer in step.copies.values()
        is_table = is_copy or (buffer.lanes == 1 and buffer not in step.spread)
        is_wide = buffer.dtype == buffer.held and buffer.dtype.itemsize >= 4
        if not (span < inf and is_table and is_wide and (adds or isinstance(s, ir.Load))):
            return None
        # A lane by itself costs about what a register of the table does, or a masked addition.
        lanes = self._target.lanes(buffer.dtype)
        is_short = span <= (lanes * is_copy if adds else lanes * lanes // 2)
        return Places(each, span=int(span), is_short=is_short) if is_short or step.counter else None

    def _places(self, terms: Sequence[tuple[Register, int]], may_agree: bool) -> Places:
        out = self._out
        each, *others = (
            r if factor == 1 else out.op("mul", r, constant(factor, INDEX)) for r, factor in terms
        )
        for other in others:
            each = out.op("add", each, other)
        if not may_agree:
            return Places(each)
        least = constant(np.iinfo(INDEX).min, INDEX)
        common = out.op(
            "largest", out.op("select", self._mask, each, least) if self._mask else each, lanes=1
        )
        differs = out.both(self._mask, out.op("ne", each, common, dtype=BOOL))
        return Places(each, agree=out.op("not", self._any(differs)), common=common)
