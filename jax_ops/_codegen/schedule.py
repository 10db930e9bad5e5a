"""Chooses what feeds the lanes of a kernel, and where its buffers live."""

import os
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import prod

import numpy as np

from jax_ops._codegen import costs, ir, memory, traffic
from jax_ops._codegen.costs import LANES
from jax_ops._codegen.graph import Graph, Unsupported
from jax_ops._codegen.lanes import Lanes, split_shared
from jax_ops._codegen.lower import lower
from jax_ops._codegen.scope import SHORTEST_ROW

MOST_STATEMENTS = 100_000
MOST_WORKSPACE = 2**31  # Bytes for one thread.
_LARGE_PRODUCT = 2**17  # Multiplications.
_WORTH_A_THREAD = 60_000
_MOST_LOCAL = 256  # Bytes of a buffer that a GPU's thread keeps in its own memory.
_CACHES = (32 << 10, 1 << 20, 16 << 20)
_TRANSPOSING = 6  # The cost of moving one vector between an argument or result and a buffer.


@dataclass(frozen=True)
class Convention:
    """What a kernel may assume of its call."""

    shared: tuple[bool, ...]  # The arguments that are the same for a whole group of items.
    summed: tuple[bool, ...]  # The results that it adds up over a group.
    widened: tuple[bool, ...]  # Those of a half type that it gives as float32, to be added up.


class Schedule:
    """With `across`, each lane of a vector has an item. Else the items run one by one."""

    def __init__(
        self, function: ir.Function, convention: Convention, across: bool, on_gpu: bool = False
    ) -> None:
        self.function, self.convention, self.across, self.on_gpu = (
            function,
            convention,
            across,
            on_gpu,
        )
        own = [b for b, shared in zip(function.arguments, convention.shared) if not shared]
        by_item = Lanes(function, [*own, *function.results])
        self.lanes = by_item if across else Lanes(function, None)
        self.once, self.body = split_shared(function, by_item)
        self.estimate = costs.estimate(self.body, self.lanes)
        self.sums = list(compress(function.results, convention.summed))
        # An argument that is seldom read is read where it lies.
        self.staged = [b for b in own if across and 0 < b.size <= 8 * self.estimate.accesses[b]]
        self.registers = 1  # Side by side, in one vector of items.
        self.most_lanes: int | None = None

        is_rows = not (across or on_gpu)
        once = traffic.written_once(self.body, function.results if is_rows else (), self.lanes)
        self.added = once.intersection(self.sums)  # Each element goes straight into its sum.
        self.streamed = traffic.in_whole_lines(self.body, once - self.added, self.lanes)
        self.prefetches = traffic.prefetches(self.body, own if is_rows else (), self.lanes)

        outputs = function.results if across else [b for b in self.sums if b not in self.added]
        spans = memory.lifetimes(self.once, self.body, self.staged, outputs)
        inner = {b for b in spans if b.block and b not in function.results}
        placed = [b for b in memory.in_order(function) if b in {*inner, *self.staged, *outputs}]
        self.local = [b for b in placed if on_gpu and b.size * b.held.itemsize <= _MOST_LOCAL]
        placed = [b for b in placed if b not in self.local]
        is_wide = [on_gpu or self.lanes.vary(b) for b in placed]
        self.wide = memory.Workspace([(b, spans[b]) for b, w in zip(placed, is_wide) if w], 8)
        self.narrow = memory.Workspace(
            [(b, spans[b]) for b, w in zip(placed, is_wide) if not w], 64
        )
        self.recent = {b: (self.wide if across else self.narrow).append(b) for b in self.sums}

    def grain(self, loop: ir.Loop) -> int | None:
        """If threads should share the loop's steps, how many are worth one."""
        if self.across or self.on_gpu or not loop.is_parallel or not loop.count:
            return None
        each = costs.estimate(loop.body, self.lanes).work / (1 if loop.folds is None else LANES)
        grain = int(_WORTH_A_THREAD / each) + 1
        return grain if 2 * grain <= loop.count else None

    @cached_property
    def lane_type(self) -> np.dtype:
        """The type whose lanes fill a register: double, if a good part of the work is that wide."""
        values = [v for s in self.body.walk() for v in s.results if self.lanes.vary(v)]
        wide = sum(value.dtype.itemsize == 8 for value in values)
        return np.dtype(np.float64 if 4 * wide > len(values) else np.float32)

    @property
    def width(self) -> int:
        """Items at a time, where registers are widest."""
        lanes = self.registers * LANES * 4 // self.lane_type.itemsize
        return min(lanes, self.most_lanes or lanes) if self.across else 1

    @property
    def workspace(self) -> int:
        return self.narrow.size + self.wide.size * self.width

    @property
    def cost(self) -> float:
        """Of one register's worth of items, or of one item."""
        moved = sum(b.size for b in (*self.staged, *self.function.results)) if self.across else 0
        misses = sum(self.workspace > size for size in _CACHES)
        waiting = misses**2 * (sum(self.estimate.accesses.values()) + moved)
        return 1 + self.estimate.work + _TRANSPOSING * moved + waiting

    def time(self, items: int) -> float:
        vectors = -(-items // self.width)
        return self.registers * self.cost * -(-vectors // (os.cpu_count() or 1))

    def widen(self, items: int) -> None:
        """Runs several registers side by side where one would wait for its own results."""
        if self.workspace > _CACHES[-1]:
            self.most_lanes = next((n for n in (4, 8) if items <= n), None)
        while (
            self.registers < 4
            and self.estimate.wait > self.registers * self.estimate.work
            and self.estimate.hot * self.registers <= 200
            and sum(1 for _ in self.body.walk()) * self.registers <= 2000
            and 4 * self.width <= items
            and self.workspace <= _CACHES[2] // 4
        ):
            self.registers *= 2


class Planner:
    def __init__(self, graph: Graph, convention: Convention, platform: str) -> None:
        self._graph, self._convention, self._on_gpu = graph, convention, platform != "cpu"
        self._functions: dict[bool, ir.Function] = {}

    def choose(self, items: int) -> Schedule:
        """The schedule that should be fastest for about so many items in a group."""
        arrays = [
            *self._graph.inputs,
            *(var for node in self._graph.walk() for var in node.outputs),
        ]
        across = items > 1 and not self._on_gpu
        options = [Schedule(self._function(rows=False), self._convention, across, self._on_gpu)]
        if across:
            options[0].widen(items)
        if not self._on_gpu and any(size >= SHORTEST_ROW for var in arrays for size in var.shape):
            options.append(Schedule(self._function(rows=True), self._convention, across=False))
        fitting = [option for option in options if option.workspace <= MOST_WORKSPACE]
        if not fitting:
            least = min(option.workspace for option in options)
            raise Unsupported(
                f"it needs {least / 2**30:.1f} GB of memory for each thread, "
                f"and a kernel may take {MOST_WORKSPACE >> 30} GB"
            )
        return min(fitting, key=lambda option: option.time(items))

    def _function(self, rows: bool) -> ir.Function:
        if rows not in self._functions:
            function = lower(self._graph, rows)
            if (size := sum(1 for _ in function.body.walk())) > MOST_STATEMENTS:
                raise Unsupported(
                    f"it unrolls to {size:,} operations, and the limit is {MOST_STATEMENTS:,}. "
                    "Write its Python loops with lax.scan or lax.fori_loop"
                )
            for buffer in compress(function.results, self._convention.widened):
                buffer.dtype = buffer.held
            self._functions[rows] = function
        return self._functions[rows]


def large_product(graph: Graph) -> str | None:
    """Describes a matrix product that XLA's own would beat, if there is one."""
    for node in graph.walk():
        if node.op == "dot":
            x, y = node.inputs
            batch = prod(x.shape[axis] for axis in node.params["batch"][0])
            terms = prod(x.shape[axis] for axis in node.params["contracted"][0])
            if node.outputs[0].size * terms >= _LARGE_PRODUCT * max(batch, 1):
                place = f", at {node.line}" if node.line else ""
                return f"XLA is faster at its product of {list(x.shape)} and {list(y.shape)}{place}"
    return None
