"""Chooses what feeds the lanes of a kernel, and where its buffers live."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import inf, prod

import numpy as np

from jax_ops._codegen import costs, ir, memory, traffic
from jax_ops._codegen.costs import LANES
from jax_ops._codegen.graph import Graph, Node, Unsupported
from jax_ops._codegen.lanes import Lanes, split_shared
from jax_ops._codegen.lower import lower
from jax_ops._codegen.scope import SHORTEST_ROW

MOST_STATEMENTS = 100_000
MOST_WORKSPACE = 2**31  # Bytes for one thread.
_LARGE_PRODUCT = 2**17  # Multiplications.
_LARGE_MATRIX = 2**13  # Elements. Under vmap a vector times such a matrix is a large product.
_TERMS = 128  # That a running total takes in its own type.
_GPU_THREADS = 2**15  # That a GPU runs at once, roughly.
_MOST_SHARED = 40 << 10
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


def _team(function: ir.Function) -> int:
    """The threads for one item: about a quarter as many as its longest row has elements."""
    loops = (s for s in function.body.walk() if isinstance(s, ir.Loop) and s.folds is not None)
    longest = max((loop.count or 0 for loop in loops), default=0)
    return next((n for n in (256, 128, 64) if 4 * n <= longest), 32) if longest else 0


class Schedule:
    """With `across`, each lane of a CPU's vector has an item. Else the items run one by one.

    On a GPU an item has a thread or, if it has rows, a `team` of them: a block.
    """

    def __init__(
        self, function: ir.Function, convention: Convention, across: bool, on_gpu: bool = False
    ) -> None:
        self.function, self.convention = function, convention
        self.across, self.on_gpu = across, on_gpu
        self.team = _team(function) if on_gpu else 0
        own = [b for b, shared in zip(function.arguments, convention.shared) if not shared]
        by_item = Lanes(function, [*own, *function.results])
        self.lanes = by_item if across else Lanes(function, None)
        self.once, self.body = (
            (ir.Block(), function.body) if on_gpu else split_shared(function, by_item)
        )
        self.estimate = costs.estimate(self.body, self.lanes)
        self.sums = list(compress(function.results, convention.summed))
        # An argument that is seldom read is read where it lies.
        self.staged = [b for b in own if across and 0 < b.size <= 8 * self.estimate.accesses[b]]
        self.registers = 1  # Side by side, in one vector of items.
        self.most_lanes: int | None = None

        is_rows = not (across or on_gpu)
        self.streamed = traffic.streamed(self.body, function.results if is_rows else (), self.lanes)
        self.prefetches = traffic.prefetches(self.body, own if is_rows else (), self.lanes)

        outputs = function.results if across else self.sums
        spans = memory.lifetimes(self.once, self.body, self.staged, outputs)
        spans |= dict.fromkeys(self.sums, (0, inf))
        needed = {b for b in spans if b.block and b not in function.results} | {
            *self.staged,
            *outputs,
        }
        placed = [b for b in memory.in_order(function) if b in needed]
        # On a GPU these are a thread's own arrays, or in its block's shared memory.
        sizes = {b: b.size * b.held.itemsize for b in placed if on_gpu}
        fits = sum(sizes.values()) <= _MOST_SHARED
        self.local = {
            b for b, size in sizes.items() if (fits if self.team else size <= _MOST_LOCAL)
        }
        placed = [b for b in placed if b not in self.local]
        wide = {b for b in placed if self.lanes.vary(b) or (on_gpu and not self.team)}
        self.wide = memory.Workspace([(b, spans[b]) for b in placed if b in wide], 8)
        self.narrow = memory.Workspace([(b, spans[b]) for b in placed if b not in wide], 64)

    def interval(self, total: ir.Buffer) -> int:
        """After how many vectors of items a running total is moved into one in double."""
        accesses = max(self.estimate.accesses[total], 1) * (1 if self.across else LANES)
        return min(max(2 * _TERMS * total.size // accesses, 1), 2**30)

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
        results = (b for b in self.function.results if b not in self.sums)
        moved = sum(b.size for b in (*self.staged, *results)) if self.across else 0
        misses = sum(self.workspace > size for size in _CACHES)
        waiting = misses**2 * (sum(self.estimate.accesses.values()) + moved)
        return 1 + self.estimate.work + _TRANSPOSING * moved + waiting

    def time(self, items: int) -> float:
        if self.on_gpu:
            # A thread to itself reads its item's elements from lines that its warp does not share.
            arrays = (*self.function.arguments, *self.function.results)
            apart = 0 if self.team else 8 * sum(self.estimate.accesses[b] for b in arrays)
            threads = items * max(self.team, 1)
            work = (
                self.estimate.work * LANES / self.team + self.estimate.alone
                if self.team
                else self.estimate.work
            )
            return (1 + work + apart) * -(-threads // _GPU_THREADS)
        vectors = -(-items // self.width)
        each = -(-vectors // (os.cpu_count() or 1))
        sums = sum(b.size * (1 + each // self.interval(b)) for b in self.sums)
        return self.registers * (self.cost * each + sums * (2 * LANES if self.across else 0.5))

    def widen(self, items: int) -> None:
        """Runs several registers side by side where one would wait for its own results."""
        if self.workspace > _CACHES[-1]:
            self.most_lanes = next((n for n in (4, 8) if items <= n), None)
        # The lanes wait for the slowest at the end of each inner loop, and more lanes wait longer.
        loops = (s for s in self.body.walk() if isinstance(s, ir.Loop))
        if any(
            map(
                self.lanes.diverges,
                (s for loop in loops for s in loop.body.walk() if isinstance(s, ir.Loop)),
            )
        ):
            return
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
        if any(size >= SHORTEST_ROW for var in arrays for size in var.shape):
            options.append(
                Schedule(self._function(rows=True), self._convention, False, self._on_gpu)
            )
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
            advice = "Write its Python loops with lax.scan or lax.fori_loop"
            try:
                function = lower(self._graph, rows, self._convention.summed)
            except RecursionError:
                raise Unsupported(f"a chain of its operations is too long. {advice}") from None
            if (size := sum(1 for _ in function.body.walk())) > MOST_STATEMENTS:
                raise Unsupported(
                    f"it unrolls to {size:,} operations, and the limit is {MOST_STATEMENTS:,}. "
                    + advice
                )
            for buffer in compress(function.results, self._convention.widened):
                buffer.dtype = buffer.held
            self._functions[rows] = function
        return self._functions[rows]


def _work(graph: Graph, times: float = 1) -> Iterator[tuple[Node, float]]:
    """Each node, with about how many operations it makes in all."""
    for node in graph.nodes:
        terms = prod(node.inputs[0].shape[k] for k in node.params.get("contracted", [()])[0])
        yield node, times * terms * max((var.size for var in node.outputs), default=0)
        for body in node.bodies:
            yield from _work(
                body, times * node.params.get("length", 1 if node.op == "cond" else 64)
            )


def large_product(graph: Graph) -> str | None:
    """Describes a matrix product that XLA's own would beat, if such take most of the time."""

    def is_large(node: Node) -> bool:
        batch = max(prod(node.inputs[0].shape[axis] for axis in node.params["batch"][0]), 1)
        terms = prod(node.inputs[0].shape[axis] for axis in node.params["contracted"][0])
        matrix = max(x.size * (len(x.shape) > 1) for x in node.inputs)
        return (
            node.outputs[0].size * terms >= _LARGE_PRODUCT * batch
            or matrix >= _LARGE_MATRIX * batch
        )

    work = dict(_work(graph))
    large = [node for node in work if node.op == "dot" and is_large(node)]
    if 2 * sum(work[node] for node in large) <= sum(work.values()):
        return None
    node = max(large, key=work.__getitem__)
    place = f", at {node.line}" if node.line else ""
    x, y = (list(var.shape) for var in node.inputs)
    return f"XLA is faster at its product of {x} and {y}{place}"
