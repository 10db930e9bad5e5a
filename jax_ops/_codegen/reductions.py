"""Lowers reductions and products: for each element of the result, a fold over some more axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._codegen.arrays import Array, Position, Stored
from jax_ops._codegen.elementwise import ON_BOOLS, combine
from jax_ops._codegen.graph import Node, Shape, Var
from jax_ops._codegen.ir import BOOL, Index, Value
from jax_ops._codegen.scope import UNROLLED, Rule, Scope

# A long sum is taken in blocks of this many terms, which keeps its rounding error small.
_BLOCK = 256
_SIDE_BY_SIDE = 8  # Elements of the result that share a loop, and so its loads.

Totals = list[Value] | None  # None before the first term.


def _identity(name: str, dtype: np.dtype) -> object:
    if name in ("min", "max"):
        if dtype.kind == "f":
            return np.inf if name == "min" else -np.inf
        return np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min
    return -1 if name == "and" else int(name == "mul")


@dataclass
class _Fold:
    """Folds `extents` for a group of the result's elements at once."""

    scope: Scope
    name: str
    dtype: np.dtype
    extents: Shape
    # The term for an element and a position among the extents, or the two factors of it.
    factors: Callable[[Position, Position], Sequence[Value]]
    cost: int
    lanes: int | None  # The extent that takes the lanes.
    group: Sequence[Position] = ()

    def identities(self) -> list[Value]:
        dtype = _dtypes.compute(self.dtype)
        return [self.scope.b.constant(_identity(self.name, dtype), dtype)] * len(self.group)

    def joined(self, totals: Totals, more: list[Value]) -> list[Value]:
        if totals is None:
            return more
        return [combine(self.scope.b, self.name, x, y) for x, y in zip(totals, more)]

    def over(self, totals: Totals, at: Position) -> list[Value]:
        """Adds the terms whose positions start with `at`."""
        b = self.scope.b
        if len(at) < len(self.extents):
            if prod(self.extents[len(at) :]) >= _BLOCK // 8:
                return self.joined(totals, self.span(None, at, 0, self.extents[len(at)]))
            return self.span(totals, at, 0, self.extents[len(at)])
        terms = [self.factors(element, at) for element in self.group]
        if totals and len(terms[0]) == 2 and totals[0].dtype.kind == "f":
            return [b.op("fma", *pair, total) for pair, total in zip(terms, totals)]
        return self.joined(totals, [combine(b, "mul", *t) if t[1:] else t[0] for t in terms])

    def span(self, totals: Totals, at: Position, start: Index, count: int) -> list[Value]:
        """The same, for `count` indices from `start` on along the next axis."""
        b, has_lanes = self.scope.b, self.lanes is not None and self.lanes >= len(at)
        each = prod(self.extents[len(at) + 1 :]) * self.cost * len(self.group)
        if count == 1:
            return self.over(totals, (*at, start))
        if not has_lanes and count * each <= UNROLLED:
            # In halves, where the group is too small to hide the latency of one long chain.
            half = count // 2
            first = self.span(totals, at, start, half)
            if len(self.group) >= 4 or count < 4:
                return self.span(first, at, start + half, count - half)
            return self.joined(first, self.span(None, at, start + half, count - half))

        along_lanes = self.lanes == len(at)
        longest = _BLOCK * _BLOCK if along_lanes else _BLOCK
        block = longest if count > 4 * longest else 4 if each <= 8 and not has_lanes else 1

        def step(index: Index, carried: list[Value]) -> list[Value]:
            if block == 1:
                return self.over(carried, (*at, start + index))
            return self.joined(carried, self.span(None, at, start + index * block, block))

        if along_lanes and block == 1:
            folds = [self.name] * len(self.group)
            return self.joined(totals, b.loop(count, self.identities(), step, folds=folds))
        totals, rest = b.loop(count // block, totals or self.identities(), step), count % block
        return self.span(totals, at, start + (count - rest), rest) if rest else totals


def _fold(
    scope: Scope,
    out: Var,
    name: str,
    extents: Shape,
    factors: Callable[[Position, Position], Sequence[Value]],
    cost: int,
    folds_rows: bool,
) -> Stored:
    """With `folds_rows`, the terms of a total are neighbours in memory, else the totals are."""
    target = scope.allocate(out.shape, out.dtype)
    lanes = scope.lanes_axis(extents)
    has_rows = scope.lanes_axis(out.shape) is not None and (lanes is None or not folds_rows)
    lanes = None if has_rows else lanes
    name = ON_BOOLS.get(name, name) if out.dtype == BOOL else name
    fold = _Fold(scope, name, out.dtype, extents, factors, cost, lanes)

    last = out.shape[-1] if out.shape and not has_rows and cost <= 8 else 1
    most = 4 if lanes is not None else _SIDE_BY_SIDE
    width = max(n for n in range(1, most + 1) if last % n == 0)

    def visit(position: Position) -> None:
        fold.group = [position]
        if width > 1:
            fold.group = [(*position[:-1], position[-1] * width + k) for k in range(width)]
        totals = fold.identities() if 0 in extents else fold.over(None, ())
        for element, total in zip(fold.group, totals):
            target.put(element, total)

    shape = (*out.shape[:-1], last // width) if width > 1 else out.shape
    work = UNROLLED if lanes is not None else max(width * prod(extents) * cost, 1)
    scope.each(shape, work, visit, vectors=has_rows)
    return target


def _placed(rank: int, *parts: tuple[Sequence[int], Position]) -> Position:
    indices = {axis: index for axes, position in parts for axis, index in zip(axes, position)}
    return tuple(indices[axis] for axis in range(rank))


def _row_axis(array: Array) -> int | None:
    """The axis along which its elements are neighbours."""
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    if isinstance(array, Stored):
        axes = [axis for axis in axes if array.strides[axis] == 1]
    return axes[-1] if axes else None


def reduce(scope: Scope, node: Node) -> Sequence[Array]:
    array, axes = scope[node.inputs[0]], sorted(node.params["axes"])
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]

    def factors(element: Position, at: Position) -> Sequence[Value]:
        return (array.at(_placed(len(array.shape), (kept, element), (axes, at))),)

    extents, name = tuple(array.shape[axis] for axis in axes), node.params["combine"]
    folds_rows = _row_axis(array) in axes
    return [_fold(scope, node.outputs[0], name, extents, factors, array.cost + 1, folds_rows)]


def dot(scope: Scope, node: Node) -> Sequence[Array]:
    (out,), contracted, batch = node.outputs, node.params["contracted"], node.params["batch"]
    extents = tuple(node.inputs[0].shape[axis] for axis in contracted[0])
    terms = out.size * prod(extents)
    arrays = [scope.cheap(var) if terms > var.size else scope[var] for var in node.inputs]
    free = [
        [axis for axis in range(len(array.shape)) if axis not in (*contracted[k], *batch[k])]
        for k, array in enumerate(arrays)
    ]
    firsts = (len(batch[0]), len(batch[0]) + len(free[0]))

    def factors(element: Position, at: Position) -> Sequence[Value]:
        def place(k: int) -> Position:
            parts = (batch[k], element), (free[k], element[firsts[k] :]), (contracted[k], at)
            return _placed(len(arrays[k].shape), *parts)

        return [array.at(place(k)) for k, array in enumerate(arrays)]

    # The result's rows come from the second operand, if that has any axis of its own.
    side = 1 if free[1] or (not free[0] and arrays[1].size > arrays[0].size) else 0
    folds_rows = _row_axis(arrays[side]) in contracted[side]
    cost = 1 + max(array.cost for array in arrays)
    return [_fold(scope, out, "add", extents, factors, cost, folds_rows)]


RULES: dict[str, Rule] = {"reduce": reduce, "dot": dot}
