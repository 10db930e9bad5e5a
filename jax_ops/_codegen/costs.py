"""Estimates of how long a function takes, in simple vector instructions."""

from collections import Counter
from dataclasses import dataclass, field

from jax_ops._codegen import ir
from jax_ops._codegen.lanes import Lanes
from jax_ops._codegen.operations import OPERATIONS

LANES = 16  # Taken for a register's, so that the source does not depend on the machine.
_STEPS = 64  # Taken for a while loop's.
_GATHER = 2 * LANES
_FOLD = 12
# An instruction's result is ready about as late as this many other instructions could have started.
_LATENCY = 8


def is_contiguous(access: ir.Access, lanes: Lanes) -> bool:
    """Whether the lanes of a folding loop reach neighbouring elements."""
    terms = [(value, step) for value, step in ir.terms_of(access.index) if lanes.vary(value)]
    return len(terms) == 1 and terms[0][0].is_counter and terms[0][1] == 1


def cost_of(statement: ir.Statement, lanes: Lanes) -> int:
    if isinstance(statement, ir.Op):
        return OPERATIONS[statement.name].cost
    if isinstance(statement, ir.Access):
        terms = (value for value, _ in ir.terms_of(statement.index))
        return _GATHER if lanes.vary(*terms) and not is_contiguous(statement, lanes) else 1
    return 1


@dataclass
class Estimate:
    work: float = 0
    alone: float = 0  # The part of it that is the same in all lanes.
    wait: float = 0  # What the chains of dependent instructions would take alone.
    accesses: Counter[ir.Buffer] = field(default_factory=Counter)
    hot: float = 0  # The length of the blocks that the work is in, on average.


def estimate(block: ir.Block, lanes: Lanes) -> Estimate:
    total = Estimate()

    def visit(block: ir.Block, times: float) -> float:
        """Returns the longest chain."""
        ready: dict[ir.Value, float] = {}
        loops = longest = 0.0
        for s in block.statements:
            cost, repeats = cost_of(s, lanes), 1.0
            if isinstance(s, ir.Loop):
                repeats = _STEPS if s.count is None else s.count
                if s.folds is not None and not lanes.hold_items:
                    repeats, cost = -(-repeats // LANES), 2 + _FOLD * len(s.folds)
            total.work += times * cost
            total.alone += times * cost * (not lanes.vary(*s.results, *s.operands))
            total.hot += times * cost * len(block.statements)
            if isinstance(s, ir.Access):
                total.accesses[s.buffer] += int(times)
            chain = sum(visit(inner, times * repeats) for inner in s.blocks)
            if s.blocks:
                # The processor overlaps the steps of an innermost loop that carries nothing.
                is_serial = s.results or any(t.blocks for b in s.blocks for t in b.statements)
                loops += chain * (repeats if is_serial else 1)
                continue
            start = max((ready.get(value, 0) for value in s.operands), default=0)
            end = start + _LATENCY * (1 + cost) / 2
            ready.update(dict.fromkeys(s.results, end))
            longest = max(longest, end)
        return loops + longest

    total.wait = visit(block, 1)
    total.hot /= max(total.work, 1)
    return total
