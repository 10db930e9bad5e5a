"""Finds what differs between the lanes of a vector. The rest is uniform, and stays scalar.

A loop or branch *diverges* if its condition varies. It then runs under a mask, and a buffer from
outside that it writes varies too. A value that such a loop carries may still be uniform inside it,
as a counter is, since the lanes that remain have all taken the same steps.
"""

from collections import defaultdict
from collections.abc import Iterable

from jax_ops._compiler.scalar import ir
from jax_ops._compiler.tensor.dependence import reach

Thing = ir.Register | ir.Buffer


class Varying:
    """Within a block whose lanes differ in the `seeds`. Each lane has the buffers that are
    inside."""

    def __init__(self, block: ir.Block, seeds: Iterable[Thing]) -> None:
        self._targets: defaultdict[Thing, list[Thing]] = defaultdict(list)
        self._depths: dict[ir.Block, int] = {}  # How many conditions are around each.
        self._link(block, [])
        self._found = reach(self._targets, seeds)

    def __contains__(self, thing: Thing) -> bool:
        return thing in self._found

    def any(self, things: Iterable[Thing]) -> bool:
        return not self._found.isdisjoint(things)

    def is_inside(self, buffer: ir.Buffer) -> bool:
        return buffer.block in self._depths

    def diverges(self, statement: ir.Statement) -> bool:
        test = statement.exit if isinstance(statement, ir.Loop) else statement
        return isinstance(test, ir.Conditional) and test.condition in self._found

    def _flows(self, sources: Iterable[Thing], targets: Iterable[Thing]) -> None:
        targets = list(targets)
        for source in sources:
            self._targets[source] += targets

    def _link(self, block: ir.Block, conditions: list[ir.Register]) -> None:
        self._depths[block] = len(conditions)
        for s in block.statements:
            if isinstance(s, ir.Loop):
                tests = [s.exit.condition] if s.exit else []
                for result, carried, start, following in zip(
                    s.results, s.carried, s.starts, s.nexts
                ):
                    self._flows((start, following), [carried])
                    self._flows((carried, *tests), [result])
                self._link(s.body, conditions + tests)
            elif isinstance(s, ir.If):
                for result, *values in zip(s.results, *s.values):
                    self._flows((s.condition, *values), [result])
                for branch in s.branches:
                    self._link(branch, [*conditions, s.condition])
            elif not (isinstance(s, ir.Op) and s.name == "largest"):
                own = [buffer for buffer in s.writes if buffer.block in self._depths]
                self._flows((*s.operands, *s.reads), (*s.results, *own))
                for buffer in own:
                    self._flows(conditions[self._depths[buffer.block] :], [buffer])
