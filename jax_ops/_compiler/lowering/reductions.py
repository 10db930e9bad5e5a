"""Lowers reductions and products: for each element of the result, a fold over some more axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import Array, Position, Stored
from jax_ops._compiler.lowering.elementwise import ON_BOOLS, combine
from jax_ops._compiler.lowering.scope import Rule, Scope
from jax_ops._compiler.lowering.visits import Visit, vector_cost
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import BOOL, Index, Order, Register
from jax_ops._compiler.tensor.flow import Instruction, Shape, Tensor

Totals = list[Register] | None  # None before the first term.
# The axis of an operand along each axis of the space, which is the result's and then the folded.
Axes = Sequence[int | None]


def identity(b: Builder, name: str, dtype: np.dtype) -> Register:
    dtype = _dtypes.compute(dtype)
    if dtype == BOOL:
        return b.constant(ON_BOOLS.get(name, name) == "and", dtype)
    if name not in ("min", "max"):
        return b.constant(-1 if name == "and" else int(name == "mul"), dtype)
    if dtype.kind == "f":
        return b.constant(np.inf if name == "min" else -np.inf, dtype)
    return b.constant(np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min, dtype)


@dataclass
class _Fold:
    """Folds `extents` for a group of the result's elements at once."""

    b: Builder
    name: str
    dtype: np.dtype
    extents: Shape
    # The term for an element and a position among the extents, or the two factors of it.
    factors: Callable[[Position, Position], Sequence[Register]]
    cost: int
    has_lanes: bool  # Whether the last extent takes them.
    registers: int | None
    group: Sequence[Position] = ()

    def identities(self) -> list[Register]:
        return [identity(self.b, self.name, self.dtype)] * len(self.group)

    def joined(self, totals: Totals, more: list[Register]) -> list[Register]:
        if totals is None:
            return more
        return [combine(self.b, self.name, x, y) for x, y in zip(totals, more)]

    def over(self, totals: Totals, at: Position) -> list[Register]:
        """Adds the terms whose positions start with `at`."""
        b = self.b
        if len(at) < len(self.extents):
            if prod(self.extents[len(at) :]) >= thresholds.SUMMED_IN_TURN // 8:
                return self.joined(totals, self.span(None, at, 0, self.extents[len(at)]))
            return self.span(totals, at, 0, self.extents[len(at)])
        terms = [self.factors(element, at) for element in self.group]
        if totals and len(terms[0]) == 2 and totals[0].dtype.kind == "f":
            return [b.op("fma", *pair, total) for pair, total in zip(terms, totals)]
        return self.joined(totals, [combine(b, "mul", *t) if t[1:] else t[0] for t in terms])

    def span(self, totals: Totals, at: Position, start: Index, count: int) -> list[Register]:
        """The same, for `count` indices from `start` on along the next axis."""
        b, along_lanes = self.b, self.has_lanes and len(at) == len(self.extents) - 1
        each = prod(self.extents[len(at) + 1 :]) * self.cost * len(self.group)
        if count == 1:
            return self.over(totals, (*at, start))
        if not self.has_lanes and count * each <= thresholds.UNROLLED:
            # In halves, where the group is too small to hide the latency of one long chain.
            half, chains = count // 2, thresholds.INDEPENDENT_CHAINS
            first = self.span(totals, at, start, half)
            if len(self.group) >= chains or count < chains:
                return self.span(first, at, start + half, count - half)
            return self.joined(first, self.span(None, at, start + half, count - half))

        # A long sum is taken in blocks, which keeps its rounding error small.
        longest, block = thresholds.SUMMED_IN_TURN ** (2 if along_lanes else 1), 1
        if count > 4 * longest:
            block = longest * thresholds.SUMMED_IN_TURN if count > 4 * longest**2 else longest
        elif not self.has_lanes and len(self.group) < thresholds.INDEPENDENT_CHAINS:
            block = thresholds.INDEPENDENT_CHAINS if each <= thresholds.LATENCY else 1

        def step(index: Index, carried: list[Register]) -> list[Register]:
            if block == 1:
                return self.over(carried, (*at, start + index))
            return self.joined(carried, self.span(None, at, start + index * block, block))

        if along_lanes and block == 1:
            order = Order(folds=(self.name,) * len(self.group), registers=self.registers)
            return self.joined(totals, b.loop(count, self.identities(), step, order))
        totals, rest = b.loop(count // block, totals or self.identities(), step), count % block
        return self.span(totals, at, start + (count - rest), rest) if rest else totals


def _lanes_axis(
    scope: Scope, y: Tensor, space: Shape, operands: Sequence[tuple[Array, Axes]], cost: int
) -> int | None:
    """The axis of the space along which vectors are cheapest."""
    lanes, terms, best, least = scope.lanes(y.dtype), prod(space), None, inf
    for axis in reversed(range(len(space)) if scope.room.has_lanes and terms else ()):
        if space[axis] < thresholds.SHORTEST_ROW:
            continue
        # An operand that is read many times can be transposed once.
        strided = sum(
            array.strided[own] * min(1, thresholds.TILED_REUSE * array.size / terms)
            for array, axes in operands
            if (own := axes[axis]) is not None
        )
        own_cost = vector_cost(space[axis], lanes, cost, strided)
        if axis >= len(y.shape):
            own_cost += thresholds.FOLDING / space[axis]
        if own_cost < least:
            best, least = axis, own_cost
    return best


def _width(size: int, most: int) -> int:
    """Of a tile: one that divides the axis, unless that would be much narrower."""
    divisor = max(n for n in range(1, most + 1) if size % n == 0)
    return divisor if 2 * divisor > most or size <= most else -(-size // -(-size // most))


def _tile(scope: Scope, y: Tensor, operands: Sequence[Axes], lanes: int | None) -> dict[int, int]:
    """The elements of the result that share a loop, and so what it loads."""
    room = scope.room.target.registers
    axes = [axis for axis, size in enumerate(y.shape) if size > 1 and axis != lanes]
    # For each operand, the last axis along which the same element of it serves many results.
    reused = [max((a for a in axes if own[a] is None), default=None) for own in operands]
    if lanes is None:
        return {axis: _width(y.shape[axis], thresholds.SIDE_BY_SIDE) for axis in axes[-1:]}
    if lanes < len(y.shape):
        pairs = zip(reused, operands)
        wanted = [axis for axis, own in pairs if axis is not None and own[lanes] is not None]
        # On NEON each row's factor takes a register too, and twelve rows spill.
        rows = room // 4 if scope.room.target.is_neon else room * 3 // 8
        return {axis: _width(y.shape[axis], rows) for axis in wanted[:1]}
    if len(reused) == 2 and reused[0] is not None and reused[1] is not None:
        side = 3 if room <= 16 else 4
        return {
            axis: _width(y.shape[axis], side + k)
            for k, axis in enumerate(reused)
            if axis is not None
        }
    return {axis: _width(y.shape[axis], thresholds.INDEPENDENT_CHAINS) for axis in axes[-1:]}


def _fold(
    scope: Scope, y: Tensor, name: str, extents: Shape, operands: Sequence[tuple[Array, Axes]]
) -> Stored:
    rank, space = len(y.shape), (*y.shape, *extents)
    cost = 1 + max(array.cost for array, _ in operands)
    lanes = _lanes_axis(scope, y, space, operands, cost)

    def for_lanes(array: Array, axes: Axes) -> Array:
        own = None if lanes is None else axes[lanes]
        is_reused = thresholds.TILED_REUSE * array.size < prod(space)
        return (
            scope.arranged(array, own)
            if own is not None and array.strided[own] and is_reused
            else array
        )

    operands = [(for_lanes(array, axes), axes) for array, axes in operands]
    folded = sorted(range(rank, len(space)), key=lambda axis: axis == lanes)

    def factors(element: Position, at: Position) -> Sequence[Register]:
        indices = dict(enumerate(element)) | dict(zip(folded, at))
        return [
            array.at(tuple(indices[list(axes).index(k)] for k in range(len(array.shape))))
            for array, axes in operands
        ]

    along = lanes if lanes is not None and lanes < rank else None
    target, folds_lanes = scope.allocate_for(y, along), lanes is not None and along is None
    tile = (
        _tile(scope, y, [axes for _, axes in operands], lanes) if cost <= thresholds.LATENCY else {}
    )
    group = prod(tile.values())
    # With the tile, enough vectors side by side to fill three quarters of the registers.
    fitting = max(scope.room.target.registers * 3 // 4 // group, 1)
    registers = (
        min(1 << fitting.bit_length() - 1, thresholds.SIDE_BY_SIDE) if len(operands) == 2 else None
    )
    name = ON_BOOLS.get(name, name) if y.dtype == BOOL else name
    sizes = tuple(space[axis] for axis in folded)
    fold = _Fold(
        scope.b, name, y.dtype, sizes, factors, cost, folds_lanes, registers and min(registers, 4)
    )

    def visit(group: Sequence[Position]) -> None:
        fold.group = group
        for element, total in zip(
            group, fold.identities() if 0 in extents else fold.over(None, ())
        ):
            target.put(element, total)

    each = thresholds.UNROLLED if folds_lanes else max(prod(extents) * cost, 1)
    Visit(y.shape, each, along, tile=tile, registers=registers).tiles(scope.b, visit)
    return target


def reduced(scope: Scope, array: Array, axes: Sequence[int], name: str, y: Tensor) -> Stored:
    order = [*(axis for axis in range(len(array.shape)) if axis not in axes), *sorted(axes)]
    return _fold(
        scope, y, name, tuple(array.shape[axis] for axis in sorted(axes)), [(array, order)]
    )


def reduce(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (x,), (y,), params = instruction.inputs, instruction.outputs, instruction.params
    return [reduced(scope, scope[x], params["axes"], params["combine"], y)]


def dot(scope: Scope, instruction: Instruction) -> Sequence[Array]:
    (y,), summed, batch = (
        instruction.outputs,
        instruction.params["contracted"],
        instruction.params["batch"],
    )
    extents = tuple(instruction.inputs[0].shape[axis] for axis in summed[0])
    terms = y.size * prod(extents)
    arrays = [scope.cheap(x) if terms > x.size else scope[x] for x in instruction.inputs]
    first, second = (
        [axis for axis in range(len(array.shape)) if axis not in (*summed[k], *batch[k])]
        for k, array in enumerate(arrays)
    )
    left: Axes = [*batch[0], *first, *[None] * len(second), *summed[0]]
    right: Axes = [*batch[1], *[None] * len(first), *second, *summed[1]]
    return [_fold(scope, y, "add", extents, list(zip(arrays, (left, right))))]


RULES: dict[str, Rule] = {"reduce": reduce, "dot": dot}
