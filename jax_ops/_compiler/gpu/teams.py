"""What vectorising is for a GPU: an item has one thread or, if it has rows, a team of them.

All threads of a team run the item's scalar statements alike, and take the steps of a marked loop in
turn. A step of a map may have loops and buffers, which are then its thread's own.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Block, Buffer
from jax_ops._compiler.target import WARP
from jax_ops._compiler.vector.lanes import Writer


def team_size(nest: ir.Nest) -> int:
    """0 if the item has no rows. The threads of a map work together, so they are one warp."""
    loops = [s for s in nest.body.walk() if isinstance(s, ir.Loop) and gir.is_for_threads(s)]
    if any(loop.order.lane for loop in loops):
        return WARP
    longest = max((loop.count or 0 for loop in loops), default=0)
    size = WARP
    while 2 * size * thresholds.STEPS_OF_A_THREAD <= longest and size < thresholds.LARGEST_TEAM:
        size *= 2
    return size if longest else 0


@dataclass(frozen=True)
class _Place:
    """Where a block stands."""

    sums: Set[Buffer]  # The results that all items add to.
    is_alike: bool  # Several threads run it with the same values.
    map: ir.Loop | None = None  # The one whose step it is in,
    inside: Set[Block] = frozenset()  # and all the blocks of that step.
    is_in_step: bool = False  # Whether a warp's threads run it together, each for its own item.


def for_teams(nest: ir.Nest, team: int) -> ir.Nest:
    sums = {buffer for buffer in nest.results if buffer.block is nest.body}
    _rewrite(nest.body, _Place(sums, is_alike=bool(team), is_in_step=not team))
    return nest


def _rewrite(block: Block, place: _Place) -> None:
    old, block.statements, out = block.statements, [], Writer(block)
    for s in old:
        out.line = s.line
        if isinstance(s, ir.Loop) and gir.is_for_threads(s):
            own = _Place(place.sums, False)
            if s.order.lane:
                own = _Place(place.sums, False, s, set(s.body.blocks()), True)
            _rewrite(s.body, own)
            _share(s, out)
        elif isinstance(s, ir.Accumulate) and (kind := _atomic(s, place)):
            out.add(kind(s.buffer, s.index, s.value))
        elif isinstance(s, ir.Store):
            value = s.value
            if isinstance(s, ir.Accumulate):
                value = out.op("add", out.load(s.buffer, s.index), value)
            out.add((gir.StoreOnce if place.is_alike else ir.Store)(s.buffer, s.index, value))
        elif isinstance(s, ir.Op) and s.name == "largest" and place.is_in_step:
            out.add(replace(s, name="team_largest"))
        else:
            stays = place.is_in_step and (gir.is_in_step(s) or isinstance(s, ir.Items))
            for inner in s.blocks:
                _rewrite(inner, replace(place, is_in_step=stays))
            out.add(s)


def _atomic(s: ir.Accumulate, place: _Place) -> type[gir.AtomicAdd] | None:
    """What it becomes, if other threads may add to its element."""
    if place.map and s.buffer.block not in place.inside:
        is_common = all(gir.is_common(r, place.map.counter, place.inside) for r in s.indices)
        return gir.WarpAdd if is_common and place.is_in_step else gir.AtomicAdd
    if s.buffer in place.sums:
        return gir.AtomicAddOnce if place.is_alike else gir.AtomicAdd
    return None


def _share(loop: ir.Loop, out: Writer) -> None:
    # A map's threads may exchange values through memory even if it writes no array.
    waits = loop.order.lane or any(s.writes for s in loop.walk())
    own = [out.register(register.dtype) for register in loop.carried]
    parts = (loop.counter, loop.count, loop.body, loop.carried, loop.starts, loop.nexts)
    shared = gir.Shared(*parts, loop.order, isinstance(loop, gir.Spread), results=own)
    for statement in (gir.Wait(), shared, gir.Wait()) if waits else (shared,):
        out.add(statement)
    for name, value, result in zip(loop.order.folds or (), own, loop.results):
        out.add(ir.Op(f"team_{name}", [value], results=[result]))
