"""Chooses how many lanes a loop gets: those of one register, or of several side by side."""

from collections import Counter

import numpy as np

from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite.costs import lane_type
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector.costs import Estimate, estimate
from jax_ops._compiler.vector.ir import Width
from jax_ops._compiler.vector.varying import Varying

_NARROWEST = 16  # Bytes of the smallest vector register.


def _power_of_two(number: int) -> int:
    """The largest that is no more."""
    return 1 << max(number, 1).bit_length() - 1


def for_items(
    body: ir.Block, varying: Varying, found: Estimate, lane: np.dtype, items: int, target: Target
) -> Width:
    """Registers run side by side where one would wait for its own results."""
    statements, lanes = body.walk(), target.lanes(lane)
    if items <= lanes:
        return Width(
            min(lanes, max(2 * _power_of_two(items - 1), _NARROWEST // lane.itemsize)), lane
        )
    # The lanes wait for the slowest at the end of each inner loop, and more lanes wait longer.
    loops = [s for s in statements if isinstance(s, ir.Loop)]
    if any(
        varying.diverges(inner)
        for loop in loops
        for inner in loop.body.walk()
        if isinstance(inner, ir.Loop)
    ):
        return Width(lanes, lane)
    footprint = sum(b.size * b.held.itemsize for b in found.accesses if b in varying)
    # NEON's products take no operand from memory, so a second register halves such loads.
    shared = sum(count for b, count in found.accesses.items() if b not in varying)
    least = 2 if target.is_neon and shared >= thresholds.SHARED_LOADS * found.work else 1
    registers = 1
    while (
        registers < thresholds.INDEPENDENT_CHAINS
        and registers * lanes < thresholds.WIDEST
        and (found.chain > registers * found.work or registers < least)
        and found.block_length * registers <= thresholds.INTERLEAVED_BLOCK
        and len(statements) * registers <= thresholds.INTERLEAVED_STATEMENTS
        and 2 * registers * lanes * target.threads <= items
        and 2 * registers * lanes * footprint <= target.caches[2] // 2
    ):
        registers *= 2
    return Width(registers * lanes, lane)


def for_loop(loop: ir.Loop, varying: Varying, target: Target) -> Width:
    assert loop.count
    if lane := loop.order.lane:
        steps = loop.count // loop.order.parts
        found, statements, one = estimate(loop.body), loop.body.walk(), target.lanes(lane)
        lanes = for_items(loop.body, varying, found, lane, steps * target.threads, target).lanes
        # With no loop inside, the processor itself overlaps one vector with the next.
        if not any(s.blocks for s in statements):
            lanes = min(lanes, 2 * one)
        if (
            found.chain > found.work
            and 2 * len(statements) <= thresholds.LONGEST_FUNCTION
            and steps >= 8 * one
        ):
            lanes = max(lanes, 2 * one)
            indices = (r for s in statements if isinstance(s, ir.Access) for r in s.indices)
            is_short = len(statements) <= thresholds.PEELED_STATEMENTS
            has_many = steps >= thresholds.CHAINED_STEPS * one
            if (
                is_short
                and has_many
                and not varying.any(r for r in indices if r is not loop.counter)
            ):
                lanes = max(
                    lanes, min(thresholds.CHAINED_LANES, thresholds.INDEPENDENT_CHAINS * one)
                )
        return Width(min(lanes, _power_of_two(steps), thresholds.WIDEST), lane)
    statements = loop.body.walk()
    values = [r for s in statements for r in s.results if r in varying]
    values += [s.value for s in statements if isinstance(s, ir.Store)]
    lane = lane_type(Counter(register.dtype.itemsize for register in values))
    lanes = min(
        (loop.order.registers or _registers(loop, statements)) * target.lanes(lane),
        thresholds.WIDEST,
    )
    while lanes > _NARROWEST // lane.itemsize and lanes // 2 >= loop.count:
        lanes //= 2
    # A narrower vector wastes less of a last step, and a row of 16 bytes is still one register.
    while lanes > target.lanes(lane) and -loop.count % lanes > loop.count * thresholds.WASTED_SHARE:
        lanes //= 2
    return Width(lanes, lane)


def _registers(loop: ir.Loop, statements: list[ir.Statement]) -> int:
    size = sum(s.cost for s in statements)
    waits = loop.carried or any(s.blocks for s in loop.body.statements)
    # The rounds of a random generator are one long chain, on two values.
    draws = any(isinstance(s, ir.Op) and s.name == "threefry" for s in loop.body.statements)
    if (waits and size <= thresholds.SHORT_FOLD) or (draws and size <= thresholds.SHORT_DRAW):
        return thresholds.INDEPENDENT_CHAINS
    return 2 if size <= thresholds.PAIRED_STEP else 1
