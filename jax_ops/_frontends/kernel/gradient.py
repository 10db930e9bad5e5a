"""Forward passes that keep a little, so that the backward pass need not run all of them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._compiler import NoReverseMode, anywhere_p
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps, Rank, Source, Unavailable
from jax_ops._core.derivatives.linear import Linear, instantiate, select, spread
from jax_ops._frontends.kernel import format2
from jax_ops._frontends.kernel.item import ItemFunction
from jax_ops._frontends.kernel.source import Compiled, has_authors_rules

_MILD_SCALE = 2.0**20  # A cotangent within this factor of 1 leaves most of float32's range.
_LONG = 256  # Terms of a sum that is worth keeping.


class Passes(NamedTuple):
    forward: ItemFunction  # It gives the results, and maybe more.
    kept: Sequence[int]  # The places among those of what the backward pass reads.
    # From the operands, what was kept and the cotangent, to the wanted operands' cotangents.
    backward: Callable[[Arrays, Arrays, jax.Array], Arrays]
    more: Sequence[Any] = ()  # What `forward` takes after the operands.


@dataclass
class Keeping(Source):
    """For a function with one inexact result. Forward mode still has its own kernel, since the
    modes differ in where they let a NaN through."""

    rank = Rank.FORWARD_PASS
    is_generated = True

    def instead(self, call: Call, operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        is_plain = not call.schema.is_random and all(r.source is None for r in call.results)
        compiled = call.op.source(Compiled)
        if has_authors_rules(call.op) or not is_plain or not compiled or sum(call.smooth) != 1:
            raise Unavailable
        item, operands = compiled.compiled(call, operands)
        wanted = [tangent is not None for tangent in tangents]
        if item.has("custom_vjp_call") or item.hidden_in_rules(wanted):  # It need not be linear.
            raise Unavailable
        (y,), chosen = select(item.smooth, item.outputs), select(wanted, item.inputs)
        is_real = all(x.dtype in (np.float32, np.float64) for x in (y, *chosen))
        # max_steps is for reverse mode alone.
        is_whole = is_real and not (y.shape or call.rank or item.settings.max_steps)
        if is_whole and not format2.is_loaded(item.name):
            passes = _whole_gradient(item, wanted)
        elif is_whole and item.has("scan", "while") and sum(x.size for x in chosen) <= 4096:
            unseeded = _unseeded(item, wanted)
            places = range(len(item.outputs), len(unseeded.outputs))
            passes = Passes(unseeded, places, lambda _, kept, scale: _scaled(kept, scale))
        elif item.has("scan", "while"):
            raise Unavailable
        else:
            passes = _of_rows(item, wanted)
        if (reach := call.op.reach) and passes.forward is not item:
            more = [True] * (len(passes.forward.outputs) - len(item.outputs))
            passes.forward.definition.reach = lambda mapped: (
                [*reach(mapped[: len(item.inputs)]), *more]
                if any(mapped[: len(item.inputs)])
                else [True] * len(passes.forward.outputs)
            )
        values, count = passes.forward(*operands, *passes.more), len(operands)
        results, kept = values[: len(call.results)], [values[k] for k in passes.kept]
        types = tuple(map(jax.typeof, select(wanted, tangents)))

        def forward(residuals: Arrays, dots: Gaps) -> Gaps:
            return item.jvp(wanted)(*residuals[:count], *instantiate(dots, types))

        def backward(residuals: Arrays, cotangents: Gaps) -> Gaps:
            if (cotangent := cotangents[0]) is None:
                return [None] * len(types)
            return passes.backward(residuals[:count], residuals[count:], cotangent)

        outputs = tuple(map(jax.typeof, select(item.smooth, results)))
        linear = Linear(call.schema, types, outputs, (forward,), (backward,))
        return results, spread(item.smooth, linear([*operands, *kept], select(wanted, tangents)))


def _loss(
    item: ItemFunction, wanted: Sequence[bool], arrays: Arrays
) -> Callable[..., tuple[jax.Array, Arrays]]:
    """From the wanted arguments to the inexact result, and to all results."""
    function = item.partly(wanted, [True] * len(item.outputs), arrays, reverse=True)

    def loss(*chosen: jax.Array) -> tuple[jax.Array, Arrays]:
        results = function(*chosen)
        return select(item.smooth, results)[0], results

    return loss


def _whole_gradient(item: ItemFunction, wanted: Sequence[bool]) -> Passes:
    """For a function that gives one number, when it is differentiated before any vmap.

    Each item then has a gradient of its own, so keeping it costs no more than the result does. It
    is taken for a cotangent of 1, and scaled later. Where that could overflow or vanish on the way,
    as under the logarithm of a long product, the same kernel runs again with the true cotangent.
    """
    (y,), count = select(item.smooth, item.outputs), len(item.outputs)

    def both(arrays: Arrays, seeds: Arrays) -> Arrays:
        _, pull, results = jax.vjp(
            _loss(item, wanted, arrays), *select(wanted, arrays), has_aux=True
        )
        return [*results, *pull(seeds[0])]

    def scaled(operands: Arrays, gradients: Arrays, scale: jax.Array) -> Arrays:
        is_finite = jnp.stack([jnp.isfinite(g).all() for g in gradients]).all()
        is_mild = (scale == 0) | ((abs(scale) > 1 / _MILD_SCALE) & (abs(scale) < _MILD_SCALE))
        (again,) = anywhere_p.bind((scale != 1) & ~(is_mild & is_finite))
        return lax.cond(
            again,
            lambda: keeping(*operands, scale)[count:],
            lambda: _scaled(gradients, scale),
        )

    try:
        keeping = item.derive(
            ("_grad", *wanted), both, [jax.ShapeDtypeStruct((), y.dtype)], ["result"], []
        )
    except NoReverseMode:  # Forward mode may be all that is wanted.
        raise Unavailable from None
    keeping.emitter.unseeded = lambda: _unseeded(item, wanted).emitter
    return Passes(keeping, range(count, len(keeping.outputs)), scaled, [np.ones((), y.dtype)])


def _scaled(gradients: Arrays, scale: jax.Array) -> Arrays:
    return [jnp.astype(scale, g.dtype) * g for g in gradients]


def _unseeded(item: ItemFunction, wanted: Sequence[bool]) -> ItemFunction:
    """The whole gradient as the kernels of format 2 give it, for a cotangent of 1 alone."""

    def both(arrays: Arrays, _: Arrays) -> Arrays:
        chosen = select(wanted, arrays)
        gradients, results = jax.grad(
            _loss(item, wanted, arrays), range(len(chosen)), has_aux=True
        )(*chosen)
        return [*results, *gradients]

    return item.derive(("_grad", "unseeded", *wanted), both, [], [], [])


def _is_long_sum(primitive: Primitive, *avals: _jax.Aval, **params: object) -> bool:
    """A checkpoint policy. A half type would round a sum that the kernel holds in float32.

    A maximum is not kept: it must equal an element, which another kernel may round otherwise.
    """
    if primitive.name != "reduce_sum" or avals[0].dtype in _dtypes.HALVES:
        return False
    return prod(avals[0].shape[axis] for axis in params["axes"]) >= _LONG  # type: ignore[attr-defined]


def _of_rows(item: ItemFunction, wanted: Sequence[bool]) -> Passes:
    """Keeps the result if the backward pass needs no more, as for a softmax. Else it keeps the long
    sums, such as a norm, each of which saves a pass over the row."""
    if not any(
        _is_long_sum(e.primitive, *(var.aval for var in e.invars), **e.params)
        for e in _jax.equations(item.jaxpr.jaxpr)
    ):
        raise Unavailable
    most = max(x.size for x in item.inputs) // _LONG

    def split(arrays: Arrays) -> tuple[Arrays, Arrays, Callable[[Arrays, jax.Array], Arrays]]:
        """The results, what is kept, and the backward pass."""

        def is_own(leaf: jax.Array) -> bool:
            return jaxprs.is_tracer(leaf) and not any(leaf is x for x in arrays)

        loss, chosen = _loss(item, wanted, arrays), select(wanted, arrays)
        y, pull, results = jax.vjp(loss, *chosen, has_aux=True)
        leaves, tree = jax.tree.flatten(pull)
        is_kept = list(map(is_own, leaves))
        if not all(x is y for x in select(is_kept, leaves)):
            loss = jax.checkpoint(loss, prevent_cse=False, policy=_is_long_sum)
            y, pull, results = jax.vjp(loss, *chosen, has_aux=True)
            leaves, tree = jax.tree.flatten(pull)
            is_kept = [is_own(x) and x.size <= most and x.dtype.kind == "f" for x in leaves]

        def pull_with(kept: Arrays, cotangent: jax.Array) -> Arrays:
            return jax.tree.unflatten(tree, spread(is_kept, kept, leaves))(cotangent)

        return spread(item.smooth, [y], results), select(is_kept, leaves), pull_with

    def forward(arrays: Arrays, _: Arrays) -> Arrays:
        results, kept, _pull = split(arrays)
        return [*results, *kept]

    keeping = item.derive(("_fwd", *wanted), forward, [], [], [])
    outputs, count = keeping.jaxpr.jaxpr.outvars, len(item.outputs)
    if len(outputs) == count:
        raise Unavailable
    types = [*keeping.outputs[count:], *select(item.smooth, item.outputs)]

    def backward(operands: Arrays, kept: Arrays, cotangent: jax.Array) -> Arrays:
        # What the kept values stand in for is dead code in this item.
        pulling = item.derive(
            ("_bwd", *wanted),
            lambda arrays, given: split(arrays)[2](given[:-1], given[-1]),
            types,
            ["kept"] * len(kept) + ["result"],
            select(wanted, range(len(wanted))),
        )
        return pulling(*operands, *kept, cotangent)

    places = [outputs.index(var) for var in outputs[count:]]
    return Passes(item if max(places) < count else keeping, places, backward)
