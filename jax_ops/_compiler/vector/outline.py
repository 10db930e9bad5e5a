"""Cuts a long kernel into functions.

A compiler's time grows much faster than a function's length, and functions can be compiled on
several cores. A value that passes from one to another does so through a buffer of one element, much
as it would through the stack.
"""

from collections import defaultdict
from collections.abc import Sequence

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Block, Buffer, Register
from jax_ops._compiler.vector import ir as vir


def outline(nest: ir.Nest) -> ir.Nest:
    if len(nest.body.walk()) > thresholds.LONGEST_FUNCTION:
        _cut(nest.body)
        _Passing(nest.body)
    return nest


def share_code(nest: ir.Nest) -> ir.Nest:
    """Of the statements whose code is long, only those that run most often are inlined."""
    runs: dict[ir.Statement, float] = {}

    def count(block: Block, times: float) -> None:
        for s in block.statements:
            is_math = isinstance(s, ir.Op | vir.Packed) and not s.name.startswith("team_")
            is_moved = isinstance(s, vir.Gather | vir.Scatter) and not s.places.agree
            if (is_math or is_moved) and s.cost >= thresholds.LONG_CODE:
                runs[s] = times
            for inner in s.blocks:
                count(inner, times * s.steps)

    count(nest.body, 1)
    if len(runs) > thresholds.MOST_INLINED:
        # Those that run equally often are all inlined, or none is.
        cut = sorted(runs.values(), reverse=True)[thresholds.MOST_INLINED]
        for s, times in runs.items():
            s.is_shared = times <= cut
    return nest


def _cut(block: Block) -> int:
    """Returns how many statements are left outside the functions."""
    most = thresholds.FUNCTION_STATEMENTS
    sizes = [
        1 + sum(len(b.walk()) if isinstance(s, vir.Peeled) else _cut(b) for b in s.blocks)
        for s in block.statements
    ]
    if sum(sizes) <= most:
        return sum(sizes)
    old, block.statements, total = block.statements, [], 0
    pieces: list[tuple[list[ir.Statement], int]] = [([], 0)]
    for statement, size in zip(old, sizes):
        stays = isinstance(statement, ir.Break | ir.Items)
        if stays or pieces[-1][1] + size > most:
            pieces.append(([], 0))
        pieces[-1][0].append(statement)
        pieces[-1] = pieces[-1][0], 0 if stays else pieces[-1][1] + size
        if stays:
            pieces.append(([], 0))
    for statements, size in pieces:
        is_apart = size > most // 8
        block.statements += [vir.Apart(Block(statements))] if is_apart else statements
        total += 1 if is_apart else size
    return total


class _Passing:
    """Stores each register that another function reads, and loads it again there."""

    def __init__(self, top: Block) -> None:
        self._homes: dict[Register, Block] = {}  # The block that would own its buffer.
        self._loads: dict[Register, ir.Load] = {}  # Those that can simply be made again.
        self._slots: dict[Register, Buffer] = {}
        self._missing: defaultdict[tuple[Block, int], list[Register]] = defaultdict(list)
        self._find(top, top, set(), (), ())
        self._insert(top, ())
        for block in reversed(top.blocks()):
            block.statements = [new for s in block.statements for new in self._in_place(s)]

    def _find(
        self,
        block: Block,
        owner: Block,
        seen: set[Register],
        bound: Sequence[Register],
        given: Sequence[Register],
    ) -> None:
        def need(registers: Sequence[Register], place: int) -> None:
            for register in registers:
                if register.constant is None and register not in seen:
                    seen.add(register)
                    self._missing[block, place].append(register)
                    if register not in self._loads and register not in self._slots:
                        home = self._homes[register]
                        self._slots[register] = Buffer(
                            register.dtype, 1, home, lanes=register.lanes
                        )

        def define(registers: Sequence[Register]) -> None:
            seen.update(registers)
            self._homes.update(dict.fromkeys(registers, owner))

        define(bound)
        for place, s in enumerate(block.statements):
            inside = [register for inner in s.blocks for register in s.given_by(inner)]
            need(s.starts if isinstance(s, ir.Loop) else [], place)
            need([register for register in s.operands if register not in inside], place)
            for inner in s.blocks:
                if isinstance(s, vir.Apart):
                    self._find(inner, owner, set(), (), ())
                else:
                    self._find(inner, inner, set(seen), s.bound, s.given_by(inner))
            define(s.results)
            if type(s) is ir.Load and s.buffer.is_argument and isinstance(s.index, int):
                self._loads[s.results[0]] = s
        need(given, len(block.statements))

    def _insert(self, block: Block, bound: Sequence[Register]) -> None:
        old, block.statements = block.statements, self._stores(bound)
        for place, s in enumerate([*old, None]):
            for register in self._missing.get((block, place), ()):
                source = self._loads.get(register)
                where = (source.buffer, source.index) if source else (self._slots[register], 0)
                block.statements.append(ir.Load(*where, results=[register]))
            if s:
                block.statements += [s, *self._stores(s.results)]
                for inner in s.blocks:
                    self._insert(inner, s.bound)

    def _stores(self, registers: Sequence[Register]) -> list[ir.Statement]:
        return [ir.Store(self._slots[r], 0, r) for r in registers if r in self._slots]

    def _in_place(self, loop: ir.Statement) -> list[ir.Statement]:
        """What a loop passes to a function stays in its buffer from step to step."""
        if not isinstance(loop, ir.Loop) or self._slots.keys().isdisjoint(loop.carried):
            return [loop]
        body, before, after = loop.body, list[ir.Statement](), list[ir.Statement]()
        places = {s: k for k, s in enumerate(body.walk())}
        accesses: defaultdict[Buffer | None, list[ir.Access]] = defaultdict(list)
        for s in places:
            if isinstance(s, ir.Access):
                accesses[s.buffer].append(s)
        kept, leaves = [], places[loop.exit] if loop.exit else 0
        for row in zip(loop.carried, loop.starts, loop.nexts, loop.results):
            carried, start, following, result = row
            if not (slot := self._slots.get(carried)) or result.lanes != carried.lanes:
                kept.append(row)
                continue
            slot.block, (first, *_, last) = self._homes[result], accesses.pop(slot)
            before.append(ir.Store(slot, 0, start))
            after.append(ir.Load(slot, 0, results=[result]))
            body.statements[places[first]] = ir.Load(slot, 0, results=[carried])
            # The next value goes straight there, if by then nothing needs the old one.
            later = [] if following in loop.carried else accesses[self._slots.get(following)]
            is_made = later and isinstance(later[0], ir.Store) and following.lanes == carried.lanes
            if is_made and places[later[0]] > max(places[last], leaves):
                while later:
                    later.pop().buffer = slot
            else:
                body.statements.append(ir.Store(slot, 0, following))
        loop.carried, loop.starts, loop.nexts, loop.results = (
            [row[k] for row in kept] for k in range(4)
        )
        return [*before, loop, *after]
