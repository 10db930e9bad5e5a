"""Gives each buffer to a thread, a block or an item, and a place in one of the GPU's memories."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jax_ops._compiler import thresholds
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Buffer
from jax_ops._compiler.vector.memory import Workspace, packed, survey

_WORD, _LINE = 8, 64  # Bytes.


@dataclass
class Memory:
    local: list[Buffer]  # A thread's own arrays, which may become registers.
    shared: list[Buffer]  # A block's, in shared memory.
    tiles: Workspace  # Also in shared memory.
    shared_bytes: int  # Of both.
    # The parts of the workspace.
    of_thread: Workspace
    of_block: Workspace
    of_item: Workspace
    team: int
    blocks: int = 1  # That an item has at most.
    block_items: int = 1  # That a block has at once.

    @property
    def threads(self) -> int:
        """Of a block."""
        return self.team or self.block_items

    @property
    def for_a_block(self) -> int:
        """Bytes of workspace."""
        return self.of_block.size + self.threads * self.of_thread.size

    @property
    def size(self) -> int:
        """Bytes of workspace for an item."""
        return self.of_item.size + self.blocks * self.for_a_block // self.block_items


def in_shared_memory(nest: ir.Nest, team: int) -> dict[Buffer, int]:
    """The buffers of a team that get it, the smallest first, with their bytes."""
    others = _of_threads(nest) | ({nest.items.body} if gir.phases_of(nest) else set())
    given, chosen, room = {*nest.arguments, *nest.results}, {}, thresholds.SHARED_BUFFERS
    own = (b for b in nest.buffers() if team and b not in given and b.block not in others)
    for buffer in sorted(own, key=_bytes):
        if (room := room - _bytes(buffer)) >= 0:
            chosen[buffer] = _bytes(buffer)
    return chosen


def _bytes(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.itemsize // _WORD) * _WORD


def _of_threads(nest: ir.Nest) -> set[ir.Block]:
    loops = (s for s in nest.body.walk() if isinstance(s, gir.Shared))
    return {block for loop in loops for block in loop.body.blocks()}


def place(nest: ir.Nest, team: int, shared: Mapping[Buffer, int]) -> Memory:
    spans, sizes, _ = survey(nest)

    def pack(buffers: Iterable[Buffer], alignment: int) -> Workspace:
        return packed([(b, spans[b], sizes[b]) for b in buffers], alignment)

    windows = [s for s in nest.body.walk() if isinstance(s, gir.Open)]
    tiles = {s.tile: gir.tile_bytes(s.rows, s.tile.size, s.tile.dtype.itemsize) for s in windows}
    sizes |= tiles
    placed, of_threads = {*nest.arguments, *nest.results, *tiles, *shared}, _of_threads(nest)
    phases = gir.phases_of(nest)
    of_items = {block for s in phases if s.width == 1 for block in s.body.blocks()}
    own, of_block, of_item = (list[Buffer]() for _ in range(3))
    for buffer in (b for b in nest.buffers() if b not in placed):
        if not team or buffer.block in of_threads:
            own.append(buffer)
        elif buffer.block in of_items or (phases and buffer.block is nest.items.body):
            of_item.append(buffer)
        else:
            of_block.append(buffer)
    small = pack((b for b in own if sizes[b] <= thresholds.LOCAL_BYTES), _WORD).offsets
    local = [b for b, offset in small.items() if offset + sizes[b] <= thresholds.LOCAL_BYTES]
    # Threads' elements alternate, so a buffer of another width would reuse other threads' bytes.
    pool, of_thread = pack(tiles, _WORD), Workspace()
    for width in sorted({b.dtype.itemsize for b in own}):
        part = pack((b for b in own if b.dtype.itemsize == width and b not in local), _WORD)
        of_thread.offsets |= {b: of_thread.size + offset for b, offset in part.offsets.items()}
        of_thread.size += part.size
    parts = of_thread, pack(of_block, _LINE), pack(of_item, _LINE)
    return Memory(local, list(shared), pool, pool.size + sum(shared.values()), *parts, team)
