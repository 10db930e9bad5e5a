"""Runs a recorded body as JAX code, with derivatives of every order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._core.recorded.body import Body, Term
from jax_ops._core.recorded.operations import FUNCTIONS
from jax_ops._core.recorded.slopes import partials, sum_present
from jax_ops._core.recorded.solvers import refuse_solvers

_DTYPES = ("float32", "float64", "complex64", "complex128")


def _run(roots: Sequence[Term], leaves: dict[Term, jax.Array], zero: jax.Array) -> list[Any]:
    """Computes the roots, each with the shape, dtype and sharding of `zero`."""
    values: dict[Term, Any] = dict(leaves)
    for term in roots[0].body.needed_for(roots):
        if term.op == "const":
            with np.errstate(over="ignore"):
                values[term] = np.frombuffer(term.detail)[0].astype(zero.dtype)
        elif term.args:
            values[term] = FUNCTIONS[term.op](*(values[arg] for arg in term.args))
    return [_like(values[root], zero) for root in roots]


def _like(x: Any, zero: jax.Array) -> jax.Array:
    x = jnp.asarray(x, zero.dtype)
    # Unlike adding the zero, a select keeps the sign of -0.0.
    return x if jax.typeof(x) == jax.typeof(zero) else jnp.where(True, x, zero)


def _run_differentiably(
    roots: Sequence[Term], leaves: dict[Term, jax.Array], zero: jax.Array
) -> list[Any]:
    """As _run, with derivatives of every order taken on the body."""
    names = list(leaves)

    @jax.custom_jvp
    def run(arrays: list[jax.Array], zero: jax.Array) -> list[jax.Array]:
        return _run(roots, dict(zip(names, arrays)), zero)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        arrays, zero = primals
        refuse_solvers(roots[0].body)
        columns = [
            (partials(roots, leaf), tangent)
            for leaf, tangent in zip(names, tangents[0])
            if not isinstance(tangent, SymbolicZero)
        ]
        wanted = list(dict.fromkeys([*roots, *(p for ps, _ in columns for p in ps if p)]))
        values = dict(zip(wanted, _run_differentiably(wanted, dict(zip(names, arrays)), zero)))
        sums = [
            sum_present(*(values[p] * tangent for ps, tangent in columns if (p := ps[i])))
            for i in range(len(roots))
        ]
        nothing = SymbolicZero(jax.typeof(zero).to_tangent_aval())
        return [values[root] for root in roots], [nothing if s is None else s for s in sums]

    run.defjvp(jvp, symbolic_zeros=True)
    return run(list(leaves.values()), zero)


def _leaf_value(leaf: Term, inputs: Sequence[jax.Array], draws: Sequence[jax.Array]) -> jax.Array:
    if leaf.op == "draw":
        return lax.stop_gradient(draws[leaf.detail])
    if leaf.detail >= len(inputs):
        raise ValueError(f"The body reads input {leaf.detail}, but got {len(inputs)} inputs.")
    x = inputs[leaf.detail]
    if leaf.op == "input":
        if jnp.iscomplexobj(x):
            raise TypeError(f"The body was recorded for real inputs, but got {x.dtype}.")
        return x
    return jnp.real(x) if leaf.op == "real" else jnp.imag(x)


def evaluate(
    text: str,
    inputs: Sequence[jax.Array],
    draws: Sequence[jax.Array] = (),
    *,
    plain: bool = False,
) -> list[jax.Array]:
    """Runs a recorded body. Its outputs have the inputs' dtype and broadcast shape.

    `draws` holds one array for each of `draw_kinds(text)`. With `plain`, JAX sees bare primitives
    and applies its own rules, so that `jax.linear_transpose` works on a linear body.
    """
    body = Body(text)
    if len(draws) != len(body.draw_kinds):
        raise ValueError(f"The body makes {len(body.draw_kinds)} draws, but got {len(draws)}.")
    inputs, draws = [jnp.asarray(x) for x in inputs], [jnp.asarray(x) for x in draws]
    dtypes = sorted({x.dtype.name for x in inputs or draws})
    if len(dtypes) != 1 or dtypes[0] not in _DTYPES:
        raise TypeError(f"A body needs inputs of one dtype out of {_DTYPES}, but got {dtypes}.")
    dtype = np.dtype(dtypes[0])
    if dtype.kind != "c" and any(len(parts) == 2 for parts in body.outputs):
        raise TypeError(f"The body has a complex output, but its inputs are {dtype}.")
    roots = [part for parts in body.outputs for part in parts]
    if not roots:
        return []

    # Complex values are split and joined out here, so JAX's conventions for them apply unchanged.
    zero = sum_present(*(jnp.zeros_like(x, np.finfo(dtype).dtype) for x in (*inputs, *draws)))
    leaves = {
        term: _like(_leaf_value(term, inputs, draws), zero)
        for term in body.needed_for(roots)
        if not term.args and term.op != "const"
    }
    values = iter((_run if plain else _run_differentiably)(roots, leaves, zero))
    return [
        lax.complex(next(values), next(values)) if len(parts) == 2 else next(values).astype(dtype)
        for parts in body.outputs
    ]
