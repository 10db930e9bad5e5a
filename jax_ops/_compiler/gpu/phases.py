"""Spreads an item over many blocks, for calls that have too few items to fill a GPU.

Blocks cannot wait for each other within a launch, so the item is cut into *phases*, each a launch.
A long loop whose steps are independent is a phase for many blocks. What lies between two such loops
is a phase for one. A cheap value is computed again by each phase that needs it, and any other
passes through the item's workspace.
"""

from collections.abc import Sequence

from jax_ops._compiler import thresholds
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.gpu.costs import Clock
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Block, Buffer, Register
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector.lanes import Writer, constant


def into_phases(nest: ir.Nest, team: int, most: int, target: Target) -> ir.Nest:
    """An item may have `most` blocks. The nest stays as it is unless some loop repays a launch."""
    body, clock = nest.items.body, Clock(team)
    widths = {}
    for k, s in enumerate(body.statements):
        width, block, place = _widest(body, k, team, most)
        if clock.time([s]) * (1 - 1 / width) > target.dispatch:
            loop = block.statements[place]
            block.statements[place] = gir.Spread(**vars(loop))
            widths[body.statements[k]] = width
    if not widths:
        return nest

    last_write = {
        buffer: k
        for k, s in enumerate(body.statements)
        for each in s.walk()
        for buffer in each.writes
    }
    phases: list[gir.Phase] = []
    for k, s in enumerate(body.statements):
        is_pure = not any(
            each.writes or any(last_write.get(buffer, k) > k for buffer in each.reads)
            for each in s.walk()
        )
        if is_pure and s not in widths and clock.time([s]) <= thresholds.REPEATED_BY_PHASES:
            continue
        if s not in widths and phases and phases[-1].width == 1:
            phases[-1].body.statements.append(s)
        else:
            phases.append(gir.Phase(Block([s]), widths.get(s, 1), line=s.line))
    _Values(body, phases).supply()
    body.statements = list(phases)
    return nest


def _widest(block: Block, place: int, team: int, most: int) -> tuple[int, Block, int]:
    """Of a statement and the loops that are all it does, the one with work for the most blocks: how
    many, and where it stands."""
    loop = block.statements[place]
    if not isinstance(loop, ir.Loop) or not loop.order.is_parallel or loop.carried:
        return 1, block, place
    if gir.is_for_threads(loop):
        each = team * (1 if loop.order.lane else thresholds.STEPS_OF_A_THREAD)
        return min(-(-(loop.count or 1) // each), most), block, place
    options = [(min(loop.count or 1, most), block, place)]
    writers = [k for k, s in enumerate(loop.body.statements) if any(i.writes for i in s.walk())]
    if len(writers) == 1:
        options.append(_widest(loop.body, writers[0], team, most))
    return max(options, key=lambda option: option[0])


class _Values:
    """Gives each phase the registers that it reads of the item's block."""

    def __init__(self, body: Block, phases: Sequence[gir.Phase]) -> None:
        self._body, self._phases = body, phases
        self._order = {s: k for k, s in enumerate(body.statements)}
        self._makers = {register: s for s in body.statements for register in s.results}
        self._homes = {s: phase for phase in phases for s in phase.body.statements}
        self._slots: dict[Register, Buffer] = {}

    def supply(self) -> None:
        for phase in self._phases:
            own, pending = set(phase.body.statements), list(phase.body.statements)
            passed: dict[Register, None] = {}
            while pending:
                for register in (r for s in pending.pop().walk() for r in s.operands):
                    maker = self._makers.get(register)
                    if maker is None or maker in own:
                        continue
                    if maker in self._homes:
                        passed[register] = None
                    else:
                        own.add(maker)
                        pending.append(maker)
            phase.body.statements = []
            for register in passed:
                self._load(register, Writer(phase.body))
            phase.body.statements += sorted(own, key=self._order.__getitem__)

    def _load(self, register: Register, out: Writer) -> None:
        zero, is_bool = constant(0, INDEX), register.dtype == BOOL
        if register not in self._slots:
            earlier = Writer(self._homes[self._makers[register]].body)
            value = earlier.select(register, constant(1, INDEX), zero) if is_bool else register
            self._slots[register] = Buffer(value.dtype, 1, self._body)
            earlier.add(ir.Store(self._slots[register], 0, value))
        if is_bool:
            out.add(ir.Op("ne", [out.load(self._slots[register], 0), zero], results=[register]))
        else:
            out.add(ir.Load(self._slots[register], 0, results=[register]))
