"""Forward passes that keep a little, so that the backward pass need not run all of them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps, Rank, Source, Unavailable
from jax_ops._core.derivatives.linear import Linear, instantiate, select, spread
from jax_ops._frontends.kernel.program import Compiled, Program

_MOST_KEPT = 4096  # Elements of a gradient that is kept until the backward pass.
_LONG = 256  # Terms of a sum that is worth keeping.


class Passes(NamedTuple):
    forward: Program  # It gives the results, and maybe more.
    kept: Sequence[int]  # The places among those of what the backward pass reads.
    # From the operands, what was kept and the cotangent, to the wanted operands' cotangents.
    backward: Callable[[Arrays, Arrays, jax.Array], Arrays]


@dataclass
class Keeping(Source):
    """For a function with one inexact result. Forward mode still has its own kernel, since the
    modes differ in where they let a NaN through."""

    rank = Rank.FORWARD_PASS

    def instead(self, call: Call, operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        has_rules = any(s.rank < Rank.GENERATED and s is not self for s in call.op.sources)
        is_plain = not call.schema.is_random and all(r.source is None for r in call.results)
        compiled = call.op.source(Compiled)
        if has_rules or not is_plain or not compiled or sum(call.smooth) != 1:
            raise Unavailable
        program, operands = compiled.compiled(call, operands)
        wanted = [tangent is not None for tangent in tangents]
        names = {equation.primitive.name for equation in _jax.equations(program.jaxpr.jaxpr)}
        if "custom_vjp_call" in names:  # Its rule need not be linear in the cotangent.
            raise Unavailable
        if names.isdisjoint(("scan", "while")):
            passes = _of_rows(program, wanted)
        elif call.rank or program.settings.max_steps:  # That is for reverse mode alone.
            raise Unavailable
        else:
            passes = _whole_gradient(program, wanted)
        if (reach := call.op.reach) and passes.forward is not program:
            more = [True] * (len(passes.forward.outputs) - len(program.outputs))
            passes.forward.definition.reach = lambda mapped: [*reach(mapped), *more]
        values, count = passes.forward(*operands), len(operands)
        results, kept = values[: len(call.results)], [values[k] for k in passes.kept]
        types = tuple(map(jax.typeof, select(wanted, tangents)))

        def forward(residuals: Arrays, dots: Gaps) -> Gaps:
            return program.jvp(wanted)(*residuals[:count], *instantiate(dots, types))

        def backward(residuals: Arrays, cotangents: Gaps) -> Gaps:
            if (cotangent := cotangents[0]) is None:
                return [None] * len(types)
            return passes.backward(residuals[:count], residuals[count:], cotangent)

        outputs = tuple(map(jax.typeof, select(program.smooth, results)))
        linear = Linear(call.schema, types, outputs, (forward,), (backward,))
        return results, spread(program.smooth, linear([*operands, *kept], select(wanted, tangents)))


def _loss(
    program: Program, wanted: Sequence[bool], arrays: Arrays
) -> Callable[..., tuple[jax.Array, Arrays]]:
    """From the wanted arguments to the inexact result, and to all results."""
    function = program.partly(wanted, [True] * len(program.outputs), arrays, reverse=True)

    def loss(*chosen: jax.Array) -> tuple[jax.Array, Arrays]:
        results = function(*chosen)
        return select(program.smooth, results)[0], results

    return loss


def _whole_gradient(program: Program, wanted: Sequence[bool]) -> Passes:
    """For a loop that gives one number, when it is differentiated before any vmap.

    Each item then has a gradient of its own, so keeping it costs no more than the result does.
    """
    (y,), chosen = select(program.smooth, program.outputs), select(wanted, program.inputs)
    is_real = all(x.dtype in (np.float32, np.float64) for x in (y, *chosen))
    if y.shape or not is_real or sum(x.size for x in chosen) > _MOST_KEPT:
        raise Unavailable

    def both(arrays: Arrays, _: Arrays) -> Arrays:
        loss = jax.grad(_loss(program, wanted, arrays), range(len(chosen)), has_aux=True)
        gradients, results = loss(*select(wanted, arrays))
        return [*results, *gradients]

    def scaled(_: Arrays, gradients: Arrays, scale: jax.Array) -> Arrays:
        return [jnp.astype(scale, g.dtype) * g for g in gradients]

    keeping = program.derive(("grad", *wanted), both, [], [], [])
    return Passes(keeping, range(len(program.outputs), len(keeping.outputs)), scaled)


def _is_long_sum(primitive: Primitive, *avals: _jax.Aval, **params: object) -> bool:
    """A checkpoint policy. A half type would round a sum that the kernel holds in float32.

    A maximum is not kept: it must equal an element, which another kernel may round otherwise.
    """
    if primitive.name != "reduce_sum" or avals[0].dtype in _dtypes.HALVES:
        return False
    return prod(avals[0].shape[axis] for axis in params["axes"]) >= _LONG  # type: ignore[attr-defined]


def _of_rows(program: Program, wanted: Sequence[bool]) -> Passes:
    """Keeps the result if the backward pass needs no more, as for a softmax. Else it keeps the long
    sums, such as a norm, each of which saves a pass over the row."""
    if not any(
        _is_long_sum(e.primitive, *(var.aval for var in e.invars), **e.params)
        for e in _jax.equations(program.jaxpr.jaxpr)
    ):
        raise Unavailable
    most = max(x.size for x in program.inputs) // _LONG

    def split(arrays: Arrays) -> tuple[Arrays, Arrays, Callable[[Arrays, jax.Array], Arrays]]:
        """The results, what is kept, and the backward pass."""

        def is_own(leaf: jax.Array) -> bool:
            return jaxprs.is_tracer(leaf) and not any(leaf is x for x in arrays)

        loss, chosen = _loss(program, wanted, arrays), select(wanted, arrays)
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

        return spread(program.smooth, [y], results), select(is_kept, leaves), pull_with

    def forward(arrays: Arrays, _: Arrays) -> Arrays:
        results, kept, _pull = split(arrays)
        return [*results, *kept]

    keeping = program.derive(("fwd", *wanted), forward, [], [], [])
    outputs, count = keeping.jaxpr.jaxpr.outvars, len(program.outputs)
    if len(outputs) == count:
        raise Unavailable
    types = [*keeping.outputs[count:], *select(program.smooth, program.outputs)]

    def backward(operands: Arrays, kept: Arrays, cotangent: jax.Array) -> Arrays:
        # What the kept values stand in for is dead code in this program.
        pulling = program.derive(
            ("bwd", *wanted),
            lambda arrays, given: split(arrays)[2](given[:-1], given[-1]),
            types,
            ["kept"] * len(kept) + ["result"],
            select(wanted, range(len(wanted))),
        )
        return pulling(*operands, *kept, cotangent)

    places = [outputs.index(var) for var in outputs[count:]]
    return Passes(program if max(places) < count else keeping, places, backward)
