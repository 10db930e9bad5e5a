"""A primitive that computes one function and has the derivative of another.

`jax.custom_jvp` would not do. Under `grad(vmap(f))` it differentiates first and batches the result,
and JAX can neither batch the JVP of a custom_vjp nor transpose a batched JVP of a cond. This
primitive batches both functions, so transforms reach each in the order in which the user gave them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from jax_ops._base import _jax

Body = Callable[..., list[Any]]
Flags = tuple[bool, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Borrower:
    function: Body
    # From which arguments are differentiated to the function to differentiate, and whether the
    # value that comes with its derivative is the one to return.
    source: Callable[[Flags], tuple[Body, bool]]
    # From some of the arguments to the results that they may reach.
    reach: Callable[[Flags], Flags]
    name: str

    def __call__(self, *arrays: Any) -> list[Any]:
        jaxpr = jax.make_jaxpr(lambda *xs: self.function(*xs))(*arrays)
        return _borrow.bind(*arrays, jaxpr=jaxpr, borrower=self)

    def __repr__(self) -> str:
        return self.name


def has_rule(function: Body, avals: Sequence[Any], active: Flags) -> bool:
    def inexact(*arrays: Any) -> list[Any]:
        return [y for y in function(*arrays) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def pull_back(*arrays: Any) -> Any:
        results, backward = jax.vjp(*_restricted(inexact, arrays, active))
        return backward(results)

    try:
        jax.make_jaxpr(pull_back)(*avals)
    except (NotImplementedError, ValueError):  # The second is what callbacks and ffi_call raise.
        return False
    return True


def _restricted(function: Body, arrays: Sequence[Any], active: Flags) -> tuple[Body, Any]:
    """A function of the active arrays alone, and its argument, which has None for the others."""

    def partly(chosen: Sequence[Any]) -> list[Any]:
        return function(*(y if on else x for x, y, on in zip(arrays, chosen, active)))

    return partly, [x if on else None for x, on in zip(arrays, active)]


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, borrower: Borrower) -> Any:
    active = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    source, gives_value = borrower.source(active)
    partly, chosen = _restricted(source, arrays, active)
    given = [tangent if on else None for tangent, on in zip(tangents, active)]
    results, changes = jax.jvp(partly, (chosen,), (given,))
    if not gives_value:
        results = _borrow.bind(*arrays, jaxpr=jaxpr, borrower=borrower)
    return results, [
        dy if reached and dy.dtype != jax.float0 else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, dy, reached in zip(results, changes, borrower.reach(active))
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, jaxpr: Any, borrower: Borrower) -> Any:
    linear = tuple(map(ad.is_undefined_primal, arrays))
    origin = [_jax.zeros(x.aval) if on else x for x, on in zip(arrays, linear)]
    _, pull_back = jax.vjp(*_restricted(borrower.source(linear)[0], origin, linear))
    return pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])[0]


def _batch(axis: Any, arrays: Sequence[Any], dims: Any, *, jaxpr: Any, borrower: Borrower) -> Any:
    reached = borrower.reach(tuple(dim is not None for dim in dims))
    kept = [on or axis.size == 0 for on in reached]

    def batched(function: Body) -> Body:
        mapped = jax.vmap(function, tuple(dims), spmd_axis_name=axis.spmd_name)
        return lambda *xs: [y if on else y[0] for y, on in zip(mapped(*xs), kept)]

    def source(active: Flags) -> tuple[Body, bool]:
        function, gives_value = borrower.source(active)
        return batched(function), gives_value

    results = Borrower(batched(borrower.function), source, borrower.reach, borrower.name)(*arrays)
    return results, [0 if on else None for on in kept]


def _run(*arrays: Any, jaxpr: Any, borrower: Borrower) -> list[Any]:
    return jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)


_borrow = _jax.new_primitive("optimized", lambda *_, jaxpr, borrower: jaxpr.out_avals)
mlir.register_lowering(_borrow, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_borrow] = _jvp
ad.primitive_transposes[_borrow] = _transpose
_jax.def_batching(_borrow, _batch)
