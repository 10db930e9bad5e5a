"""Keeps memory busy while a CPU works through long rows, one item at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from jax_ops._codegen import costs, ir
from jax_ops._codegen.lanes import Lanes

_LINE = 64  # Bytes.
_PREFETCHED = range(4 * _LINE, 256 << 10)  # The bytes of a row that a cache can hold meanwhile.


def _accesses(block: ir.Block, times: int | None) -> Iterator[tuple[ir.Access, int | None]]:
    """Each with how often it runs, if that is known."""
    for s in block.statements:
        if isinstance(s, ir.Access):
            yield s, times
        count = s.count if isinstance(s, ir.Loop) else None
        for inner in s.blocks:
            yield from _accesses(inner, times and count and times * count)


def written_once(body: ir.Block, results: Iterable[ir.Buffer], lanes: Lanes) -> set[ir.Buffer]:
    """The results that are never read, and whose elements are each stored once, along rows."""
    stored, others = defaultdict[ir.Buffer, int](int), set()
    for s, times in _accesses(body, 1):
        if isinstance(s, ir.Store) and times and costs.is_contiguous(s, lanes):
            stored[s.buffer] += times
        else:
            others.add(s.buffer)
    return {b for b in results if b not in others and stored[b] == b.size}


def in_whole_lines(body: ir.Block, results: set[ir.Buffer], lanes: Lanes) -> set[ir.Buffer]:
    """Those whose stores can pass the cache by, which saves reading the lines that they replace."""
    found = {b for b in results if b.dtype.kind in "fV" and b.size * b.dtype.itemsize % _LINE == 0}
    for s in body.walk():
        if isinstance(s, ir.Store) and s.buffer in found:
            steps = [step for value, step in ir.terms_of(s.index) if not lanes.vary(value)]
            if any(n * s.buffer.dtype.itemsize % _LINE for n in (ir.offset_of(s.index), *steps)):
                found.remove(s.buffer)
    return found


def prefetches(
    body: ir.Block, arguments: Iterable[ir.Buffer], lanes: Lanes
) -> dict[ir.Statement, list[ir.Buffer]]:
    """The busiest pass along a row also asks for the next item's."""
    passes = [s for s in body.statements if isinstance(s, ir.Loop) and s.folds is not None]
    read = {
        s.buffer for s in body.walk() if isinstance(s, ir.Load) and costs.is_contiguous(s, lanes)
    }
    found: dict[ir.Statement, list[ir.Buffer]] = {}
    for buffer in arguments:
        along = [loop for loop in passes if loop.count == buffer.size]
        if along and buffer in read and buffer.size * buffer.dtype.itemsize in _PREFETCHED:
            busiest = max(reversed(along), key=lambda loop: costs.estimate(loop.body, lanes).work)
            found.setdefault(busiest, []).append(buffer)
    return found
