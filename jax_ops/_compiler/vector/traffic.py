"""Keeps memory busy while a CPU works through long rows, one item at a time."""

from jax_ops._compiler import thresholds
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.costs import estimate

_LINE = 64  # Bytes.


def stream_results(nest: ir.Nest) -> ir.Nest:
    """Stores that fill whole lines of a result need not read the lines that they replace."""
    body, stores = nest.items.body, list[vir.StoreRun]()
    found = {
        b for b in nest.results if b.block is body and b.held.kind == "f" and _is_aligned(b, b.size)
    }
    for s in body.walk():
        for buffer in found.intersection((*s.reads, *s.writes)):
            if isinstance(s, vir.StoreRun) and _fills_lines(s):
                stores.append(s)
            else:
                found.remove(buffer)
    for store in stores:
        store.streams = store.buffer in found
    return nest


def _is_aligned(buffer: ir.Buffer, elements: int) -> bool:
    return elements * buffer.dtype.itemsize % _LINE == 0


def _fills_lines(store: vir.StoreRun) -> bool:
    """Whether its loop starts at a line, and goes on by whole vectors."""
    steps = [step for register, step in ir.terms_of(store.index)]
    if not store.n and store.value.lanes in steps:
        steps.remove(store.value.lanes)
    return all(_is_aligned(store.buffer, n) for n in (ir.offset_of(store.index), *steps))


def prefetch_rows(nest: ir.Nest, target: Target) -> ir.Nest:
    """The busiest pass along a row also asks for the next item's."""
    body = nest.items.body
    passes = [
        (loop, wide.width.lanes)
        for wide in body.statements
        if isinstance(wide, vir.Wide)
        for loop in wide.body.statements
        if isinstance(loop, ir.Loop)
        and any(s.results[0].lanes > 1 for s in loop.body.statements if s.results)
    ]
    read = {s.buffer for s in body.walk() if isinstance(s, vir.LoadRun)}
    for buffer in nest.arguments:
        along = [(loop, lanes) for loop, lanes in passes if loop.count == -(-buffer.size // lanes)]
        fits = 4 * _LINE <= buffer.size * buffer.dtype.itemsize < target.caches[1] // 2
        if along and fits and buffer in read and buffer.block is body:
            loop, lanes = max(reversed(along), key=lambda pair: estimate(pair[0].body).work)
            step = 1 if isinstance(loop, vir.Peeled) else lanes
            index = ir.Affine(((loop.counter, step),), buffer.size)
            loop.body.statements.insert(0, vir.Prefetch(buffer, index))
    return nest


def prefetch_tapes(nest: ir.Nest, target: Target) -> ir.Nest:
    """What a gradient kept of each step comes from memory. Hardware stops at each page's end."""
    for block in nest.body.blocks():
        skipped = {*nest.arguments, *nest.results}
        for s in list(block.statements):
            if not isinstance(s, vir.LoadRun | vir.StoreRun) or s.buffer in skipped:
                continue
            size = s.buffer.dtype.itemsize
            if s.buffer.size * size > target.caches[2] // 4 and isinstance(s.index, ir.Affine):
                skipped.add(s.buffer)
                ahead = vir.Prefetch(s.buffer, s.index + thresholds.PREFETCHED // size)
                block.statements.insert(block.statements.index(s), ahead)
    return nest
