"""Gives the lanes of one vector to dear operations that stand side by side in scalar code.

An item with a state of a few numbers has no loop to fill a vector, but its step may still take nine
exponentials that do not depend on each other. The math functions give the same bits at any width.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from jax_ops._compiler import thresholds
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector import ir as vir


def pack_math(nest: ir.Nest, target: Target) -> ir.Nest:
    for block in nest.body.blocks():
        if sum(map(_is_packable, block.statements)) > 1:
            left, block.statements = deque(block.statements), []
            while left:
                block.statements += _round(left, target)
    return nest


def _is_packable(s: ir.Statement) -> bool:
    if not isinstance(s, ir.Op) or s.cost < thresholds.LONG_CODE or len(s.results) > 1:
        return False
    return s.results[0].lanes == 1 and s.results[0].dtype.kind == "f" and s.name in _MATH


_MATH = {name for name, each in OPERATIONS.items() if each.spelling.startswith("jo::")}


def _round(left: deque[ir.Statement], target: Target) -> Iterator[ir.Statement]:
    """Takes statements until too many wait for the dear ones. Those that wait are put back."""
    groups: defaultdict[Hashable, list[ir.Op]] = defaultdict(list)
    waiting: list[ir.Statement] = []
    pending: set[ir.Register | ir.Buffer] = set()  # What they or the groups are yet to set.
    read: set[ir.Buffer] = set()
    while left and len(waiting) < thresholds.PACKING_REACH:
        s = left[0]
        if groups and (s.blocks or isinstance(s, ir.Conditional)):
            break
        left.popleft()
        if pending.intersection((*s.operands, *s.reads, *s.writes)) or read.intersection(s.writes):
            waiting.append(s)
            pending.update(s.results, s.writes)
            read.update(s.reads)
        elif isinstance(s, ir.Op) and _is_packable(s):
            groups[s.name, s.results[0].dtype].append(s)
            pending.update(s.results)
        else:
            yield s
    left.extendleft(reversed(waiting))
    for group in groups.values():
        most = 2 * target.lanes(group[0].results[0].dtype)
        yield from (_packed(group[k : k + most]) for k in range(0, len(group), most))


def _packed(ops: Sequence[ir.Op]) -> ir.Statement:
    if len(ops) == 1:
        return ops[0]
    results = [op.results[0] for op in ops]
    return vir.Packed(ops[0].name, [op.args for op in ops], results=results, line=ops[0].line)
