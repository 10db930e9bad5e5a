"""Lets a warp move its threads' rows together, through shared memory.

A thread that reads along a row of its own uses 4 bytes of each sector of 32 that its warp fetches.
So the accesses to a short run of a row go to a *tile*, which has that run for each thread. The warp
copies a tile row by row, with neighbouring threads at neighbouring elements. A loop that moves
along a row is cut into chunks, with a tile for each. Where all threads read the same elements one
by one, as a team does outside its rows, a tile of one row serves them all.

All threads of the warp must take part in a copy, so none stands in a branch or a while loop.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product

from jax_ops._compiler import thresholds
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import INDEX, Affine, Block, Buffer, Index, Order, Register
from jax_ops._compiler.target import WARP, Target
from jax_ops._compiler.vector.lanes import Writer, constant

Terms = tuple[tuple[Register, int], ...]


def stage(nest: ir.Nest, team: int, shared: Mapping[Buffer, int], target: Target) -> ir.Nest:
    """`shared` has the bytes of each buffer that is in shared memory already."""
    room = min(thresholds.STAGED_BYTES, target.shared_memory - sum(shared.values()))
    if not team:
        _Stager({*nest.arguments, *nest.results}, nest.items.body, _Own.ITEM).run(room)
    if team != WARP:
        return nest
    maps = [s for s in nest.body.walk() if isinstance(s, gir.Shared) and s.order.lane]
    inside = set(Block([s for s in nest.body.walk() if gir.is_for_threads(s)]).blocks())
    arrays = {b for b in nest.buffers() if b not in shared and b.block not in inside}
    if not gir.phases_of(nest):
        _Stager(arrays, nest.items.body, _Own.NOTHING).run(room // 4)
    for loop in maps:
        _Stager(arrays, loop.body, _Own.STEP, loop.counter).run(room - room // 4)
    return nest


class _Own(Enum):
    """What each thread of a warp has to itself."""

    ITEM = auto()
    STEP = auto()  # Of a map.
    NOTHING = auto()  # They are a team.


@dataclass(frozen=True)
class _Use:
    """An access, as a block around it sees it."""

    access: ir.Access
    fixed: Terms  # Those of its index that are set outside the block.
    stride: int  # For each step of the block's loop.
    inner: Terms
    counts: tuple[int, ...] | None  # Of the inner terms, if all are counters.
    is_certain: bool  # Whether it runs whenever the block does, for all of those.

    @property
    def reach(self) -> tuple[int, int]:
        ends = [step * (n - 1) for (_, step), n in zip(self.inner, self.counts or ())]
        offset = ir.offset_of(self.access.index)
        return offset + sum(min(end, 0) for end in ends), offset + sum(max(end, 0) for end in ends)

    def offsets(self) -> Iterator[int]:
        steps = (
            [step * k for k in range(n)] for (_, step), n in zip(self.inner, self.counts or ())
        )
        return (ir.offset_of(self.access.index) + sum(parts) for parts in product(*steps))


@dataclass
class _Run:
    """The neighbouring elements that some accesses reach in one step."""

    uses: list[_Use]
    low: int
    high: int
    rows: int
    is_whole: bool = False  # It is all of an item's array, at the item's start.

    @property
    def buffer(self) -> Buffer:
        return self.uses[0].access.buffer

    @property
    def stride(self) -> int:
        return self.uses[0].stride

    def has(self, kind: type) -> bool:
        return any(isinstance(use.access, kind) for use in self.uses)

    def width(self, steps: int) -> int:
        return self.high - self.low + 1 + (steps - 1) * abs(self.stride)

    def bytes(self, steps: int) -> int:
        return gir.tile_bytes(self.rows, self.width(steps), self.buffer.dtype.itemsize)

    def is_all_written(self) -> bool:
        stores = (u for u in self.uses if isinstance(u.access, ir.Store) and u.is_certain)
        written = {offset for use in stores for offset in use.offsets()}
        return len(written) == self.width(1) and abs(self.stride) in (0, len(written))


class _Stager:
    """Each thread of a warp runs `body`. If that is the step of a map, `lane` is its counter."""

    def __init__(
        self, arrays: Set[Buffer], body: Block, own: _Own, lane: Register | None = None
    ) -> None:
        self._arrays, self._body, self._own, self._lane = arrays, body, own, lane
        self._inside = set(body.blocks())
        self._in_rows = {each for s in body.walk() if gir.is_for_threads(s) for each in s.walk()}

    def run(self, room: int) -> None:
        body = self._body
        # The loops inside must have some room left.
        runs = _fitting(self._runs(body, None), room * 2 // 3)
        users = {inner: k for k, s in enumerate(body.statements) for inner in s.walk()}
        before, after = defaultdict(list), defaultdict(list)
        for run in runs:
            opening, closing = _window(run, 1, body, 0, 0, constant(run.width(1), INDEX))
            places = [users[use.access] for use in run.uses]
            before[min(places)].append(opening)
            after[max(places)].append(closing)
        rows = enumerate(body.statements)
        body.statements = [each for k, s in rows for each in (*before[k], s, *after[k])]
        self._loops(body, room - sum(run.bytes(1) for run in runs))

    def _loops(self, block: Block, room: int) -> None:
        for k, loop in enumerate(block.statements):
            if not isinstance(loop, ir.Loop) or not gir.is_in_step(loop) or not loop.count:
                continue
            if gir.is_for_threads(loop):
                continue
            runs = [run for run in self._runs(loop.body, loop.counter) if run.stride]
            runs = _fitting(runs, room)
            steps = min(max(map(_wanted_steps, runs), default=1), loop.count)
            while steps > 1 and sum(run.bytes(steps) for run in runs) > room:
                steps = 1 << (steps - 1).bit_length() - 1
            if runs := [run for run in runs if run.width(steps) > 1]:
                block.statements[k] = _in_chunks(loop, runs, steps)
            self._loops(loop.body, room - sum(run.bytes(steps) for run in runs))

    def _runs(self, block: Block, counter: Register | None) -> list[_Run]:
        """Those that may have a tile for all of the block, and would gain by it."""
        uses: defaultdict[Buffer, list[_Use]] = defaultdict(list)
        inside = set(block.blocks())
        younger = inside - {self._body}
        for access, counts, is_certain in _accesses(block, {}, True):
            # A buffer that begins inside the block is not yet there when the block's tiles open.
            if access.buffer not in self._arrays or access.buffer.block in younger:
                continue
            steps = Counter[Register]()
            for register, step in ir.terms_of(access.index):
                steps[register] += step
            stride = steps.pop(counter, 0) if counter else 0
            inner = {r: n for r, n in steps.items() if r.block in inside and r is not self._lane}
            fixed = tuple((r, n) for r, n in steps.items() if r not in inner)
            sizes = tuple(counts[r] for r in inner) if inner.keys() <= counts.keys() else None
            uses[access.buffer].append(
                _Use(access, fixed, stride, tuple(inner.items()), sizes, is_certain)
            )
        return [run for own in uses.values() for run in self._of_array(own, block)]

    def _of_array(self, uses: list[_Use], block: Block) -> list[_Run]:
        whole = _Run(uses, 0, uses[0].access.buffer.size - 1, WARP, is_whole=True)
        if whole.has(ir.Accumulate) or whole.width(1) == 1:
            return []
        is_item = block is self._body and self._own is _Own.ITEM
        if is_item and whole.bytes(1) <= thresholds.LARGEST_TILE:
            return [whole]
        runs = [run for run in self._neighbours(uses) if self._gains(run)]
        if not whole.has(ir.Store):
            return runs
        # A tile that is written back must stand for the array in every access, and have no gap.
        return [run for run in runs if len(run.uses) == len(uses) and run.is_all_written()]

    def _neighbours(self, uses: Sequence[_Use]) -> list[_Run]:
        groups: defaultdict[object, list[_Run]] = defaultdict(list)
        for use in sorted((u for u in uses if u.counts is not None), key=lambda u: u.reach):
            runs, (low, high) = groups[frozenset(use.fixed), use.stride], use.reach
            if runs and low <= runs[-1].high + 1:
                runs[-1].uses.append(use)
                runs[-1].high = max(runs[-1].high, high)
            else:
                runs.append(_Run([use], low, high, 1 if self._is_common(use) else WARP))
        return [run for runs in groups.values() for run in runs]

    def _is_common(self, use: _Use) -> bool:
        """Whether all threads of the warp reach the same element."""
        if self._lane:
            return all(gir.is_common(r, self._lane, self._inside) for r, _ in use.fixed)
        return self._own is _Own.NOTHING

    def _gains(self, run: _Run) -> bool:
        is_coalesced = (self._lane, 1) in run.uses[0].fixed or all(
            use.access in self._in_rows for use in run.uses
        )
        # Between the steps' runs there may be gaps, while two steps still share a sector.
        is_dense = (
            run.width(1) >= (abs(run.stride) or 2) or 0 < 2 * abs(run.stride) <= thresholds.SECTOR
        )
        return is_dense and not is_coalesced and run.bytes(1) <= thresholds.LARGEST_TILE


def _accesses(
    block: Block, counts: Mapping[Register, int], is_certain: bool
) -> Iterator[tuple[ir.Access, Mapping[Register, int], bool]]:
    """Each with the counts of the loops around it, and whether it is sure to run."""
    for s in block.statements:
        if isinstance(s, ir.Access) and not isinstance(s, gir.Window):
            yield s, counts, is_certain
        more = {**counts, s.counter: s.count} if isinstance(s, ir.Loop) and s.count else counts
        for body in s.blocks:
            yield from _accesses(body, more, is_certain and gir.is_in_step(s))


def _fitting(runs: Sequence[_Run], room: int) -> list[_Run]:
    """The smallest first, while there is room."""
    chosen = []
    for run in sorted(runs, key=lambda run: run.bytes(1)):
        if (room := room - run.bytes(1)) >= 0:
            chosen.append(run)
    return chosen


def _wanted_steps(run: _Run) -> int:
    each = abs(run.stride) * run.buffer.dtype.itemsize
    return WARP if run.rows == 1 else max(thresholds.STAGED_ROW // each, 1)


def _window(
    run: _Run, steps: int, block: Block, first: Index, step: Index, length: Register
) -> tuple[gir.Open, gir.Close]:
    """Turns the run's accesses to a new tile. The window starts `first` elements beyond the run of
    step 0, and the current step's run `step` elements beyond that."""
    array, tile = run.buffer, Buffer(run.buffer.dtype, run.width(steps), block)
    start = _index(() if run.is_whole else run.uses[0].fixed, run.low) + first
    for use in run.uses:
        access = use.access
        access.buffer = tile
        if not run.is_whole:
            access.index = _index(use.inner, ir.offset_of(access.index) - run.low) + step
    is_defined = array.is_argument or not run.is_whole
    return (
        gir.Open(array, start, tile, length, run.rows, run.has(ir.Load) and is_defined),
        gir.Close(array, start, tile, length, run.rows, run.has(ir.Store)),
    )


def _index(terms: Terms, offset: int = 0) -> Index:
    return Affine(terms, offset) if terms else offset


def _in_chunks(loop: ir.Loop, runs: Sequence[_Run], steps: int) -> ir.Loop:
    """A loop over chunks of so many steps, each within its windows."""
    assert loop.count
    body, chunks = Block(), -(-loop.count // steps)
    out, chunk = Writer(body), Register(INDEX, body, is_counter=True)

    def number(value: int) -> Register:
        return constant(value, INDEX)

    out.line, first = loop.line, out.op("mul", chunk, number(steps))
    more = out.op("min", out.op("sub", number(loop.count - 1), first), number(steps - 1))
    last = out.op("add", first, more)
    windows = []
    for run in runs:
        lowest = first if run.stride > 0 else last
        length = out.op("mul", more, number(abs(run.stride)))
        length = out.op("add", length, number(run.width(1)))
        step = _index(((loop.counter, run.stride), (lowest, -run.stride)))
        windows.append(_window(run, steps, body, _index(((lowest, run.stride),)), step, length))

    carried, nexts = ([out.register(r.dtype) for r in loop.carried] for _ in range(2))
    bounds = first, out.op("add", last, number(1))
    order = Order(reverse=loop.order.reverse)
    inner = replace(
        loop, starts=carried, results=nexts, order=replace(order, bounds=bounds, parts=chunks)
    )
    for statement in (*(pair[0] for pair in windows), inner, *(pair[1] for pair in windows)):
        out.add(statement)
    return ir.Loop(
        chunk,
        chunks,
        body,
        carried,
        loop.starts,
        nexts,
        order,
        results=loop.results,
        line=loop.line,
    )
