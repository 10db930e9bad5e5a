"""Places buffers in a workspace. Two that are never in use at once may share a place."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from jax_ops._codegen import ir

Span = tuple[float, float]  # From the first statement that needs a buffer to the last.


def lifetimes(
    once: ir.Block, body: ir.Block, read_first: Iterable[ir.Buffer], read_last: Iterable[ir.Buffer]
) -> dict[ir.Buffer, Span]:
    """`body` runs many times after `once`. Some buffers are filled before it, or emptied after."""
    spans: dict[ir.Buffer, Span] = {}
    clock = count(1)

    def need(buffer: ir.Buffer, first: float, last: float) -> None:
        known = spans.get(buffer, (first, last))
        spans[buffer] = min(known[0], first), max(known[1], last)

    def visit(block: ir.Block) -> set[ir.Buffer]:
        """Returns the buffers that the block uses and that outlive it."""
        used = set()
        for statement in block.statements:
            start = next(clock)
            inner = set().union(*map(visit, statement.blocks))
            if isinstance(statement, ir.Access):
                inner.add(statement.buffer)
            end = next(clock)
            for buffer in inner:
                need(buffer, start, end)
            used |= inner
        return {buffer for buffer in used if buffer.block is not block}

    prepared = visit(once)
    start = next(clock)
    for buffer in prepared & visit(body):
        need(buffer, start, float("inf"))
    for buffer in read_first:
        need(buffer, start, start)
    end = next(clock)
    for buffer in read_last:
        need(buffer, end, end)
    return spans


def in_order(function: ir.Function) -> Iterator[ir.Buffer]:
    """Every buffer, in an order that is the same in every run."""
    accessed = (s.buffer for s in function.body.walk() if isinstance(s, ir.Access))
    return iter(dict.fromkeys([*function.arguments, *function.results, *accessed]))


class Workspace:
    """Offsets in bytes. The region for buffers of vectors counts the bytes of one lane."""

    def __init__(self, spans: Sequence[tuple[ir.Buffer, Span]], alignment: int) -> None:
        self.offsets: dict[ir.Buffer, int] = {}
        self.size, self._alignment = 0, alignment
        taken: list[
            tuple[int, int, float]
        ] = []  # Ranges of bytes, each with when it is free again.
        for buffer, (first, last) in sorted(spans, key=lambda pair: pair[1][0]):
            taken = sorted(place for place in taken if place[2] >= first)
            size, offset = self._bytes(buffer), 0
            for begin, end, _ in taken:
                if offset + size <= begin:
                    break
                offset = max(offset, end)
            taken.append((offset, offset + size, last))
            self.offsets[buffer], self.size = offset, max(self.size, offset + size)

    def _bytes(self, buffer: ir.Buffer) -> int:
        return -(-buffer.size * buffer.held.itemsize // self._alignment) * self._alignment
