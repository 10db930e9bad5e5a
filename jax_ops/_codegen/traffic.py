"""Keeps memory busy while a CPU works through long rows, one item at a time."""

from collections.abc import Iterable

from jax_ops._codegen import costs, ir
from jax_ops._codegen.lanes import Lanes

_LINE = 64  # Bytes.
_PREFETCHED = range(4 * _LINE, 256 << 10)  # The bytes of a row that a cache can hold meanwhile.


def streamed(body: ir.Block, results: Iterable[ir.Buffer], lanes: Lanes) -> set[ir.Buffer]:
    """The results whose stores can pass the cache by, and so not read the lines they replace."""
    found = {b for b in results if b.held.kind == "f" and b.size * b.dtype.itemsize % _LINE == 0}
    stored = set()
    for s in body.walk():
        if isinstance(s, ir.Access) and s.buffer in found:
            steps = [step for value, step in ir.terms_of(s.index) if not lanes.vary(value)]
            is_aligned = all(
                n * s.buffer.dtype.itemsize % _LINE == 0 for n in (ir.offset_of(s.index), *steps)
            )
            if isinstance(s, ir.Store) and is_aligned and costs.is_contiguous(s, lanes):
                stored.add(s.buffer)
            else:
                found.remove(s.buffer)
    return found & stored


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
