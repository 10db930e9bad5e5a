"""Estimates how long XLA takes for a jaxpr under vmap, as a cost.

XLA fuses elementwise work into its reader. What is left is a list of *thunks*, each of which is
dispatched by itself and passes its result through memory.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from math import prod
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.primitives import facts_of
from jax_ops._compiler.rewrite.costs import cache_penalty
from jax_ops._compiler.target import Target

# For one of our ops, its time on so many times its own items. None for any other equation.
OwnTime = Callable[[Equation, int], float | None]


@dataclass
class Time:
    work: float = 0
    thunks: float = 0
    # The bytes that thunks move. XLA compiles a loop that moves very few as one function.
    traffic: float = 0

    def add(self, other: "Time", times: float = 1) -> None:
        self.work += times * other.work
        self.thunks += times * other.thunks
        self.traffic += other.traffic


def xla_time(
    jaxpr: _jax.Jaxpr, mapped: Sequence[bool], items: int, target: Target, own: OwnTime
) -> float:
    free = set(map(id, _in_place(jaxpr, items)))
    found = _Estimator(items, target, own).body(jaxpr, mapped, free)
    return found.work + found.thunks * target.dispatch


def copy_time(jaxpr: _jax.Jaxpr, items: int, target: Target) -> float:
    """What a kernel takes to copy the arguments that XLA would update in place."""
    estimator = _Estimator(items, target, lambda *_: None)
    return sum(estimator.stored(y.aval, True).work for y in _in_place(jaxpr, items))


def _in_place(jaxpr: _jax.Jaxpr, items: int) -> list[Any]:
    """The results that cost no pass over memory if their argument is donated, or a loop's state."""
    inner = jaxprs.unpack(jaxpr)[0]
    given = set(map(id, inner.invars))
    updated = set[int]()
    for each in inner.eqns:
        if is_small_update(each, items) and id(each.invars[0]) in given | updated:
            updated.add(id(each.outvars[0]))
    return [y for y in inner.outvars if id(y) in updated]


def _is_update(name: str) -> bool:
    return name.startswith("scatter") or name == "dynamic_update_slice"


def is_small_update(equation: Equation, items: int = 1) -> bool:
    """Whether it changes a small part of a large array, which a kernel would first copy whole."""
    if not _is_update(equation.primitive.name):
        return False
    whole, *parts = (x.aval.size for x in equation.invars)
    return whole * items >= thresholds.LARGE_TO_COPY and 8 * max(parts) <= whole


def product_sizes(equation: Equation) -> tuple[int, int, int, int]:
    """Of a dot_general: the batch, the rows, the columns and the terms of each sum."""
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    left, right = (x.aval for x in equation.invars)
    count, terms = (prod(left.shape[axis] for axis in axes) for axes in (batch, summed))
    return count, left.size // max(count * terms, 1), right.size // max(count * terms, 1), terms


def _width(aval: _jax.Aval) -> int:
    return max(getattr(getattr(aval, "dtype", None), "itemsize", 4), 1)


class _Estimator:
    def __init__(self, items: int, target: Target, own: OwnTime) -> None:
        self._items, self._target, self._own = items, target, own
        self._known: dict[tuple[int, tuple[bool, ...]], tuple[Time, list[bool]]] = {}

    def body(self, jaxpr: _jax.Jaxpr, mapped: Sequence[bool], free: Set[int] = frozenset()) -> Time:
        """With a thunk for each result, but for those whose ids are `free`."""
        time, inner = Time(), jaxprs.unpack(jaxpr)[0]
        inside, results = self._inlined(jaxpr, mapped)
        time.add(inside)
        given = {*map(id, inner.invars), *free}
        for y, is_mapped in zip(inner.outvars, results):
            if id(y) not in given:
                time.add(self.stored(y.aval, is_mapped), thresholds.XLA_RESULT_SHARE)
        return time

    def _inlined(self, jaxpr: _jax.Jaxpr, mapped: Sequence[bool]) -> tuple[Time, list[bool]]:
        if (key := (id(jaxpr), tuple(mapped))) not in self._known:
            time = Time()
            uses = Counter(id(x) for each in jaxprs.unpack(jaxpr)[0].eqns for x in each.invars)

            def visit(equation: Equation, xs: list[bool]) -> Sequence[bool]:
                if facts_of(equation).is_call:
                    inner, ys = self._inlined(jaxprs.body_of(equation.params), xs)
                    time.add(inner)
                    return ys
                time.add(
                    self._equation(equation, xs, any(uses[id(y)] > 1 for y in equation.outvars))
                )
                return [any(xs)] * len(equation.outvars)

            self._known[key] = time, jaxprs.walk(jaxpr, mapped, visit, lambda *_: False)
        return self._known[key]

    def _shared(self, work: float) -> float:
        if self._target.is_gpu:
            return work / self._target.threads
        return work / min(self._target.threads, max(work // thresholds.XLA_WORTH_A_THREAD, 1))

    def stored(self, aval: _jax.Aval, is_mapped: bool) -> Time:
        size = getattr(aval, "size", 0) * _width(aval) * (self._items if is_mapped else 1)
        each = 2 + 2 * cache_penalty(2 * size, self._target)
        return Time(self._shared(each * size / self._target.vector_bytes), size > 0, 3 * size)

    def _equation(self, equation: Equation, xs: list[bool], is_reused: bool) -> Time:
        name, items = equation.primitive.name, self._items if any(xs) else 1
        if (own := self._own(equation, items)) is not None:
            return Time(own, 0, float("inf"))
        if name in ("scan", "while", "cond"):
            return self._control(equation, xs)
        facts, time = facts_of(equation), Time()
        if not facts.params and (inner := list(jaxprs_in_params(equation.params))):
            if name == "custom_linear_solve":
                inner = [equation.params["jaxprs"].solve]
            for body in inner[:1]:
                time.add(self.body(body, [any(xs)] * len(jaxprs.unpack(body)[0].invars)))
            return time
        avals = [x.aval for x in (*equation.invars, *equation.outvars) if hasattr(x.aval, "shape")]
        if not avals or (name == "reduce_sum" and avals[0].size == avals[1].size):
            return time
        moved = avals[-1:] if name in ("gather", "dynamic_slice") else avals
        if _is_update(name):
            moved = avals[1:-1]
        largest = max(moved, key=lambda aval: aval.size)
        lanes = max(self._target.vector_bytes // _width(largest), 1)
        if name == "dot_general":
            time.work = self._product(equation, xs, lanes)
        elif name == "conv_general_dilated":
            outputs = avals[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
            time.work = self._shared(
                2 * items * avals[-1].size * avals[1].size / max(outputs, 1) / lanes
            )
        elif facts.in_xla == "library":
            side = max(avals[0].shape[-2:], default=1)
            speed = min(max(side / thresholds.LAPACK_RAMP, 1 / 2), lanes / 2)
            count = avals[0].size / max(prod(avals[0].shape[-2:]), 1)
            each = thresholds.LAPACK_CALL + facts.picks_signs * thresholds.LAPACK_SPECTRUM * min(
                side, 8
            )
            time.work = items * (count * each + facts.cost * largest.size * side / 2 / speed)
            if self._target.is_gpu:  # Its libraries give each matrix a block.
                time.work /= min(items * count, self._target.processors) or 1
            time.traffic = float("inf")
        else:
            last = next((n for n in reversed(largest.shape) if n > 1), items)
            speed = (
                1
                if facts.in_xla == "scalar"
                else lanes
                if last >= lanes
                else thresholds.XLA_SHORT_ROW_LANES
            )
            time.work = self._shared(
                items * largest.size * facts.cost * thresholds.XLA_LOOPS / speed
            )
        if (facts.in_xla != "fused" and not facts.is_elementwise) or (is_reused and facts.cost > 0):
            for y in equation.outvars[:1]:
                written = largest if len(moved) < len(avals) else y.aval
                time.add(
                    self.stored(written, any(xs)),
                    1
                    if facts.cost > 1 or not facts.is_elementwise
                    else thresholds.XLA_REUSED_SHARE,
                )
        return time

    def _product(self, equation: Equation, xs: list[bool], lanes: int) -> float:
        count, rows, columns, terms = product_sizes(equation)
        if all(xs):
            count *= self._items
        elif any(xs):
            rows, columns = (
                (rows * self._items, columns) if xs[0] else (rows, columns * self._items)
            )
        narrow = min(rows, columns, terms)
        if (
            sorted((rows, columns, terms))[1] < thresholds.SHORTEST_ROW
            and max(columns, terms) < lanes
        ):
            return self._shared(count * rows * columns * terms * thresholds.XLA_SMALL_PRODUCT)
        each = thresholds.XLA_PRODUCT + thresholds.XLA_THIN_PRODUCT / max(narrow, 1)
        return self._shared(
            count * (rows * columns * terms * each / lanes + thresholds.XLA_PRODUCT_CALL)
        )

    def _control(self, equation: Equation, xs: list[bool]) -> Time:
        name, params, time = equation.primitive.name, equation.params, Time()
        if name == "cond":
            # Under vmap every branch runs.
            for branch in params["branches"]:
                time.add(self.body(branch, xs[1:]), 1 if xs[0] else 1 / len(params["branches"]))
            return time
        constants = jaxprs.scan_counts(params)[0] if name == "scan" else params["body_nconsts"]
        given = xs if name == "scan" else xs[params["cond_nconsts"] :]
        mapped = [*given[:constants], *[any(xs)] * (len(given) - constants)]
        step = Time(thunks=thresholds.XLA_LOOP_THUNKS)
        body = params["jaxpr" if name == "scan" else "body_jaxpr"]
        step.add(self.body(body, mapped))
        steps = params["length"] if name == "scan" else thresholds.ASSUMED_STEPS
        if name == "while":
            test = params["cond_jaxpr"]
            step.add(self.body(test, [any(xs)] * len(test.in_avals)))
            step.work *= thresholds.XLA_SLOWEST_ITEM if any(xs) and self._items > 1 else 1
        most = thresholds.XLA_UNROLLED if _jax.compiles_more_loops() else thresholds.XLA_SMALL_LOOP
        if step.traffic < most and not self._target.is_gpu:
            # Its step is straight code. That of a loop inside it has been counted so already.
            is_innermost = not jaxprs.has_primitive(body, "scan", "while")
            work = step.work / (thresholds.XLA_LOOPS if is_innermost else 1)
            return Time(steps * work, 1, step.traffic)
        time.add(step, steps)
        return time
