"""Lets threads share the outermost long loops of an item, for calls that have few items."""

from dataclasses import replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import INDEX, Block, Register
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.costs import estimate


def share_loops(nest: ir.Nest) -> ir.Nest:
    items = nest.items
    if isinstance(items, vir.Vectors) and items.width.lanes == 1:
        _share(items.body)
    return nest


def _share(block: Block) -> None:
    for k, s in enumerate(block.statements):
        if isinstance(s, ir.Loop) and (grain := _grain(s)) and s.count:
            body = Block([s])
            first, end = (Register(INDEX, body, is_counter=True) for _ in range(2))
            s.order = replace(s.order, bounds=(first, end))
            block.statements[k] = vir.Threads(body, first, end, s.count, grain, line=s.line)
        else:
            for inner in s.blocks:
                _share(inner)


def _grain(loop: ir.Loop) -> int | None:
    """If threads should share the loop's steps, how many are worth one."""
    if not loop.order.is_parallel or not loop.count or loop.carried or loop.order.bounds:
        return None
    lanes = max(
        register.lanes for s in loop.body.statements for register in (*s.results, loop.counter)
    )
    # A last vector may overlap the one before it, so one thread must have both.
    grain = max(int(thresholds.WORTH_A_THREAD / estimate(loop.body).work) + 1, min(lanes, 2))
    return grain if 2 * grain <= loop.count else None
