"""Places buffers in a workspace. Two that are never in use at once may share a place."""

from bisect import insort
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count

from jax_ops._compiler.scalar import ir
from jax_ops._compiler.vector import ir as vir

Span = tuple[float, float]  # From the first statement that needs a buffer to the last.

_LINE = 64  # Bytes.


@dataclass
class Workspace:
    """In bytes."""

    offsets: dict[ir.Buffer, int] = field(default_factory=dict)
    size: int = 0


@dataclass
class Memory:
    main: Workspace
    of_threads: dict[vir.Threads, Workspace]  # What each thread has for itself in such a statement.

    @property
    def size(self) -> int:
        return self.main.size + max((own.size for own in self.of_threads.values()), default=0)


def place(nest: ir.Nest) -> Memory:
    spans, sizes, homes = survey(nest)
    sums = [buffer for buffer in nest.results if buffer.block is nest.body]
    spans |= dict.fromkeys(sums, (0, float("inf")))
    given = {*nest.arguments, *nest.results} - set(sums)
    needed = [buffer for buffer in nest.buffers() if buffer not in given]

    def at(home: vir.Threads | None) -> Workspace:
        return packed(
            [(b, spans[b], sizes[b]) for b in needed if homes.get(b.block) is home], _LINE
        )

    return Memory(at(None), {home: at(home) for home in dict.fromkeys(homes.values()) if home})


def survey(
    nest: ir.Nest,
) -> tuple[dict[ir.Buffer, Span], dict[ir.Buffer, int], dict[ir.Block, vir.Threads | None]]:
    """Each buffer's span and bytes, and the threads that each block runs on."""
    spans: dict[ir.Buffer, Span] = {}
    sizes: dict[ir.Buffer, int] = {}
    homes: dict[ir.Block, vir.Threads | None] = {}
    clock = count(1)

    def visit(block: ir.Block, home: vir.Threads | None, mask_bytes: int) -> Collection[ir.Buffer]:
        """Returns the buffers that the block uses and that outlive it."""
        homes[block], used = home, set[ir.Buffer]()
        for s in block.statements:
            start, inner = next(clock), {*s.reads, *s.writes}
            for buffer in inner:
                each = (
                    (mask_bytes if buffer.lanes > 1 else 4)
                    if buffer.dtype == ir.BOOL
                    else buffer.dtype.itemsize
                )
                sizes[buffer] = buffer.size * buffer.lanes * each
            for own in s.blocks:
                lane = (
                    s.width.lane.itemsize if isinstance(s, vir.Wide | vir.Vectors) else mask_bytes
                )
                inner.update(visit(own, s if isinstance(s, vir.Threads) else home, lane))
            end = next(clock)
            # What runs once in order keeps the spans that its own statements gave.
            for buffer in inner if not isinstance(s, vir.Apart) else ():
                first, last = spans.get(buffer, (start, end))
                spans[buffer] = min(first, start), max(last, end)
            used |= inner
        return [buffer for buffer in used if buffer.block is not block]

    visit(nest.body, None, 4)
    return spans, sizes, homes


def packed(buffers: Sequence[tuple[ir.Buffer, Span, int]], alignment: int) -> Workspace:
    workspace = Workspace()
    taken: list[tuple[int, int, float]] = []  # Ranges of bytes, each with when it is free again.
    for buffer, (first, last), size in sorted(buffers, key=lambda row: row[1][0]):
        taken = [each for each in taken if each[2] >= first]
        unit, offset = min(alignment, 1 << max(size - 1, 1).bit_length()), 0
        for begin, end, _ in taken:
            if offset + size <= begin:
                break
            offset = max(offset, -(-end // unit) * unit)
        insort(taken, (offset, offset + size, last))
        workspace.offsets[buffer] = offset
        workspace.size = max(workspace.size, -(-(offset + size) // alignment) * alignment)
    return workspace
