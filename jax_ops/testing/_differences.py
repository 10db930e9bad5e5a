"""Checks derivatives against finite differences, and against each other.

Along a random direction v, forward mode must give the central difference J v. For a random
cotangent c, reverse mode must give a g with g . v = c . J v. Complex numbers count as pairs of
reals, as in JAX. An element whose differences disagree among themselves lies near a kink or a jump,
and is left out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jax_ops._base import _dtypes
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.rules import JvpRule, TransposeRules, VjpRule
from jax_ops._schema import Array
from jax_ops.testing._case import KERNEL_ERRORS, Case, Fault, Skip, Values, compiled
from jax_ops.testing._compare import coarsest, largest, tolerance, widen

_DIRECTIONS = 3
# By the size of the coarsest float: its precision, the relative step, and the tolerance.
_SETTINGS = {8: (2.0**-52, 2.0**-17, 1e-5), 4: (2.0**-23, 2.0**-7, 1e-2)}


@dataclass(frozen=True)
class _Difference:
    """The slope of the results along one direction of the argument `k`."""

    k: int
    direction: np.ndarray
    slopes: Values
    errors: Values  # A bound for each element, which is infinite where it is left out.


@dataclass
class Smooth:
    """A function from float arrays to float arrays, at a point."""

    case: Case
    function: Callable[..., list[jax.Array]]
    point: Values
    inputs: list[str]
    outputs: list[str]
    # Forward mode's programs, by argument, which reverse mode is compared with.
    _pushed: dict[int, Callable[..., Values]] = field(default_factory=dict)

    @cached_property
    def run(self) -> Callable[..., Values]:
        return compiled(self.function)

    @cached_property
    def values(self) -> Values:
        return self.run(*self.point)

    @cached_property
    def differences(self) -> list[_Difference]:
        rng = np.random.default_rng(0)
        found = []
        for k in [k for k, x in enumerate(self.point) if x.size] * _DIRECTIONS:
            try:
                found.append(self._difference(k, _random(rng, self.point[k])))
            except KERNEL_ERRORS:
                continue  # The step left the op's domain.
        return found

    def _difference(self, k: int, direction: np.ndarray) -> _Difference:
        eps, relative, tol = _SETTINGS[coarsest(self.case).itemsize]
        x, slack = self.point[k], self.case.leeway.tolerance
        step = relative * min(largest(x) or 1, 1 + largest(x) / 16)

        def at(multiple: float) -> Values:
            moved = (x + multiple * step * direction).astype(x.dtype)
            return list(map(widen, self.run(*self.point[:k], moved, *self.point[k + 1 :])))

        slopes, errors = [], []
        with np.errstate(all="ignore"):
            for a, b, y, c, d in zip(*map(at, (-1, -0.5, 0, 0.5, 1))):
                fine, coarse = (c - b) / step, (d - a) / (2 * step)
                # Both are zero for a parabola. The second finds a kink right at the point.
                doubt = abs(fine - coarse) + abs(a - 4 * b + 6 * y - 4 * c + d) / step
                noise = max(eps, slack**2) * 8 * largest(y) / step
                slope = np.nan_to_num(fine, nan=0, posinf=0, neginf=0)
                allowed = tol * (abs(slope) + np.median(abs(slope)) if slope.size else 0) + noise
                slopes.append(slope)
                errors.append(np.where(doubt <= 4 * allowed, allowed + 2 * doubt, np.inf))
        return _Difference(
            k, direction, slopes, [e + slack * abs(s) for e, s in zip(errors, slopes)]
        )

    def _in_groups(self, make: Callable[[list[int]], Any], alone: bool) -> dict[int, Any]:
        """One program for all arguments. With `alone`, or if some have no derivative, one each."""
        everything = tuple(range(len(self.point)))
        groups = [everything] * (not alone) + [(k,) for k in everything]
        found: dict[int, Any] = {}
        reasons = []
        for group in dict.fromkeys(groups):
            try:
                if group[0] not in found:
                    found |= dict.fromkeys(group, make(list(group)))
            except NotImplementedError as error:
                reasons.append(str(error).split(". ")[0].partition(": ")[2])
        if not found:
            raise Skip(reasons[0])
        return found

    def _of(self, chosen: Sequence[int], point: Sequence[Any]) -> Callable[..., Any]:
        def partial(*xs: jax.Array) -> Arrays:
            given = dict(zip(chosen, xs))
            return self.function(*(given.get(k, x) for k, x in enumerate(point)))

        return partial

    def _tangents(self, k: int, direction: np.ndarray) -> Values:
        return [direction if i == k else np.zeros_like(x) for i, x in enumerate(self.point)]

    def forward(self, check: str, alone: bool = False) -> None:
        def make(chosen: list[int]) -> Callable[..., Values]:
            def push(point: Arrays, dots: Arrays) -> Arrays:
                xs, dxs = ([values[k] for k in chosen] for values in (point, dots))
                return jax.jvp(self._of(chosen, point), xs, dxs)[1]

            program = compiled(push)
            program(self.point, self.point)
            return lambda k, direction: program(self.point, self._tangents(k, direction))

        self._pushed = self._in_groups(make, alone)
        for d in self._usable(self._pushed):
            pushed = self._pushed[d.k](d.k, d.direction)
            for name, got, due, error in zip(self.outputs, pushed, d.slopes, d.errors):
                wrong = np.isfinite(error) & ~(abs(widen(got) - due) <= error)
                if wrong.any():
                    at = tuple(map(int, np.argwhere(wrong)[0]))
                    problem = (
                        f"along a direction of {self.inputs[d.k]}, {name}{list(at) if at else ''} "
                        f"has the tangent {got[at]:.6g}, but {due[at]:.6g} by finite differences"
                    )
                    raise Fault(check, problem)

    def reverse(self, check: str, alone: bool = False) -> None:
        def make(chosen: list[int]) -> Callable[..., np.ndarray]:
            def pull(point: Arrays, cotangents: Arrays) -> Arrays:
                return jax.vjp(self._of(chosen, point), *(point[k] for k in chosen))[1](cotangents)

            program = compiled(pull)
            program(self.point, self.values)
            return lambda k, cotangents: program(self.point, cotangents)[chosen.index(k)]

        pulled = self._in_groups(make, alone)
        rng, compared = np.random.default_rng(1), False
        for d in self._usable(pulled):
            masks = [np.isfinite(error) for error in d.errors]
            cotangents = [_random(rng, y) * mask for y, mask in zip(self.values, masks)]
            got, _ = _dot([pulled[d.k](d.k, cotangents)], [d.direction])
            if not np.isfinite(got) and not all(mask.all() for mask in masks):
                continue  # An infinite slope times a cotangent of zero.
            compared = True
            due, _ = _dot(cotangents, d.slopes)
            _, error = _dot(cotangents, [np.where(m, e, 0) for m, e in zip(masks, d.errors)])
            what = (
                f"along a direction of {self.inputs[d.k]}, its cotangent gives the slope {got:.6g}"
            )
            if not abs(got - due) <= 2 * error:
                raise Fault(check, f"{what}, but finite differences give {due:.6g}")
            if d.k in self._pushed:
                pushed = self._pushed[d.k](d.k, d.direction)
                due, scale = _dot(cotangents, [np.where(m, y, 0) for m, y in zip(masks, pushed)])
                if not abs(got - due) <= 10 * tolerance(self.case) * scale + error / 100:
                    raise Fault(check, f"{what}, but forward mode gives {due:.6g}")
        if not compared:
            raise Skip("the cotangents are not finite at this input, which lies on a kink")

    def _usable(self, programs: dict[int, Any]) -> Iterator[_Difference]:
        found = [d for d in self.differences if d.k in programs]
        if not any(np.isfinite(error).any() for d in found for error in d.errors):
            raise Skip("finite differences do not settle at this input")
        yield from found

    def gradient(self) -> "Smooth":
        """The cotangents of the inputs, as a function of the inputs and the outputs' cotangents."""
        rng, count = np.random.default_rng(2), len(self.point)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            return list(jax.vjp(self.function, *arrays[:count])[1](list(arrays[count:])))

        point = [*self.point, *(_random(rng, y) for y in self.values)]
        dxs, dys = ([f"d{name}" for name in names] for names in (self.inputs, self.outputs))
        return Smooth(self.case, function, point, [*self.inputs, *dys], dxs)

    def tangent(self) -> "Smooth":
        """The tangents of the outputs along one direction, as a function of the inputs."""
        rng = np.random.default_rng(4)
        direction = [_random(rng, x) for x in self.point]

        def function(*arrays: jax.Array) -> list[jax.Array]:
            return jax.jvp(self.function, list(arrays), direction)[1]

        return Smooth(self.case, function, self.point, self.inputs, [f"d{y}" for y in self.outputs])


def smooth_part(case: Case) -> Smooth:
    """The op as a function of its float arguments, to its float results."""

    def varies(spec: Array, dtype: np.dtype) -> bool:
        excused = (spec.whole or spec).name in case.leeway.nondifferentiable
        return _dtypes.is_inexact(dtype) and not spec.saved and not excused

    ins = [k for k, spec in enumerate(case.call.specs) if varies(spec, case.arrays[k].dtype)]
    outs = [j for j, result in enumerate(case.call.results) if varies(result.spec, result.dtype)]
    if not ins or not outs:
        raise Skip("it has no float argument, or no float result")
    if coarsest(case).itemsize < 4:
        raise Skip("finite differences need float32 or float64")

    def function(*floats: jax.Array) -> list[jax.Array]:
        given = dict(zip(ins, floats))
        values = case.function(*(given.get(k, x) for k, x in enumerate(case.arrays)))
        return [values[j] for j in outs]

    inputs, outputs = [case.call.specs[k].name for k in ins], [case.names[j] for j in outs]
    return Smooth(case, function, [case.arrays[k] for k in ins], inputs, outputs)


def first_order(smooth: Smooth, reverse: bool) -> None:
    op = smooth.case.op
    check, name, rule = (
        (smooth.reverse, "vjp", op.source(VjpRule))
        if reverse
        else (smooth.forward, "jvp", op.source(JvpRule))
    )
    check(name)
    # Such a rule has other branches for arguments that are left out.
    if rule and rule.symbolic_zeros and len(smooth.point) > 1:
        check(name, alone=True)


def second_order(smooth: Smooth, reverse: bool) -> None:
    """The rule of a rule, in the rule's own mode."""
    first = smooth.gradient() if reverse else smooth.tangent()
    try:
        first.values  # noqa: B018
    except NotImplementedError:
        raise Skip("it has no first derivative in some argument") from None
    (first.reverse if reverse else first.forward)("second order")


def transposes(smooth: Smooth) -> None:
    """For an op that is linear in x, c . f(x) = transposed(c) . x."""
    rules = smooth.case.op.source(TransposeRules)
    if not rules:
        raise Skip("it has no transpose rule")
    rng = np.random.default_rng(3)
    for name in rules.by_argument:
        chosen = [k for k, other in enumerate(smooth.inputs) if other == name]
        xs = [smooth.point[k] for k in chosen]

        def transposed(point: Arrays, cotangents: Arrays, chosen: list[int] = chosen) -> Arrays:
            linear = smooth._of(chosen, point)
            return jax.linear_transpose(linear, *(point[k] for k in chosen))(cotangents)

        program = compiled(transposed)
        for _ in range(_DIRECTIONS if chosen else 0):
            cotangents = [_random(rng, y) for y in smooth.values]
            got, scale = _dot(program(smooth.point, cotangents), xs)
            due, other_scale = _dot(cotangents, smooth.values)
            if not abs(got - due) <= 10 * tolerance(smooth.case) * (scale + other_scale):
                problem = (
                    f"the op's result times a cotangent is {due:.6g}, but {name} times what the "
                    f"rule returns is {got:.6g}. The rule is wrong, or the op not linear in {name}"
                )
                raise Fault("transpose", problem)


def _random(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """No element is near zero, so that none escapes the check."""
    real, imaginary = rng.uniform(0.5, 1, (2, *like.shape)) * rng.choice([-1, 1], (2, *like.shape))
    return np.asarray(real + 1j * imaginary if like.dtype.kind == "c" else real, like.dtype)


def _dot(left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> tuple[float, float]:
    """The real part of the sum of products, and the Euclidean norm of its terms."""
    with np.errstate(all="ignore"):
        terms = np.concatenate([(widen(a) * widen(b)).ravel() for a, b in zip(left, right)])
        return float(terms.real.sum()), float(np.linalg.norm(terms))
