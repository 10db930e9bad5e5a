"""The compiler's own JAX primitives, for what JAX's cannot say."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_ops._base import _jax

Arrays = Sequence[Array]


def _on_integers(name: str, plain: Callable[..., Arrays], types: Callable[..., Any]) -> Any:
    """A primitive on integers of one shape, which also runs outside a kernel."""
    primitive = _jax.new_primitive(name, types)
    _jax.lower_as(primitive, lambda _platform, _devices, *xs, **params: plain(*xs, **params))

    def batch(axis: _jax.Axis, xs: Arrays, dims: Sequence[int | None], **params: object) -> Any:
        arrays = [jnp.moveaxis(x, dim, 0) for x, dim in zip(xs, dims) if dim is not None]
        return primitive.bind(*arrays, **params), [0]

    def jvp(xs: Arrays, _: Arrays, **params: object) -> tuple[Arrays, list[ad.Zero]]:
        results = primitive.bind(*xs, **params)
        return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]

    _jax.def_batching(primitive, batch)
    ad.primitive_jvps[primitive] = jvp
    return primitive


def _checked(holds: Array, value: Array, *, message: str | None) -> Arrays:
    def check(holds: np.ndarray, value: np.ndarray) -> np.ndarray:
        if not np.all(holds):
            raise ValueError(message)
        return value

    if message is None:
        return [value]
    return [jax.pure_callback(check, value, holds, value, vmap_method="broadcast_all")]


# Any number at least as large as its operand. In a kernel it is the largest that an item of the
# vector has, so that all of them can count down together.
largest_p = _on_integers("jax_ops_largest", lambda count: [count], lambda count: [count])
# Passes its other operands on if the first is true, and else fails with `message`, if there is one.
check_p = _on_integers("jax_ops_check", _checked, lambda _, *values, message: values)


def _batch_anywhere(_: _jax.Axis, xs: Arrays, dims: Sequence[int]) -> tuple[Arrays, list[None]]:
    return anywhere_p.bind(xs[0].any(dims[0])), [None]


# True if its operand is, and under vmap if it is for any item. A cond on it stays a branch there.
anywhere_p = _on_integers("jax_ops_anywhere", lambda flag: [flag], lambda flag: [flag])
_jax.def_batching(anywhere_p, _batch_anywhere)


def _map_types(
    *_: _jax.Aval, jaxpr: _jax.Jaxpr, length: int, mapped: Sequence[bool], summed: Sequence[bool]
) -> list[_jax.Aval]:
    pairs = zip(jaxpr.out_avals, summed)
    return [
        jax.core.ShapedArray(y.shape if adds else (length, *y.shape), y.dtype) for y, adds in pairs
    ]


# Runs `jaxpr` on `length` rows of the `mapped` operands, and stacks the results but the `summed`.
# It is only ever traced and then flattened, so it has no rules.
map_p = _jax.new_primitive("jax_ops_map", _map_types)
# Calls an op's own kernel, whose `callee` has the attributes that `CALLEE` names. Likewise.
call_op_p = _jax.new_primitive("jax_ops_call_op", lambda *_, callee, types: types)
# Its operand, but a kernel that needs this is refused for the `reason`. Likewise.
refused_p = _jax.new_primitive("jax_ops_refused", lambda x, reason: [x])
