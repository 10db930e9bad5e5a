"""Finds what differs between the lanes of a vector. The rest is uniform, and stays scalar."""

from collections.abc import Iterable

from jax_ops._codegen import ir

Thing = ir.Value | ir.Buffer


class Lanes:
    """The lanes hold items whose `buffers` differ, or, with none, the steps of the folding loops.

    A loop or branch *diverges* if its condition varies. It then runs under a mask, and a store to a
    buffer from outside it leaves the other lanes alone. A value that such a loop carries may still
    be uniform inside it, as a counter is, since the lanes that remain have all taken the same
    steps.
    """

    def __init__(self, function: ir.Function, buffers: Iterable[ir.Buffer] | None) -> None:
        self.hold_items = buffers is not None
        self._varying: set[Thing] = set(buffers or ())
        self.masked: set[ir.Store] = set()
        self._regions: dict[ir.Block | None, ir.Statement | None] = {}
        known = -1
        while known < len(self._varying):
            known = len(self._varying)
            self._visit(function.body, None)

    def vary(self, *things: Thing) -> bool:
        return not self._varying.isdisjoint(things)

    def diverges(self, statement: ir.Statement) -> bool:
        test = statement.exit if isinstance(statement, ir.Loop) else statement
        return isinstance(test, ir.Conditional) and self.vary(test.condition)

    def _visit(self, block: ir.Block, region: ir.Statement | None) -> None:
        self._regions[block] = region
        for s in block.statements:
            if isinstance(s, ir.Loop):
                self._loop(s, region)
            elif isinstance(s, ir.If):
                for branch in s.branches:
                    self._visit(branch, s if self.diverges(s) else region)
                for result, *values in zip(s.results, *s.values):
                    self._mark([result], self.vary(s.condition, *values))
            elif isinstance(s, ir.Store):
                if self._regions[s.buffer.block] is not region:
                    self.masked.add(s)
                self._mark(
                    [s.buffer], self.hold_items and (s in self.masked or self.vary(*s.operands))
                )
            elif isinstance(s, ir.Load):
                self._mark(s.results, self.vary(s.buffer, *s.operands))
            elif isinstance(s, ir.Op):
                self._mark(s.results, s.name != "largest" and self.vary(*s.args))

    def _loop(self, loop: ir.Loop, region: ir.Statement | None) -> None:
        folds = loop.folds is not None and not self.hold_items
        self._mark([loop.counter, *loop.carried], folds)
        for carried, *sources in zip(loop.carried, loop.starts, loop.nexts):
            self._mark([carried], self.vary(*sources))
        diverges = self.diverges(loop)
        self._visit(loop.body, loop if diverges else region)
        for result, carried, following in zip(loop.results, loop.carried, loop.nexts):
            self._mark([carried], self.vary(following))
            self._mark([result], not folds and (diverges or self.vary(carried)))

    def _mark(self, things: Iterable[Thing], varies: bool) -> None:
        if varies:
            self._varying.update(things)


def split_shared(function: ir.Function, items: Lanes) -> tuple[ir.Block, ir.Block]:
    """The statements that are the same for all items, and so run once, and then the others."""
    statements = function.body.statements
    inside = {s: list(s.walk()) for s in statements}
    reads = {s: {x for t in inside[s] for x in t.operands} for s in statements}
    buffers = {s: {t.buffer for t in inside[s] if isinstance(t, ir.Access)} for s in statements}
    writes = {s: {t.buffer for t in inside[s] if isinstance(t, ir.Store)} for s in statements}
    # What each item computes for itself. A buffer that it writes, or reads before a later write,
    # cannot be filled once.
    own: set[Thing] = set()
    known = -1
    while known < len(own):
        known, shared, touched = len(own), [], set[ir.Buffer]()
        for s in statements:
            own |= writes[s] & touched
            things: list[Thing] = [*reads[s], *buffers[s]]
            if items.vary(*things) or not own.isdisjoint(things):
                own.update(s.results, writes[s])
                touched |= buffers[s]
            else:
                shared.append(s)
    once = set(shared)
    return ir.Block(shared), ir.Block([s for s in statements if s not in once])
