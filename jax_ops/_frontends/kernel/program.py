"""A traced function of one item, as an op. Its derivatives are programs too, to any order."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_ops._base import _dtypes, _jax
from jax_ops._codegen.compounds import as_function
from jax_ops._codegen.differentiate import Replay
from jax_ops._codegen.graph import Unsupported
from jax_ops._core import primitive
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
from jax_ops._core.derivatives.linear import attempt, select, spread
from jax_ops._core.derivatives.references import Reference
from jax_ops._frontends.kernel.emit import Emitter, over_items
from jax_ops._frontends.kernel.native import schema_of
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._native import gpu_sums

_MARK = 1_000_003  # The size of a batch whose axis must be told from the others.

Types = Sequence[jax.ShapeDtypeStruct]
# The program that a call runs, and the operands that it takes in place of the call's.
Specialise = Callable[[Call, Arrays], tuple["Program", Arrays]]


def item_type(aval: _jax.Aval, rank: int = 0) -> jax.ShapeDtypeStruct:
    """Without any sharding, which is the op's business and not the kernel's."""
    weak = getattr(aval, "weak_type", False)
    return jax.ShapeDtypeStruct(aval.shape[rank:], aval.dtype, weak_type=weak)


class Program:
    """`likes` has, for each result, the argument that it is summed `like`, if any."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        jaxpr: _jax.Jaxpr,
        labels: Sequence[str],
        likes: Sequence[int | None],
    ) -> None:
        self.settings, self.name, self.jaxpr = settings, name, jaxpr
        self.labels, self.likes = list(labels), list(likes)
        self.inputs: Types = [item_type(aval) for aval in jaxpr.in_avals]
        self.outputs: Types = [item_type(aval) for aval in jaxpr.out_avals]
        self.emitter = Emitter(settings, name, jaxpr, self.labels)
        self._derived: dict[Hashable, Program] = {}

    @cached_property
    def definition(self) -> Definition:
        schema = schema_of(self.name, self.inputs, self.outputs, self.likes)
        definition = define(Definition(schema), [()], lambda _, operands: (self, operands))
        definition.add(Reference(lambda *xs: tuple(as_function(self.jaxpr)(*xs))))
        return definition

    def reach(self, mapped: tuple[bool, ...]) -> Sequence[bool]:
        """The results that JAX's own vmap would batch, so that the others may have no out_axes."""
        found = [True] * len(self.outputs)

        @jax.custom_batching.custom_vmap
        def note(results: Arrays) -> Arrays:
            return results

        @note.def_vmap
        def _(_size: int, batched: list[list[bool]], results: Arrays) -> tuple[Arrays, list[bool]]:
            found[:] = batched[0]
            return results, batched[0]

        pairs = zip(self.inputs, mapped)
        types = [
            jax.ShapeDtypeStruct((2,) * is_mapped + x.shape, x.dtype) for x, is_mapped in pairs
        ]
        function = jax.vmap(
            lambda *xs: note(as_function(self.jaxpr)(*xs)), [0 if m else None for m in mapped]
        )
        with _jax.off_mesh():
            jax.eval_shape(function, *types)
        return found

    def perturbs(self, wanted: tuple[bool, ...]) -> Sequence[bool]:
        """The results that JAX's own jvp would give a tangent. What reads the others need have no
        derivative, and an infinite slope there does no harm."""
        found = [False] * len(self.outputs)
        note = jax.custom_jvp(lambda results: results)

        def rule(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
            found[:] = [not isinstance(dot, SymbolicZero) for dot in tangents[0]]
            return primals[0], tangents[0]

        def push(arrays: Arrays) -> None:
            chosen, function = select(wanted, arrays), as_function(self.jaxpr)
            jax.jvp(lambda *xs: note(function(*spread(wanted, xs, arrays))), chosen, chosen)

        note.defjvp(rule, symbolic_zeros=True)
        with suppress(Unavailable), attempt("JAX's jvp of the function"), _jax.off_mesh():
            jax.eval_shape(push, self.inputs)
            return found
        return self.smooth

    def has_shared_rule(self, wanted: Sequence[bool], mapped: Sequence[bool]) -> bool:
        """Whether a custom_vjp is differentiated on what all items share. Under JAX's own vmap its
        rule gets the sum of their cotangents, and it need not be linear."""
        if all(select(wanted, mapped)) or not self._has("custom_vjp_call"):
            return False

        def push(*arrays: jax.Array) -> Arrays:
            function = jax.vmap(as_function(self.jaxpr), [0 if m else None for m in mapped])
            chosen = select(wanted, arrays)
            return jax.jvp(lambda *xs: function(*spread(wanted, xs, arrays)), chosen, chosen)[1]

        pairs = zip(self.inputs, mapped)
        types = [jax.ShapeDtypeStruct((_MARK,) * m + x.shape, x.dtype) for x, m in pairs]
        with attempt("JAX's jvp of the function"), _jax.off_mesh():
            equations = _jax.equations(jax.make_jaxpr(push)(*types).jaxpr)
        rules = (e for e in equations if e.primitive.name == "custom_lin")
        return any(all(_MARK not in y.aval.shape for y in rule.outvars) for rule in rules)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """Leading dimensions make the batch."""
        return primitive.apply(self.definition, arrays, Attrs(self.definition, {}))[1]

    @cached_property
    def has_while(self) -> bool:
        return self._has("while")

    def _has(self, name: str) -> bool:
        return any(equation.primitive.name == name for equation in _jax.equations(self.jaxpr))

    @property
    def smooth(self) -> list[bool]:
        return [_dtypes.is_inexact(np.dtype(y.dtype)) for y in self.outputs]

    def jvp(self, wanted: Sequence[bool]) -> "Program":
        """From the arguments and the wanted ones' tangents, to those of the inexact results."""

        def push(arrays: Arrays, tangents: Arrays) -> Arrays:
            function = self.partly(wanted, self.smooth, arrays, reverse=False)
            return jax.jvp(function, select(wanted, arrays), list(tangents))[1]

        types, labels = select(wanted, self.inputs), select(wanted, self.labels)
        return self.derive(("jvp", *wanted), push, types, labels, select(self.smooth, self.likes))

    def vjp(self, wanted: Sequence[bool], given: Sequence[bool]) -> "Program":
        """From the arguments and the given results' cotangents, to the wanted arguments'."""

        def pull(arrays: Arrays, cotangents: Arrays) -> Arrays:
            function = self.partly(wanted, given, arrays, reverse=True)
            return jax.vjp(function, *select(wanted, arrays))[1](list(cotangents))

        types, likes = select(given, self.outputs), select(wanted, range(len(wanted)))
        return self.derive(("vjp", *wanted, *given), pull, types, ["result"] * len(types), likes)

    def partly(
        self, wanted: Sequence[bool], kept: Sequence[bool], arrays: Arrays, reverse: bool
    ) -> Callable[..., Arrays]:
        """The kept results as a function of the wanted arguments, in the form for a mode."""
        replay = partial(Replay(reverse, self.settings.max_steps), self.jaxpr)
        return lambda *chosen: select(kept, replay(*spread(wanted, chosen, arrays)))

    def derive(
        self,
        key: tuple[str | bool, ...],
        function: Callable[[Arrays, Arrays], Arrays],
        types: Types,
        labels: Sequence[str],
        likes: Sequence[int | None],
    ) -> "Program":
        """The program of a function that takes the arguments, and more arrays of these types."""
        if key not in self._derived:
            with attempt(f"JAX's {key[0]} of the function"), _jax.off_mesh():
                jaxpr = jax.make_jaxpr(function)(self.inputs, types)
                # JAX would say so only when it runs.
                if any(e.primitive.name == "custom_lin" for e in _jax.equations(jaxpr.jaxpr)):
                    raise TypeError("a custom_vjp function has no forward mode")
            labels = [*self.labels, *(f"d {label}" for label in labels)]
            likes = likes or [None] * len(jaxpr.out_avals)
            self._derived[key] = Program(
                self.settings, f"{self.name}_{key[0]}", jaxpr, labels, likes
            )
        return self._derived[key]


@dataclass
class Compiled(Source):
    """Derivatives by kernels of their own. A backward one runs the forward pass again."""

    rank = Rank.GENERATED
    evaluates = True
    specialise: Specialise

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        program, operands = self.compiled(point.call, point.operands)
        wanted = [tangent is not None for tangent in tangents]
        return spread(program.smooth, program.jvp(wanted)(*operands, *select(wanted, tangents)))

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        program, operands = self.compiled(point.call, point.operands)
        given = [cotangent is not None for cotangent in cotangents]
        call, wanted = point.call, point.wanted
        axes = (axis for axis, size in enumerate(call.batch_shape(operands)) if size != 1)
        if not any(
            program.has_shared_rule(wanted, [x.shape[k] != 1 for x in operands]) for k in axes
        ):
            return spread(wanted, program.vjp(wanted, given)(*operands, *select(given, cotangents)))

        def whole(*chosen: jax.Array) -> Arrays:
            replay = partial(Replay(True, program.settings.max_steps), program.jaxpr)
            return select(given, over_items(replay, call, spread(wanted, chosen, operands)))

        pull = jax.vjp(whole, *select(wanted, operands))[1]
        return spread(wanted, pull(select(given, cotangents)))

    def compiled(self, call: Call, operands: Arrays) -> tuple[Program, Arrays]:
        """Raises Unavailable if XLA runs it, which does better with a whole batch's derivative."""
        program, operands = self.specialise(call, operands)
        # The reference has no reverse mode through a while loop, and a random op has no reference.
        if program.has_while or call.schema.is_random:
            return program, operands
        try:
            reason = program.emitter.left_to_xla("cpu")
        except Unsupported as error:
            reason = str(error)
        if reason:
            raise Unavailable(reason)
        return program, operands

    def evaluate(self, call: Call, operands: Arrays) -> Gaps:
        program, arrays = self.specialise(call, operands)
        return program.emitter.in_jax(call, arrays)


def define(definition: Definition, served: Sequence[DTypes], specialise: Specialise) -> Definition:
    """Gives an op the kernels and derivatives of the programs that its calls run."""

    def lower(platform: str, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        program, arrays = specialise(call, operands)
        return program.emitter(platform, call, arrays, tile_axes)

    lowerings = {
        "cpu": partial(lower, "cpu"),
        "cuda": partial(gpu_sums.run, partial(lower, "cuda")),
    }
    definition.kernels |= {(name, d): each for name, each in lowerings.items() for d in served}
    definition.add(Compiled(specialise))
    return definition
