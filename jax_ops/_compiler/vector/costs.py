"""Estimates how long a block of statements takes, in simple vector instructions."""

from collections import Counter
from dataclasses import dataclass, field

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir


@dataclass
class Estimate:
    work: float = 0
    chain: float = 0  # What it would take if only the waits for earlier results counted.
    block_length: float = 0  # Of the blocks that the work is in, on average.
    accesses: Counter[ir.Buffer] = field(default_factory=Counter)


def estimate(block: ir.Block) -> Estimate:
    total = Estimate()

    def visit(block: ir.Block, times: float) -> float:
        """Returns the longest chain."""
        ready: dict[ir.Register, float] = {}
        loops = longest = 0.0
        for s in block.statements:
            total.work += times * s.cost
            total.block_length += times * s.cost * len(block.statements)
            if s.blocks:
                chain = sum(visit(inner, times * s.steps) for inner in s.blocks)
                # The processor overlaps the steps of an innermost loop that carries nothing.
                is_serial = s.results or any(t.blocks for b in s.blocks for t in b.statements)
                loops += chain * (s.steps if is_serial else 1)
                continue
            if isinstance(s, ir.Access):
                total.accesses[s.buffer] += int(times)
            start = max((ready.get(register, 0) for register in s.operands), default=0)
            end = start + thresholds.LATENCY * (1 + s.cost) / 2
            ready.update(dict.fromkeys(s.results, end))
            longest = max(longest, end)
        return loops + longest

    total.chain = visit(block, 1)
    total.block_length /= max(total.work, 1)
    return total
