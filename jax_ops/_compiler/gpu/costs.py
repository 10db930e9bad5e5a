"""Estimates how long a GPU takes for a nest, in instructions of one thread."""

from collections.abc import Iterable, Sequence, Set
from math import ceil

from jax_ops._compiler import thresholds
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.gpu.memory import Memory
from jax_ops._compiler.rewrite.costs import cache_penalty
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Buffer, Register
from jax_ops._compiler.target import WARP, Target

_WAITS = {gir.Wait: 1, gir.StoreOnce: 2}


def total_time(
    nest: ir.Nest, memory: Memory, widths: Sequence[int], target: Target, items: int
) -> float:
    """For all the items, beyond one launch. `widths` has the blocks of an item in each phase."""
    team, phases = memory.team, gir.phases_of(nest)
    # The cap on the workspace may leave most of the GPU idle.
    turns = items / min(items, target.workspace // max(memory.size, 1))
    threads = min(
        target.resident(team or WARP, memory.shared_bytes) * (team or WARP), target.threads
    )
    resident = threads / max(team, 1)
    apart = {b for b in (*nest.arguments, *nest.results) if b.size > 1 and not team}
    launches = [(phase.body, width) for phase, width in zip(phases, widths)] or [(nest.body, 1)]
    running = sum(
        Clock(team, apart, width).time(body.statements) * max(turns, items * width / resident)
        for body, width in launches
    )
    # What passes through memory counts as it does for XLA.
    results = (b.size * b.dtype.itemsize for b in nest.results if b.block is not nest.body)
    stored = items * (memory.size + sum(results))
    moving = (2 + 2 * cache_penalty(2 * stored, target)) * stored / target.vector_bytes
    starting = (len(phases) * ceil(turns) - 1) * target.dispatch if phases else 0
    return running + moving / target.threads + starting


class Clock:
    """`apart` are the arrays of which each thread has its own, far from its neighbour's."""

    def __init__(self, team: int, apart: Set[Buffer] = frozenset(), blocks: int = 1) -> None:
        self._team, self._apart, self._blocks = max(team, 1), apart, blocks

    def time(self, statements: Iterable[ir.Statement], lane: Register | None = None) -> float:
        """`lane` counts the steps that the threads take."""
        return sum(self._time(s, lane) for s in statements)

    def _time(self, s: ir.Statement, lane: Register | None) -> float:
        if isinstance(s, ir.Loop):
            workers = self._team if gir.is_for_threads(s) else 1
            if isinstance(s, gir.Spread) or (isinstance(s, gir.Shared) and s.is_spread):
                workers *= self._blocks
            steps = s.steps if workers == 1 else -(-s.steps // workers)
            own = s.counter if gir.is_for_threads(s) else lane
            return steps * (1 + self.time(s.body.statements, own))
        if s.blocks:
            return 1 + sum(self.time(block.statements, lane) for block in s.blocks) / len(s.blocks)
        if isinstance(s, gir.Window):
            moved = -(-s.tile.size * s.rows // WARP) if s.copies else 0
            return 1 + thresholds.STAGED_ELEMENT * moved
        if type(s) in _WAITS:
            return _WAITS[type(s)] * thresholds.BARRIER
        if isinstance(s, gir.AtomicAdd):
            return thresholds.ATOMIC_ADD
        if isinstance(s, ir.Access):
            stride = sum(step for register, step in ir.terms_of(s.index) if register is lane)
            return (
                thresholds.SECTOR
                if s.buffer in self._apart
                else min(max(abs(stride), 1), thresholds.SECTOR)
            )
        return s.cost
