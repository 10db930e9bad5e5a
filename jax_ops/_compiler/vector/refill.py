"""Gives the next item to a lane whose own has left a while loop, while other lanes are still in it.

An item's code is `before; while test: step; after`. It becomes

    while there are items:
        if free: take an item; before
        while test, for a round of so many steps: step
        free = the test ended the loop
        if free: after

`before` and `after` then run more often, each time for fewer lanes. So a round costs more than
those two do, and items that end within one stay in step. No item's arithmetic changes.

Nested loops are not treated so. Their lanes would lose the counters that they share, and for NUTS
the gathers that this takes cost more than the idle lanes do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, INDEX, Affine, Block, Order, Register
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.lanes import Writer, constant
from jax_ops._compiler.vector.varying import Thing, Varying


def refill(
    body: Block, seeds: Sequence[Thing], stages: Sequence[vir.Stage], count: Register, lanes: int
) -> Register | None:
    """Rewrites the body to run `count` items, if that is worth it. Its lanes differ in the `seeds`.

    Returns the register that has each lane's item.
    """
    whiles = [s for s in body.statements if isinstance(s, ir.Loop) and s.count is None]
    # The reverse of a while loop counts on its lanes being in step.
    if len(whiles) != 1 or any(isinstance(s, ir.Op) and s.name == "largest" for s in body.walk()):
        return None
    (loop,), place = whiles, body.statements.index(whiles[0])
    before, after = Block(body.statements[:place]), Block(body.statements[place + 1 :])
    if any(isinstance(s, ir.Call) for s in (*before.walk(), *after.walk())):
        return None  # It would overwrite the results of lanes that are busy.
    kept = _read_later(before, [loop, *after.statements])
    written = {buffer for s in before.walk() for buffer in s.writes}
    now, then = Varying(body, seeds), Varying(body, [*seeds, *kept, *written, *loop.carried])
    step, later_step = (_cost(loop.body, each, lanes) for each in (now, then))
    moving = sum(thresholds.CALL_PER_ARRAY + lanes * s.buffer.size for s in stages)
    around = moving + _cost(before, then, lanes) + _cost(after, then, lanes)
    steps = int(thresholds.ROUND_WORK * around / step) + 1
    diverging = [s for s in loop.walk() if isinstance(s, ir.Loop) and now.diverges(s)]
    is_worthwhile = step >= thresholds.REFILLED_STEP and steps <= thresholds.LONGEST_ROUND
    if diverging != [loop] or not is_worthwhile or later_step > thresholds.OTHER_AXIS_GAIN * step:
        return None

    out = Writer(Block())
    last, is_free = out.register(INDEX), out.register(BOOL)
    item = out.op("following", last, is_free, dtype=INDEX)
    out.add(ir.Break(out.op("lt", item, count, dtype=BOOL)))
    before.statements[:0] = [replace(s, item=item) for s in stages if s.array.is_argument]
    after.statements += [replace(s, item=item) for s in stages if not s.array.is_argument]
    values = [*kept, *loop.starts]
    carried, given = ([out.register(x.dtype) for x in values] for _ in range(2))
    out.add(ir.If(is_free, [before, Block()], [values, carried], results=given))
    _rename([loop, *after.statements], dict(zip(kept, given)))
    loop.starts = given[len(kept) :]
    out.add(loop)
    state, most = loop.results, constant(max(steps, thresholds.SHORTEST_ROUND), INDEX)
    is_done = out.op("lt", _limit(loop, most, out), most, dtype=BOOL)
    out.add(ir.If(is_done, [after, Block()], [[], []]))

    carried = [last, is_free, *carried]
    starts = [constant(-1, INDEX), constant(True, BOOL), *(constant(0, x.dtype) for x in values)]
    nexts, results = [item, is_done, *given[: len(kept)], *state], list(map(replace, carried))
    counter = out.register(INDEX)
    body.statements = [
        ir.Loop(counter, None, out.block, carried, starts, nexts, Order(), results=results)
    ]
    return last


def _read_later(block: Block, later: list[ir.Statement]) -> list[Register]:
    read = {x for s in Block(later).walk() for x in s.operands}
    return [y for s in block.statements for y in s.results if y in read]


def _cost(block: Block, varying: Varying, lanes: int) -> float:
    total = 1.0
    for s in block.statements:
        is_gathered = isinstance(s, ir.Access) and varying.any(s.indices)
        total += lanes * thresholds.GATHERED_LANE if is_gathered else s.cost
        times = (s.count or 1) if isinstance(s, ir.Loop) else 1
        total += times * sum(_cost(inner, varying, lanes) for inner in s.blocks)
    return total


def _limit(loop: ir.Loop, most: Register, around: Writer) -> Register:
    """Ends the loop after so many steps. Returns the register that has how many a lane took."""
    assert loop.exit
    out, taken, place = (
        Writer(Block()),
        Register(INDEX, loop.body),
        loop.body.statements.index(loop.exit),
    )
    loop.exit.condition = out.both(loop.exit.condition, out.op("lt", taken, most, dtype=BOOL))
    loop.nexts = [*loop.nexts, out.op("add", taken, constant(1, INDEX))]
    loop.body.statements[place:place] = out.block.statements
    loop.carried, loop.starts = [*loop.carried, taken], [*loop.starts, constant(0, INDEX)]
    loop.results = [*loop.results, around.register(INDEX)]
    return loop.results[-1]


def _rename(statements: list[ir.Statement], names: Mapping[Register, Register]) -> None:
    """Changes what the statements read."""

    def new(registers: Sequence[Register]) -> list[Register]:
        return [names.get(register, register) for register in registers]

    for s in Block(statements).walk():
        if isinstance(s, ir.Op):
            s.args = new(s.args)
        if isinstance(s, ir.Access) and isinstance(s.index, Affine):
            terms = tuple((names.get(x, x), step) for x, step in s.index.terms)
            s.index = Affine(terms, s.index.offset)
        if isinstance(s, ir.Store):
            s.value = names.get(s.value, s.value)
        if isinstance(s, ir.Conditional):
            s.condition = names.get(s.condition, s.condition)
        if isinstance(s, ir.If):
            s.values = list(map(new, s.values))
        if isinstance(s, ir.Loop):
            s.starts, s.nexts = new(s.starts), new(s.nexts)
            if s.order.bounds:
                first, end = new(s.order.bounds)
                s.order = replace(s.order, bounds=(first, end))
