"""Joins gathers, or scatters, of neighbouring elements: each lane then moves a row at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from jax_ops._compiler.scalar import ir
from jax_ops._compiler.target import Target
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.lanes import constant

Moving = vir.Gather | vir.Scatter


def join_rows(nest: ir.Nest, target: Target) -> ir.Nest:
    for block in nest.body.blocks():
        gone: set[ir.Statement] = set()
        for alike in _alike(block):
            for row in _rows(alike, target):
                gone |= _join(row, block)
        if gone:
            block.statements = [s for s in block.statements if s not in gone]
    return nest


def _alike(block: ir.Block) -> Iterator[list[Moving]]:
    """Accesses that differ only in their offsets, with nothing between them that would tell."""
    groups: defaultdict[ir.Buffer, dict[tuple[Hashable, ...], list[Moving]]] = defaultdict(dict)
    for s in block.statements:
        if isinstance(s, Moving) and s.buffer.lanes == 1 and s.buffer.dtype == s.buffer.held:
            mode = (s.mask, s.adds) if isinstance(s, vir.Scatter) else None
            key, known = (ir.terms_of(s.index), s.places, mode), groups[s.buffer]
            # Reads may pass reads, and additions may pass additions.
            if key not in known and any(
                other != mode or mode == (None, False) for *_, other in known
            ):
                yield from known.values()
                known.clear()
            known.setdefault(key, []).append(s)
        elif groups:
            for buffer in {
                b for inner in s.walk() for b in (*inner.reads, *inner.writes)
            } & groups.keys():
                yield from groups.pop(buffer).values()
    for known in groups.values():
        yield from known.values()


def _rows(alike: list[Moving], target: Target) -> Iterator[list[Moving]]:
    longest, row = target.lanes(alike[0].buffer.dtype), list[Moving]()
    offsets = [ir.offset_of(s.index) for s in alike]
    if alike[0].buffer.dtype.itemsize < 4 or len(set(offsets)) < len(offsets):
        return
    for s in sorted(alike, key=lambda s: ir.offset_of(s.index)):
        if row and (
            len(row) == longest or ir.offset_of(s.index) != ir.offset_of(row[-1].index) + 1
        ):
            yield row
            row = []
        row.append(s)
    yield row


def _join(row: list[Moving], block: ir.Block) -> set[ir.Statement]:
    """A gather moves up to the first of its row, and a scatter down to the last."""
    if len(row) == 1:
        return set()
    in_order = sorted(row, key=block.statements.index)
    kept = in_order[0 if isinstance(row[0], vir.Gather) else -1]
    results = [result for s in row for result in s.results]
    values = [value for s in row if isinstance(s, vir.Scatter) for value in s.values]
    # Three numbers take two accesses, and four take one.
    if len(row) == 3 and kept.buffer.is_padded:
        results += [replace(result) for result in results[:1]]
        values += [constant(0, value.dtype) for value in values[:1]]
    kept.index, kept.results = row[0].index, results
    if isinstance(kept, vir.Scatter):
        kept.values = values
    return {s for s in row if s is not kept}
