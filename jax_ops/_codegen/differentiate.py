"""Replays a jaxpr in the form that suits a derivative. JAX then differentiates that.

For reverse mode a while loop gets the rule of loops.py. A scan keeps, for each step, its state and
what was dear to compute, and computes the rest again. Where even that would not fit in a cache it
is cut into chunks, of which only the first states are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isqrt, prod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxprs_in_params

from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._codegen import compounds, loops
from jax_ops._codegen.operations import COMPARISONS

Arrays = Sequence[Array]
Scanned = tuple[list[Array], list[Array]]  # The last state, and the stacked results.

_MOST_KEPT = 2**16  # Elements that one scan keeps for one item, before it is cut.
_LONG = 8  # Terms of a sum that is dearer to repeat than to keep.
_NAMES = """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cholesky cos cosh
    digamma dynamic_slice erf erf_inv erfc exp exp2 expm1 gather igamma igammac lgamma log log1p
    log2 logistic lu polygamma pow random_bits random_gamma rsqrt sin sinh sort tan tanh zeta"""
_DEAR = frozenset(_NAMES.split())
# JAX would differentiate these as trees of strided slices, and a scan is several times faster.
_AS_SCANS = ("cumprod", "cumlogsumexp")
# These, or their derivatives, keep an element of their operand.
_CHOOSING = {
    "dynamic_slice",
    "gather",
    "reduce_max",
    "reduce_min",
    "scatter-max",
    "scatter-min",
    "sort",
}


def _is_kept(primitive: Primitive, *avals: _jax.Aval, **params: object) -> bool:
    """A checkpoint policy. What indexing reads is kept, so that the whole array need not be."""
    if primitive.name == "dot_general":
        axes = params["dimension_numbers"][0][0]  # type: ignore[index]
        return prod(avals[0].shape[axis] for axis in axes) >= _LONG
    if primitive.name.startswith("reduce_") and "axes" in params:
        return prod(avals[0].shape[axis] for axis in params["axes"]) >= _LONG  # type: ignore[attr-defined]
    return primitive.name in _DEAR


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
    inner = (e for body in jaxprs_in_params(equation.params) for e in _jax.equations(body))
    return any(e.primitive.name in ("scan", "while", *_AS_SCANS) for e in (equation, *inner))


@dataclass(frozen=True)
class Replay:
    reverse: bool
    max_steps: int | None = None

    def __call__(self, closed: _jax.Jaxpr, *operands: Array) -> list[Array]:
        jaxpr, consts = jaxprs.unpack(closed)
        arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

        def read(atom: _jax.Aval) -> Array:
            return atom.val if jaxprs.is_literal(atom) else arrays[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
        return [jnp.asarray(read(atom)) for atom in jaxpr.outvars]

    def _equation(self, equation: Equation, xs: list[Array]) -> Arrays:
        name, params = equation.primitive.name, equation.params
        if not _has_loop(equation):
            return jaxprs.bind(equation, xs)
        xs = [jnp.asarray(x) for x in xs]
        if name in ("jit", "closed_call"):
            return self(params["jaxpr" if name == "jit" else "call_jaxpr"], *xs)
        if name == "custom_vjp_call" and loops.is_reversible(params["call_jaxpr"]):
            return self(params["call_jaxpr"], *xs)
        if name == "remat2":
            body = partial(self, params["jaxpr"])
            return jax.checkpoint(body, prevent_cse=False, policy=params["policy"])(*xs)
        if name == "cond" and not params.get("branches_platforms"):
            return lax.switch(xs[0], [partial(self, body) for body in params["branches"]], *xs[1:])
        if name in _AS_SCANS:
            return [compounds.COMPOUNDS[name](*xs, **params)]
        if name == "while":
            return self._while(equation, xs)
        return self._scan(equation, xs) if name == "scan" else jaxprs.bind(equation, xs)

    def _while(self, equation: Equation, xs: list[Array]) -> Arrays:
        params = equation.params
        test, body = loops.functions_of(
            params, partial(self, params["cond_jaxpr"]), partial(self, params["body_jaxpr"])
        )
        count = params["cond_nconsts"] + params["body_nconsts"]
        if self.reverse:
            return loops.reversible(test, body, self.max_steps)(xs[:count], xs[count:])
        return loops.run(test, body, xs[:count], xs[count:])

    def _scan(self, equation: Equation, operands: list[Array]) -> Arrays:
        params, (constants, carried) = equation.params, jaxprs.scan_counts(equation.params)
        state, xs = operands[constants : constants + carried], operands[constants + carried :]
        length, reverse = params["length"], params["reverse"]

        def step(state: list[Array], rows: list[Array]) -> Scanned:
            results = self(params["jaxpr"], *operands[:constants], *state, *rows)
            return results[:carried], results[carried:]

        # A policy does not reach through an inner scan's checkpoint, so that would run again whole.
        body, names = step, {e.primitive.name for e in _jax.equations(params["jaxpr"])}
        if self.reverse and "scan" not in names:
            policy = _is_kept if names.isdisjoint(_CHOOSING) else _is_kept_or_compares
            body = jax.checkpoint(step, prevent_cse=False, policy=policy)

        def scan(state: list[Array], xs: list[Array], length: int) -> Scanned:
            return lax.scan(body, state, xs, length, reverse, params["unroll"])

        each = sum(x.size for x in state) + _kept_size(params["jaxpr"])
        if self.reverse and length * each > _MOST_KEPT and length >= 9:
            state, ys = _in_chunks(scan, state, xs, length, reverse)
        else:
            state, ys = scan(state, xs, length)
        return [*state, *ys]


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
