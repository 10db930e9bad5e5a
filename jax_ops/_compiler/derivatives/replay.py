"""Replays a jaxpr in the form that suits a derivative. JAX then differentiates that.

For reverse mode a while loop gets the rule of reversible.py. A scan keeps, for each step, its state
and what was dear to compute, and computes the rest again. Where even that would not fit in a cache
it is cut into chunks, of which only the first states are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt, prod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxprs_in_params

from jax_ops._base import _dtypes, _jax, control_flow, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import thresholds
from jax_ops._compiler.derivatives.reversible import is_reversible, reversible
from jax_ops._compiler.flatten.primitives import NO_FACTS, PRIMITIVES, facts_of
from jax_ops._compiler.operations import COMPARISONS

Arrays = Sequence[Array]
Scanned = tuple[list[Array], list[Array]]  # The last state, and the stacked results.

# JAX would differentiate these as trees of strided slices, and a scan is several times faster.
_AS_SCANS = ("cumprod", "cumlogsumexp")


def _is_kept(primitive: Primitive, *avals: _jax.Aval, **params: object) -> bool:
    """A checkpoint policy. What indexing reads is kept, so that the whole array need not be."""
    if primitive.name == "dot_general":
        axes = params["dimension_numbers"][0][0]  # type: ignore[index]
        return prod(avals[0].shape[axis] for axis in axes) >= thresholds.KEPT_SUM
    if primitive.name.startswith("reduce_") and "axes" in params:
        return prod(avals[0].shape[axis] for axis in params["axes"]) >= thresholds.KEPT_SUM  # type: ignore[attr-defined]
    facts = PRIMITIVES.get(primitive.name, NO_FACTS)
    # Keeping would round a half type that the forward pass used in float32.
    return facts.is_dear and not (facts.is_elementwise and avals[0].dtype in _dtypes.HALVES)


def _is_kept_or_compares(primitive: Primitive, *avals: _jax.Aval, **params: object) -> bool:
    """For a step that chooses elements. Computed again, an array may round otherwise, and none of
    it would then equal the maximum that was kept."""
    compares = primitive.name in COMPARISONS and jnp.issubdtype(avals[0].dtype, jnp.inexact)
    return compares or _is_kept(primitive, *avals, **params)


def _kept_size(jaxpr: _jax.Jaxpr) -> int:
    size = 0
    for equation in jaxprs.unpack(jaxpr)[0].eqns:
        params = equation.params
        if _is_kept(equation.primitive, *(var.aval for var in equation.invars), **params):
            size += sum(var.aval.size for var in equation.outvars)
        elif equation.primitive.name == "scan":
            state = equation.outvars[: jaxprs.scan_counts(params)[1]]
            size += params["length"] * (
                sum(v.aval.size for v in state) + _kept_size(params["jaxpr"])
            )
        elif equation.primitive.name != "while":
            size += sum(map(_kept_size, jaxprs_in_params(params)))
    return size


def _has_loop(equation: Equation) -> bool:
    return any(e.primitive.name in ("scan", "while", *_AS_SCANS) for e in jaxprs.nested(equation))


@dataclass(frozen=True)
class Replay:
    reverse: bool
    max_steps: int | None = None
    refuses_while: bool = False  # In reverse mode, as jax.jit does.
    opens_rules: bool = (
        False  # Whether to look for while loops in custom_jvp rules, which takes time.
    )

    def __call__(self, closed: _jax.Jaxpr, *operands: Array) -> list[Array]:
        return list(map(jnp.asarray, jaxprs.walk(closed, operands, self._equation)))

    def _equation(self, equation: Equation, xs: list[Array]) -> Arrays:
        name, params = equation.primitive.name, equation.params
        has_rules = self.opens_rules and any(
            e.primitive.name == "custom_jvp_call" for e in jaxprs.nested(equation)
        )
        if not has_rules and not _has_loop(equation):
            return jaxprs.bind(equation, xs)
        xs = [jnp.asarray(x) for x in xs]
        if name in ("jit", "closed_call") or (
            name == "custom_vjp_call" and is_reversible(params["call_jaxpr"])
        ):
            return self(jaxprs.body_of(params), *xs)
        if name == "remat2":
            body = partial(self, params["jaxpr"])
            return jax.checkpoint(body, prevent_cse=False, policy=params["policy"])(*xs)
        if name == "cond" and not params.get("branches_platforms"):
            return lax.switch(xs[0], [partial(self, body) for body in params["branches"]], *xs[1:])
        if name in _AS_SCANS and (compound := facts_of(equation).compound):
            return [compound(*xs, **params)]
        if name == "custom_jvp_call" and has_rules:
            return self._with_rule(equation, xs)
        if name == "while":
            return self._while(equation, xs)
        return self._scan(equation, xs) if name == "scan" else jaxprs.bind(equation, xs)

    def _with_rule(self, equation: Equation, xs: list[Array]) -> Arrays:
        """JAX transposes a rule, and cannot if its tangents pass through a while loop."""
        smooth = [
            k
            for k, x in enumerate(xs)
            if k >= equation.params["num_consts"] and jnp.issubdtype(x.dtype, jnp.inexact)
        ]

        def run(xs: Arrays, chosen: Arrays) -> Arrays:
            given = dict(zip(smooth, chosen))
            return list(jaxprs.bind(equation, [given.get(k, x) for k, x in enumerate(xs)]))

        def push(xs: Arrays, tangents: Arrays) -> Arrays:
            dots = jax.jvp(partial(run, xs), ([xs[k] for k in smooth],), (list(tangents),))[1]
            return [dot for dot in dots if dot.dtype != jax.dtypes.float0]

        pushing = jax.make_jaxpr(push)(xs, [xs[k] for k in smooth])
        if not _loops_over(pushing, [False] * len(xs) + [True] * len(smooth)):
            return jaxprs.bind(equation, xs)

        def backward(xs: Arrays, cotangents: Arrays) -> tuple[list[Array | None]]:
            pull = jax.vjp(
                lambda *dots: replace(self, opens_rules=False)(pushing, *xs, *dots),
                *(jnp.zeros_like(xs[k]) for k in smooth),
            )[1]
            pulled = dict(
                zip(smooth, pull([y for y in cotangents if y.dtype != jax.dtypes.float0]))
            )
            return (list(map(pulled.get, range(len(xs)))),)

        function = jax.custom_vjp(lambda xs: run(xs, []))
        function.defvjp(lambda xs: (run(xs, []), xs), backward)
        return function(xs)

    def _while(self, equation: Equation, xs: list[Array]) -> Arrays:
        params = equation.params
        test, body = control_flow.on_all_operands(
            params, partial(self, params["cond_jaxpr"]), partial(self, params["body_jaxpr"])
        )
        count = params["cond_nconsts"] + params["body_nconsts"]
        if self.reverse:
            return reversible(test, body, self.max_steps, self.refuses_while)(
                xs[:count], xs[count:]
            )
        return control_flow.repeat(test, body, xs[:count], xs[count:])

    def _scan(self, equation: Equation, operands: list[Array]) -> Arrays:
        params, (constants, carried) = equation.params, jaxprs.scan_counts(equation.params)
        state, xs = operands[constants : constants + carried], operands[constants + carried :]
        length, reverse = params["length"], params["reverse"]

        def step(state: list[Array], rows: list[Array]) -> Scanned:
            results = self(params["jaxpr"], *operands[:constants], *state, *rows)
            return results[:carried], results[carried:]

        # A policy does not reach through an inner scan's checkpoint, so that would run again whole.
        body = step
        if self.reverse and not jaxprs.has_primitive(params["jaxpr"], "scan"):
            chooses = any(facts_of(each).chooses for each in _jax.equations(params["jaxpr"]))
            policy = _is_kept_or_compares if chooses else _is_kept
            body = jax.checkpoint(step, prevent_cse=False, policy=policy)

        def scan(state: list[Array], xs: list[Array], length: int) -> Scanned:
            return lax.scan(body, state, xs, length, reverse, params["unroll"])

        each = sum(x.size for x in state) + _kept_size(params["jaxpr"])
        if self.reverse and length * each > thresholds.KEPT_BY_A_SCAN and length >= 9:
            state, ys = _in_chunks(scan, state, xs, length, reverse)
        else:
            state, ys = scan(state, xs, length)
        return [*state, *ys]


def _loops_over(jaxpr: _jax.Jaxpr, chosen: Sequence[bool]) -> bool:
    """Whether what depends on these arguments enters a while loop."""
    found = False

    def visit(equation: Equation, xs: list[bool]) -> Sequence[bool]:
        nonlocal found
        if (body := jaxprs.inlined_body(equation.primitive.name, equation.params)) is not None:
            return jaxprs.walk(body, xs, visit, lambda *_: False)
        is_opaque = equation.primitive.name.startswith("custom_")  # It has a rule of its own.
        found |= (
            any(xs)
            and not is_opaque
            and any(e.primitive.name == "while" for e in jaxprs.nested(equation))
        )
        return [any(xs)] * len(equation.outvars)

    jaxprs.walk(jaxpr, chosen, visit, lambda *_: False)
    return found


def _in_chunks(
    scan: Callable[[list[Array], list[Array], int], Scanned],
    state: list[Array],
    xs: list[Array],
    length: int,
    reverse: bool,
) -> Scanned:
    # A size that leaves no remainder saves a second copy of the body.
    root = isqrt(length)
    size = next((n for n in range(root, 2 * root) if length % n == 0), root)
    count, rest = divmod(length, size)
    cut = rest if reverse else length - rest
    main, tail = (slice(cut, None), slice(cut)) if reverse else (slice(cut), slice(cut, None))

    chunk = jax.checkpoint(lambda state, xs: scan(state, xs, size), prevent_cse=False)
    chunks = [x[main].reshape(count, size, *x.shape[1:]) for x in xs]
    state, ys = lax.scan(chunk, state, chunks, count, reverse)
    ys = [y.reshape(count * size, *y.shape[2:]) for y in ys]
    if rest:
        state, last = scan(state, [x[tail] for x in xs], rest)
        ys = [jnp.concatenate([z, y] if reverse else [y, z]) for y, z in zip(ys, last)]
    return state, ys
