"""Turns a traced function into an item's function, and the operands to call that with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._compiler import Unsupported, is_key
from jax_ops._core.definition import Arrays
from jax_ops._frontends.kernel.gradient import Keeping
from jax_ops._frontends.kernel.item import ItemFunction
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.source import as_op
from jax_ops._frontends.kernel.tracing import item_type, plainly
from jax_ops._schema.checks import MAX_RANK

_MOST_HELD = 64  # Elements of a closed-over array that is not made an operand.


@dataclass
class Bound:
    """A key crosses into the item's function as its data."""

    item: ItemFunction
    closure: list[jax.Array]  # What the function closes over, which follows its arguments.
    results: Sequence[_jax.Aval]

    def operands(self, arrays: Arrays) -> list[jax.Array]:
        return [_data(jnp.asarray(x)) for x in (*arrays, *self.closure)]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(map(_like, self.item(*self.operands(arrays)), self.results))


def _data(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array.dtype) else array


def _like(data: jax.Array, aval: _jax.Aval) -> jax.Array:
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(data, dtype=aval.dtype)
    return jaxprs.like(data, aval)


def check_boundary(aval: _jax.Aval) -> None:
    """Raises Unsupported if an op cannot take or give such an array."""
    _compiler.check_type(aval)
    if aval.ndim >= MAX_RANK or aval.dtype == jax.dtypes.float0:
        raise Unsupported(f"an op cannot take or give an array of type {aval.str_short()}")


def bind(settings: Settings, closed: _jax.Jaxpr, labels: Sequence[str] = ()) -> Bound:
    """`labels` name the arguments. Raises Unsupported."""
    jaxpr, consts = jaxprs.unpack(closed)
    passed = [
        k
        for k, x in enumerate(consts)
        if jaxprs.is_tracer(x) or _jax.is_ref(x) or jnp.size(x) > _MOST_HELD
    ]
    count, avals = (
        len(closed.in_avals),
        [*closed.in_avals, *(jaxpr.constvars[k].aval for k in passed)],
    )
    for aval in (*avals, *closed.out_avals):
        check_boundary(aval)

    def on_data(*data: jax.Array) -> list[jax.Array]:
        arrays = list(map(_like, data, avals))
        given = dict(zip(passed, arrays[count:]))
        held = [given.get(k, const) for k, const in enumerate(consts)]
        return [_data(jnp.asarray(y)) for y in jax.core.eval_jaxpr(jaxpr, held, *arrays[:count])]

    flat, boundary = closed, (*avals, *closed.out_avals)
    if passed or any(is_key(aval.dtype) or not aval.sharding.mesh.empty for aval in boundary):
        with plainly():
            types = [
                jax.eval_shape(_data, x) if is_key(x.dtype) else x for x in map(item_type, avals)
            ]
            flat = jax.make_jaxpr(on_data)(*types)
    names = [*(labels or [""] * count), *["closure"] * len(passed)]
    item = ItemFunction(
        settings, settings.identifier, flat, names, [None] * len(closed.out_avals), as_op
    )
    item.definition.reach = functools.cache(item.reach)
    if sum(item.smooth) > 1:
        item.definition.perturbs = functools.cache(item.perturbs)
    item.definition.add(Keeping())
    return Bound(item, [consts[k] for k in passed], closed.out_avals)


def check_rules(item: ItemFunction) -> None:
    """Raises Unsupported for a rule that uses a named axis, which is gone once vmap has passed."""
    if _jax.has_named_axes() and item.has_own_rules:
        wanted = [jnp.issubdtype(x.dtype, jnp.inexact) for x in item.inputs]
        try:
            reason = item.hidden_in_rules(wanted)
        except Exception:  # It may never be differentiated, or not by all its arguments.
            return
        if reason:
            raise Unsupported(reason)
