"""Gives the lanes to the loop over items, or to the loops that lowering has marked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Affine, Block, Buffer, Order, Register
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector import widths
from jax_ops._compiler.vector.costs import Estimate, estimate
from jax_ops._compiler.vector.lanes import Lanes, Step, Writer, constant
from jax_ops._compiler.vector.refill import refill
from jax_ops._compiler.vector.varying import Varying

_ONE_LANE = vir.Width(1, np.dtype(np.float32))


def vectorise(nest: ir.Nest, lane: np.dtype | None, items: int, target: Target) -> ir.Nest:
    """With a `lane` type, each lane has one of the call's items, of which there are about so
    many."""
    body, count = nest.items.body, Register(INDEX, nest.items.body)
    sums = [buffer for buffer in nest.results if buffer.block is not body]
    found, width, refills = estimate(body), _ONE_LANE, False
    if lane:
        width, refills = _across_items(nest, sums, found, count, lane, items, target)
    else:
        _marked_loops(nest.body, target)
    _plain_sums(nest.body)
    intervals = [(total, _interval(total, found)) for total in sums]
    nest.body.statements[-1] = vir.Vectors(body, width, count, intervals, refills)
    return nest


def _plain_sums(block: Block) -> None:
    """For the additions that no lanes share."""
    old, block.statements, out = block.statements, [], Writer(block)
    for s in old:
        out.line = s.line
        if isinstance(s, ir.Accumulate):
            s = ir.Store(s.buffer, s.index, out.op("add", out.load(s.buffer, s.index), s.value))
        for inner in s.blocks:
            _plain_sums(inner)
        out.add(s)


def _interval(total: Buffer, found: Estimate) -> int:
    """After how many steps a running total has taken as many terms as its type should."""
    accesses = max(found.accesses[total], 1)
    return min(max(thresholds.SUMMED_IN_TURN * total.size // accesses, 1), 2**30)


def _has_copies(
    total: Buffer, body: Block, varying: Varying, steps: float, lanes: int, target: Target
) -> bool:
    """Whether each lane should add to a copy of its own, and not all of them to one."""
    adds = [s for s in body.walk() if isinstance(s, ir.Accumulate) and s.buffer is total]
    size = total.size * total.held.itemsize * lanes
    if any(varying.any(s.indices) for s in adds):
        return (
            size <= target.caches[0] // 2 and total.size * thresholds.TILED_REUSE <= steps * lanes
        )
    return size <= target.caches[2] // target.threads and total.size <= steps


def _across_items(
    nest: ir.Nest,
    sums: list[Buffer],
    found: Estimate,
    count: Register,
    lane: np.dtype,
    items: int,
    target: Target,
) -> tuple[vir.Width, bool]:
    """Returns the width, and whether a lane that is done takes another item."""
    body = nest.items.body
    arguments = [buffer for buffer in nest.arguments if buffer.block is body]
    results = [buffer for buffer in nest.results if buffer.block is body]
    varying = Varying(body, [*arguments, *results])
    width = widths.for_items(body, varying, found, lane, items, target)
    vectors = -(-items // width.lanes)
    for total in sums:
        if _has_copies(total, body, varying, found.accesses[total] * vectors, width.lanes, target):
            total.lanes = width.lanes
    # An argument that is seldom read is read where it lies.
    read = [b for b in arguments if 0 < b.size <= thresholds.STAGED_PER_ACCESS * found.accesses[b]]
    staged = {
        array: Buffer(array.held, array.size, body, lanes=width.lanes)
        for array in (*read, *results)
    }
    for s in body.walk():
        if isinstance(s, ir.Access):
            s.buffer = staged.get(s.buffer, s.buffer)
        elif isinstance(s, ir.Call):
            s.arrays = [staged.get(array, array) for array in s.arrays]
    spread = set(arguments) - set(read)
    seeds, stages = (
        [*spread, *staged.values()],
        [vir.Stage(new, old) for old, new in staged.items()],
    )
    has_many = vectors >= thresholds.REFILLS * target.threads
    is_apart = any(array in spread for s in body.walk() for array in s.reads)
    may_refill = has_many and not sums and not is_apart
    if may_refill and (item := refill(body, seeds, stages, count, width.lanes)):
        Lanes(Varying(body, [*seeds, item]), Step(width.lanes), target).block(body)
        return width, True
    start = Writer(Block([*stages[: len(read)]]))
    counted = start.op("first_lanes", count, dtype=BOOL, lanes=width.lanes)
    step = Step(width.lanes, counted=counted, spread=spread)
    Lanes(Varying(body, seeds), step, target).block(body, start.block.statements)
    body.statements += stages[len(read) :]
    return width, False


def _marked_loops(block: Block, target: Target) -> None:
    for k, s in enumerate(block.statements):
        if isinstance(s, ir.Loop) and s.order.folds is not None:
            block.statements[k] = _Loop(s, target).wide
        else:
            for inner in s.blocks:
                _marked_loops(inner, target)


class _Loop:
    """A last step that would be partial is moved back to overlap the one before, or else peeled."""

    def __init__(self, loop: ir.Loop, target: Target) -> None:
        assert loop.count
        self._old, self._count, self._target = loop, loop.count, target
        self._varying = Varying(loop.body, [loop.counter, *loop.carried])
        width = widths.for_loop(loop, self._varying, target)
        self._lanes, self._out = width.lanes, Writer(Block())
        self._out.line = loop.line
        copies = self._copies() if loop.order.lane else {}
        for copy in copies.values():
            self._each(copy, partial(_clear, copy))
        new = self._loop(copies)
        self._out.add(new)
        for total, copy in copies.items():
            self._each(copy, partial(_gather_copy, total, copy))
        pairs = zip(loop.order.folds or (), new.results)
        values = [self._out.op(f"fold_{name}", result, lanes=1) for name, result in pairs]
        self.wide = vir.Wide(
            self._out.block, width, values=values, results=loop.results, line=loop.line
        )

    def _copies(self) -> dict[Buffer, Buffer]:
        body, lanes = self._old.body, self._lanes
        added = (s.buffer for s in body.walk() if isinstance(s, ir.Accumulate))
        totals = [b for b in dict.fromkeys(added) if not self._varying.is_inside(b)]
        accesses, vectors = estimate(body).accesses if totals else {}, self._old.steps / lanes
        return {
            total: Buffer(total.dtype, total.size, self._out.block, lanes=lanes)
            for total in totals
            if _has_copies(
                total, body, self._varying, accesses[total] * vectors, lanes, self._target
            )
        }

    def _each(self, buffer: Buffer, write: Callable[[Writer, ir.Index], None]) -> None:
        inner = Writer(Block())
        counter = Register(INDEX, inner.block, is_counter=True)
        write(inner, Affine(((counter, 1),)))
        self._out.add(ir.Loop(counter, buffer.size, inner.block, [], [], [], Order()))

    def _may_overlap(self) -> bool:
        statements = self._old.body.walk()
        if self._old.order.lane:
            # A step that overlaps must not count twice, so each sum takes a mask at every step.
            has_sums = self._old.carried or any(isinstance(s, ir.Accumulate) for s in statements)
            is_plain = not any(isinstance(s, ir.Conditional | ir.Call) for s in statements)
            is_short = len(statements) <= thresholds.PEELED_STATEMENTS
            has_many = self._old.steps >= thresholds.PEELED_STEPS * self._lanes
            return not (has_sums and is_plain and is_short and has_many)
        written = {b for s in statements for b in s.writes if not self._varying.is_inside(b)}
        is_repeatable = written.isdisjoint(b for s in statements for b in s.reads)
        return self._count >= self._lanes and is_repeatable and not self._old.carried

    def _loop(self, copies: dict[Buffer, Buffer]) -> ir.Loop:
        old, lanes, count = self._old, self._lanes, self._count
        is_peeled = bool(count % lanes) and not self._may_overlap()
        counter, start = Register(INDEX, old.body, is_counter=True), Writer(old.body)
        kept, old.body.statements = old.body.statements, []
        whole = constant(lanes, INDEX)
        step = Step(lanes, old.counter, Affine(((counter, lanes),)), copies=copies)
        if is_peeled:
            step.first, step.n, first = Affine(((counter, 1),)), Register(INDEX, old.body), counter
            step.counted = start.op("first_lanes", step.n, dtype=BOOL, lanes=lanes)
        else:
            first = due = start.op("mul", counter, whole)
            if count % lanes:
                first = start.op("min", due, constant(count - lanes, INDEX))
                step.first = Affine(((first, 1),))
        old.counter.is_counter, old.counter.lanes = False, lanes
        start.add(ir.Op("indices", [first, step.n or whole], results=[old.counter]))
        if count % lanes and not is_peeled:
            step.counted = start.op("ge", old.counter, due, dtype=BOOL)
        begun, old.body.statements = old.body.statements, kept
        rewriter = Lanes(self._varying, step, self._target)
        rewriter.widen(old.carried)
        out = rewriter.block(old.body, begun)
        nexts = old.nexts
        if step.counted:
            nexts = [out.select(step.counted, *pair) for pair in zip(nexts, old.carried)]
        order = replace(old.order, folds=None, lane=None, registers=None, bounds=self._bounds())
        results = [self._out.register(register.dtype, lanes) for register in old.carried]
        parts = (counter, -(-count // lanes), old.body, old.carried, old.starts, nexts, order)
        return (
            vir.Peeled(*parts, count, step.n, results=results)
            if step.n
            else ir.Loop(*parts, results=results)
        )

    def _bounds(self) -> tuple[Register, Register] | None:
        """In vectors."""
        if not self._old.order.bounds:
            return None
        lanes, out = constant(self._lanes, INDEX), self._out
        first, end = (
            out.op("add", bound, constant(self._lanes - 1, INDEX))
            for bound in self._old.order.bounds
        )
        return out.op("div", first, lanes), out.op("div", end, lanes)


def _clear(copy: Buffer, out: Writer, at: ir.Index) -> None:
    out.add(ir.Store(copy, at, constant(0, copy.held)))


def _gather_copy(total: Buffer, copy: Buffer, out: Writer, at: ir.Index) -> None:
    lanes_together = out.op("fold_add", out.load(copy, at), lanes=1)
    out.add(ir.Store(total, at, out.op("add", out.load(total, at), lanes_together)))
