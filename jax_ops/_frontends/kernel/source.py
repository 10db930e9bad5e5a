"""Makes an op of an item's function, with kernels of their own for its derivatives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import jax

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._build import nvrtc
from jax_ops._compiler import NoReverseMode, Target, Unsupported
from jax_ops._core import arguments
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import (
    Arrays,
    Definition,
    DTypes,
    Gaps,
    Point,
    Rank,
    Source,
    Unavailable,
)
from jax_ops._core.derivatives.linear import select, spread
from jax_ops._core.derivatives.passes import Pass
from jax_ops._core.derivatives.references import Reference
from jax_ops._frontends.kernel import expansions, format2, lowering
from jax_ops._frontends.kernel.item import ItemFunction
from jax_ops._frontends.kernel.lowering import Batch, over_items, plan_batch
from jax_ops._frontends.kernel.native import schema_of
from jax_ops._frontends.kernel.targets import default_platform
from jax_ops._native import gpu_sums

# The function that a call runs, and the operands that it takes in place of the call's.
Specialise = Callable[[Call, Arrays], tuple[ItemFunction, Arrays]]


@dataclass
class Compiled(Source):
    """A backward kernel runs the forward pass again."""

    rank = Rank.GENERATED
    evaluates = True
    specialise: Specialise

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        item, operands = self.compiled(point.call, point.operands)
        wanted = [tangent is not None for tangent in tangents]
        arrays = [*operands, *select(wanted, tangents)]
        return spread(item.smooth, _run_derivative(point.call, item.jvp(wanted), arrays))

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        item, operands = self.compiled(point.call, point.operands)
        given = [cotangent is not None for cotangent in cotangents]
        call, wanted = point.call, point.wanted
        axes = (axis for axis, size in enumerate(call.batch_shape(operands)) if size != 1)
        if not any(
            item.has_shared_rule(wanted, given, [x.shape[k] != 1 for x in operands]) for k in axes
        ):
            arrays = [*operands, *select(given, cotangents)]
            return spread(wanted, _run_derivative(call, item.vjp(wanted, given), arrays))

        def whole(*chosen: jax.Array) -> Arrays:
            return select(
                given, over_items(item.replay(True), call, spread(wanted, chosen, operands))
            )

        pull = jax.vjp(whole, *select(wanted, operands))[1]
        return spread(wanted, pull(select(given, cotangents)))

    def compiled(self, call: Call, operands: Arrays) -> tuple[ItemFunction, Arrays]:
        """Raises Unavailable if XLA runs it, which does better with a whole batch's derivative."""
        item, operands = self.specialise(call, operands)
        # The reference has no reverse mode through a while loop, and a random op has no reference.
        if item.has("while") or call.schema.is_random or item.settings.strict:
            return item, operands
        try:
            item.emitter.flattened("cpu")
        except Unsupported as error:
            raise Unavailable(str(error)) from None
        if reason := next(filter(None, map(_compiler.large_product, item.equations)), None):
            raise Unavailable(reason)
        return item, operands

    def instead(self, call: Call, operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        """JAX differentiates a function whose rules do more than compute."""
        item, operands = self._with_own_rules(call, operands)
        try:
            reason = item.hidden_in_rules([tangent is not None for tangent in tangents])
        except NoReverseMode:
            reason = None
        if not reason:
            raise Unavailable
        if item.settings.is_asked_for:
            item.settings.refuse(reason)
        function = item.replay(item.has("custom_vjp_call"))
        return Pass(lambda *xs: over_items(function, call, xs)).jvp(
            operands, tangents, len(call.results)
        )

    def primal(self, call: Call, operands: Arrays, wanted: Sequence[bool]) -> Arrays:
        item, operands = self._with_own_rules(call, operands)
        primal = item.primal(wanted)
        primal.definition.reach = call.op.reach
        return lowering.conform(call, operands, primal(*operands))

    def _with_own_rules(self, call: Call, operands: Arrays) -> tuple[ItemFunction, Arrays]:
        if has_authors_rules(call.op) or call.schema.is_random:
            raise Unavailable
        item, operands = self.specialise(call, operands)
        if not item.has_own_rules or format2.is_loaded(item.name):
            raise Unavailable
        return item, operands

    def evaluate(self, call: Call, operands: Arrays) -> Gaps:
        item, arrays = self.specialise(call, operands)
        return item.emitter.in_jax(call, arrays)

    def as_maps(self, call: Call, operands: Arrays) -> Arrays:
        item, arrays = self.specialise(call, operands)
        batch, shapes = call.batch_shape(arrays), call.result_shapes(arrays)
        if 0 in batch:
            return lowering.zeros(call, arrays)
        return lowering.conform(
            call, arrays, expansions.as_maps(jaxprs.as_function(item.jaxpr), batch, shapes, *arrays)
        )

    def planned(
        self, call: Call, avals: Sequence[_jax.Aval], platform: str
    ) -> tuple[ItemFunction, Batch]:
        found = []

        def note(*operands: jax.Array) -> None:
            item, arrays = self.specialise(call, operands)
            found.append((item, plan_batch(call, arrays, platform)))

        with _jax.off_mesh():
            jax.eval_shape(note, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))
        return found[0]

    def inner(self, equation: jaxprs.Equation) -> Sequence[jaxprs.Equation]:
        avals = [x.aval for x in equation.invars]
        return self.planned(equation.params["call"], avals, "cpu")[0].equations

    def time(self, call: Call, avals: Sequence[_jax.Aval], items: int, target: Target) -> float:
        item, batch = self.planned(call, avals, target.platform)
        with suppress(Unsupported):
            more = Batch(batch.outer, batch.items * items, batch.convention, batch.groups)
            found = (
                item.emitter.estimate(target.platform, more) if more.items * more.groups else None
            )
            return min(found.kernel, found.xla) if found else 0
        own = partial(expansions.own_time, target)
        return _compiler.xla_time(
            item.jaxpr, [True] * len(item.inputs), batch.items * items, target, own
        )


def has_authors_rules(op: Definition) -> bool:
    return any(source.rank < Rank.GENERATED and not source.is_generated for source in op.sources)


def _run_derivative(call: Call, derived: ItemFunction, arrays: Arrays) -> Arrays:
    """Raises Unavailable where XLA would run it, since the reference then gives XLA a better
    program."""
    if not derived.has("while") and not call.schema.is_random:
        op, platform = derived.definition, default_platform()
        if platform != "cpu" and not derived.settings.strict and (reason := nvrtc.obstacle()):
            raise Unavailable(reason)
        own, operands, _ = arguments.prepare(op, arrays, Attrs(op, {}))
        with suppress(Unsupported):
            batch = plan_batch(own, operands, platform)
            if batch.items * batch.groups and (
                reason := derived.emitter.objection(platform, batch)
            ):
                raise Unavailable(reason)
    return derived(*arrays)


def define(definition: Definition, served: Sequence[DTypes], specialise: Specialise) -> Definition:
    """Gives an op the kernels and derivatives of the functions that its calls run."""

    def lower(platform: str, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        item, arrays = specialise(call, operands)
        return item.emitter(platform, call, arrays, tile_axes)

    lowerings = {
        "cpu": partial(lower, "cpu"),
        "cuda": partial(gpu_sums.run, partial(lower, "cuda")),
    }
    definition.kernels |= {(name, d): each for name, each in lowerings.items() for d in served}
    definition.add(Compiled(specialise))
    return definition


def as_op(item: ItemFunction) -> Definition:
    schema = schema_of(item.name, item.inputs, item.outputs, item.likes)
    definition = define(Definition(schema), [()], lambda _, operands: (item, operands))
    definition.add(Reference(lambda *xs: tuple(jaxprs.as_function(item.jaxpr)(*xs))))
    return definition
