"""Refuses to differentiate a recorded body whose choices follow the pattern of a solver."""

from __future__ import annotations

import numpy as np

from jax_ops._core.definition import Unavailable
from jax_ops._core.recorded.body import Body, Term

_SOLVER_STEPS = 3  # So many like steps in a row are taken for a loop.
_SIGN_STEPS = 8  # And so many steps of new lengths, which only signs steer, for a bisection.
_COARSE_TOLERANCE = 2.0**-5


def _is_tolerance(term: Term, may_be_input: bool = False, levels: int = 2) -> bool:
    """A small constant, as it is or in atol + rtol * |x|. A guard against 0 is smaller still."""
    if term.op == "const":
        return bool(1e-28 <= abs(np.frombuffer(term.detail)[0]) <= _COARSE_TOLERANCE)
    if term.op == "input":
        return may_be_input
    parts = term.args if levels and term.op in ("mul", "add", "max") else ()
    return any(_is_tolerance(part, may_be_input, levels - 1) for part in parts)


def _convergence_tests(body: Body) -> tuple[set[Term], set[Term]]:
    """The masks that compare a size with a tolerance, and all those that could stop a solver."""
    sizes: set[Term] = set()
    sure: set[Term] = set()
    possible: set[Term] = set()
    for term in body.terms.values():
        op, args = term.op, term.args
        is_size = op in ("abs", "hypot", "sqrt") or (op == "mul" and args[0] is args[1])
        if is_size or (op in ("add", "max", "div") and args[0] in sizes):
            sizes.add(term)
        elif op in ("lt", "le", "gt", "ge"):
            if any(a in sizes and _is_tolerance(b) for a, b in (args, args[::-1])):
                sure.add(term)
            # A test of the value itself, as it left the last choice, is no test of a residual.
            if any(
                a.op != "select" and _is_tolerance(b, a in sizes) for a, b in (args, args[::-1])
            ):
                possible.add(term)
        elif op in ("eq", "ne"):
            possible.add(term)
        elif op in ("not", "and", "or"):
            for tests in (sure, possible):
                if tests.intersection(args):
                    tests.add(term)
    return sure, possible


def _holds_when_converged(body: Body) -> bool:
    """Whether tests for convergence keep a value as it is, several times in a row."""
    sure, possible = _convergence_tests(body)
    guarded: set[Term] = set()
    depth: dict[Term, int] = {}
    for term in body.terms.values():
        depth[term] = max((depth[arg] for arg in term.args), default=0)
        if term.op != "select" or term.args[0] not in possible:
            continue
        mask, *sides = term.args
        guarded.add(term)
        if mask in sure:
            holds = any(side in guarded or side.detail == bytes(8) for side in sides)
        else:
            # The other side must be a further step, and not a mere replacement.
            holds = any(
                kept in guarded and step.args and depth[step] >= depth[kept]
                for kept, step in (sides, sides[::-1])
            )
        if holds:
            depth[term] = max(depth[term], depth[mask] + 1)
    return max(depth.values()) >= _SOLVER_STEPS


def _steps_by_signs(body: Body) -> bool:
    """Whether many tests each give a step only its direction, as in x -= sign(r) / 2^k."""

    def addends(term: Term) -> set[Term]:
        return set(term.args) if term.op in ("add", "sub", "neg") else {term}

    depth: dict[Term, int] = {}
    taken: set[frozenset[Term]] = set()
    for term in body.terms.values():
        depth[term] = max((depth[arg] for arg in term.args), default=0)
        signs = [arg for arg in term.args if arg.op == "sign"]
        if term.op == "copysign":
            test, step = term.args[1], {term.args[0]}
        elif term.op == "mul" and signs:
            test, step = signs[0], set(term.args) - {signs[0]}
        elif term.op == "select":
            test, a, b = term.args
            if a in addends(b) or b in addends(a):
                start = {a if a in addends(b) else b}
                step = addends(b if a in start else a) - start or start
            else:
                start = set(a.args[:1] if addends(a) == addends(b) else ())
                step = (addends(a) | addends(b)) - start
            if start.intersection(test.args):  # As in a range reduction.
                continue
        else:
            continue
        if not any(depth[part] for part in step) and frozenset(step) not in taken:
            taken.add(frozenset(step))
            depth[term] = max(depth[term], depth[test] + 1)
    return max(depth.values()) >= _SIGN_STEPS


def _bisects(body: Body) -> bool:
    """Whether tests choose which of two bounds moves to a point between them, several times."""

    def near(term: Term, levels: int = 4) -> set[Term]:
        return {term}.union(*(near(arg, levels - 1) for arg in term.args if levels))

    selects = [term.args for term in body.terms.values() if term.op == "select"]
    uppers = {(mask, middle): upper for mask, middle, upper in selects}
    steps = sum(
        {lower, uppers.get((mask, middle))} <= near(middle) - {middle}
        for mask, lower, middle in selects
        if lower.op == "select"
    )
    return steps >= _SOLVER_STEPS


def refuse_solvers(body: Body) -> None:
    """The steps of these reach the solution's value, but need not reach its derivative."""
    if _holds_when_converged(body) or _bisects(body) or _steps_by_signs(body):
        raise Unavailable(
            "its body is a solver that comparisons stop or steer, and the derivative of those "
            "steps is not that of the solution. Give it its exact rule, with jo::with_slopes"
        )


def require_plain_steps(text: str) -> None:
    """Raises Unavailable unless running the body on dual numbers gives its derivative."""
    if "\nmixed " in text:
        raise Unavailable("its body branches on any() or all(), which other elements decide")
    choices = sum(text.count(f"\n{op} ") for op in ("select", "sign", "copysign"))
    if choices >= _SOLVER_STEPS and "\nerror " not in text:
        refuse_solvers(Body(text))
