"""Writes the loops that visit every position of a shape, and chooses the axis that gets the
lanes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from math import prod

from jax_ops._compiler import thresholds
from jax_ops._compiler.lowering.arrays import Cuts, Position
from jax_ops._compiler.scalar.builder import Builder
from jax_ops._compiler.scalar.ir import INDEX, Index, Order, Register
from jax_ops._compiler.tensor.flow import Shape


def vector_cost(size: int, lanes: int, cost: float, strided: float) -> float:
    """For each element, of a loop whose lanes run along an axis of this size."""
    return -(-size // lanes) * (cost + strided * lanes * thresholds.GATHERED_LANE) / size


def best_axis(shape: Shape, lanes: int, cost: float = 1, strided: Shape = ()) -> int | None:
    """Among equals the last, and a later one unless an earlier is clearly better."""
    best, least = None, float("inf")
    for axis in reversed(range(len(shape))):
        if shape[axis] >= thresholds.SHORTEST_ROW and 0 not in shape:
            own = vector_cost(shape[axis], lanes, cost, strided[axis] if strided else 0)
            if own * thresholds.OTHER_AXIS_GAIN < least:
                best, least = axis, own
    return best


@dataclass
class Visit:
    shape: Shape
    cost: int  # For each position.
    lanes: int | None = None  # The axis that gets them.
    ordered: int = 0  # Positions that differ on so many first axes stay in order.
    cuts: Cuts = field(default_factory=dict)
    # By axis, how many neighbouring positions are visited together. Where that does not divide the
    # axis, the last tile overlaps the one before it.
    tile: Mapping[int, int] = field(default_factory=dict)
    registers: int | None = None

    def each(self, b: Builder, visit: Callable[[Position], None]) -> None:
        def visit_all(group: Sequence[Position]) -> None:
            for position in group:
                visit(position)

        self.tiles(b, visit_all)

    def tiles(self, b: Builder, visit: Callable[[Sequence[Position]], None]) -> None:
        axes = list(range(len(self.shape)))
        # A few elements after the lanes' axis are unrolled within its loop. More go around it.
        if self.lanes is not None and not self._is_short(axes[self.lanes + 1 :]):
            axes.append(axes.pop(self.lanes))

        def nest(chosen: Mapping[int, Sequence[Index]], left: list[int]) -> None:
            if not left:
                return visit(list(product(*(chosen[axis] for axis in range(len(self.shape))))))
            axis, edges = left[0], {0, self.shape[left[0]], *self.cuts.get(left[0], ())}
            for first, end in pairwise(sorted(edges)):
                self._along(b, left, first, end, lambda run: nest({**chosen, axis: run}, left[1:]))

        if 0 not in self.shape:
            nest({}, axes)

    def _is_short(self, axes: Sequence[int], first: int | None = None) -> bool:
        sizes = [self.shape[axis] for axis in axes]
        sizes[:1] = sizes[:1] if first is None else [first]
        is_few = max(sizes, default=0) <= thresholds.IN_REGISTERS
        return not axes or (is_few and prod(sizes) * self.cost <= thresholds.UNROLLED)

    def _along(
        self,
        b: Builder,
        left: list[int],
        first: int,
        end: int,
        inner: Callable[[Sequence[Index]], None],
    ) -> None:
        axis, size = left[0], end - first
        width = min(self.tile.get(axis, 1), size)
        count, is_lanes = (
            -(-size // width),
            axis == self.lanes and size >= thresholds.SHORTEST_PIECE,
        )

        def step(index: Index, _: list[Register]) -> list[Register]:
            start = index * width
            if size % width:
                start = b.index(b.op("min", b.value(start), b.constant(size - width, INDEX)))
            inner([start + (first + k) for k in range(width)])
            return []

        is_short = not is_lanes and self.lanes not in left[1:] and self._is_short(left, size)
        if count == 1 or is_short:
            for index in range(count):
                step(index, [])
        else:
            # Two threads must not both write the overlap.
            is_parallel = axis >= self.ordered and not size % width
            order = Order(is_parallel=is_parallel)
            if is_lanes:
                order = Order(is_parallel=is_parallel, folds=(), registers=self.registers)
            b.loop(count, [], step, order)
