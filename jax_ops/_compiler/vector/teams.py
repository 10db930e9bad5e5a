"""What vectorising is for a GPU: an item has one thread or, if it has rows, a *team* of them.

A team is a block. All its threads run the item's scalar statements alike, and take the steps of a
marked loop in turn.
"""

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Block, Order
from jax_ops._compiler.target import WARP
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.lanes import Writer


def team_size(nest: ir.Nest) -> int:
    """0 if the item has no rows."""
    loops = (s for s in nest.body.walk() if isinstance(s, ir.Loop) and s.order.folds is not None)
    longest = max((loop.count or 0 for loop in loops), default=0)
    size = WARP
    while 2 * size * thresholds.STEPS_OF_A_THREAD <= longest and size < thresholds.LARGEST_TEAM:
        size *= 2
    return size if longest else 0


def for_teams(nest: ir.Nest) -> ir.Nest:
    _rewrite(nest.body, is_alike=bool(team_size(nest)))
    return nest


def _rewrite(block: Block, is_alike: bool) -> None:
    """`is_alike` says that several threads run the block with the same values."""
    old, block.statements, out = block.statements, [], Writer(block)
    for s in old:
        out.line = s.line
        if isinstance(s, ir.Loop) and s.order.folds is not None:
            _rewrite(s.body, is_alike=False)
            _share(s, out)
        elif isinstance(s, ir.Store):
            value = s.value
            if isinstance(s, ir.Accumulate):
                value = out.op("add", out.load(s.buffer, s.index), value)
            out.add((vir.StoreOnce if is_alike else ir.Store)(s.buffer, s.index, value))
        else:
            for inner in s.blocks:
                _rewrite(inner, is_alike)
            out.add(s)


def _share(loop: ir.Loop, out: Writer) -> None:
    writes = any(s.writes for s in loop.walk())
    own = [out.register(register.dtype) for register in loop.carried]
    parts = (loop.counter, loop.count, loop.body, loop.carried, loop.starts, loop.nexts)
    shared = vir.Shared(*parts, Order(), results=own)
    for statement in (vir.Wait(), shared, vir.Wait()) if writes else (shared,):
        out.add(statement)
    for name, value, result in zip(loop.order.folds or (), own, loop.results):
        out.add(ir.Op(f"team_{name}", [value], results=[result]))
