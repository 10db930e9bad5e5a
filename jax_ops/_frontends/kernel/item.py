"""A traced function of one item. Its derivatives are such functions too, to any order."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._compiler import NoReverseMode, Replay, Unsupported
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Arrays, Definition, Unavailable
from jax_ops._core.derivatives.linear import attempt, select, spread
from jax_ops._frontends.kernel import expansions
from jax_ops._frontends.kernel.lowering import Emitter
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.tracing import item_type, plainly

Types = Sequence[jax.ShapeDtypeStruct]
Flags = Sequence[bool]


class ItemFunction:
    """`likes` has, for each result, the argument that it is summed `like`, if any.

    `as_op` makes the op that runs such a function.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        jaxpr: _jax.Jaxpr,
        labels: Sequence[str],
        likes: Sequence[int | None],
        as_op: Callable[["ItemFunction"], Definition],
    ) -> None:
        self.settings, self.name, self.jaxpr = settings, name, jaxpr
        self.labels, self.likes, self._as_op = list(labels), list(likes), as_op
        self.inputs: Types = [item_type(aval) for aval in jaxpr.in_avals]
        self.outputs: Types = [item_type(aval) for aval in jaxpr.out_avals]
        self.smooth = [_dtypes.is_inexact(np.dtype(y.dtype)) for y in self.outputs]
        self.emitter = Emitter(settings, name, jaxpr, self.labels)
        self.has_logs = False  # Whether a backward rule in it gives more than cotangents.
        self._replay = Replay(False, settings.max_steps, settings.is_for_jit)
        self._derived: dict[Hashable, ItemFunction] = {}

    @cached_property
    def definition(self) -> Definition:
        return self._as_op(self)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """Leading dimensions make the batch."""
        return primitive.apply(self.definition, arrays, Attrs(self.definition, {}))[1]

    @cached_property
    def equations(self) -> list[jaxprs.Equation]:
        return list(expansions.all_equations(self.jaxpr))

    def has(self, *names: str) -> bool:
        return any(equation.primitive.name in names for equation in self.equations)

    @cached_property
    def has_own_rules(self) -> bool:
        return any(map(jaxprs.has_own_rule, self.equations))

    def reach(self, mapped: Flags) -> Flags:
        """The results that JAX's own vmap would batch, so that the others may have no out_axes."""
        found = [True] * len(self.outputs)
        with suppress(Unsupported):  # It spares a trace of the whole function.
            if not any(map(jaxprs.is_foreign, self.equations)) and self.emitter.flattened(
                "cpu"
            ).all_depend_on(mapped):
                return found

        @jax.custom_batching.custom_vmap
        def note(results: Arrays) -> Arrays:
            return results

        @note.def_vmap
        def _(_size: int, batched: list[list[bool]], results: Arrays) -> tuple[Arrays, list[bool]]:
            found[:] = batched[0]
            return results, batched[0]

        def run(*arrays: jax.Array) -> Arrays:
            # With a mapped operand beside them, the rule runs even if no result is batched.
            return note([*jaxprs.as_function(self.jaxpr)(*arrays), select(mapped, arrays)[0]])

        with plainly():
            jax.eval_shape(
                jax.vmap(run, [0 if m else None for m in mapped]), *self._batched(mapped, 2)
            )
        return found[: len(self.outputs)]

    def _batched(self, mapped: Flags, size: int) -> Types:
        return [
            jax.ShapeDtypeStruct((size,) * m + x.shape, x.dtype)
            for x, m in zip(self.inputs, mapped)
        ]

    def perturbs(self, wanted: Flags) -> Flags:
        """The results that JAX's own jvp would give a tangent. What reads the others need have no
        derivative, and an infinite slope there does no harm."""
        found = [False] * len(self.outputs)
        note = jax.custom_jvp(lambda results: results)

        def rule(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
            found[:] = [not isinstance(dot, SymbolicZero) for dot in tangents[0]]
            return primals[0], tangents[0]

        def push(arrays: Arrays) -> None:
            chosen, function = select(wanted, arrays), jaxprs.as_function(self.jaxpr)
            jax.jvp(lambda *xs: note(function(*spread(wanted, xs, arrays))), chosen, chosen)

        note.defjvp(rule, symbolic_zeros=True)
        with suppress(Unavailable), attempt("JAX's jvp of the function"), plainly():
            jax.eval_shape(push, self.inputs)
            return found
        return self.smooth

    def has_shared_rule(self, wanted: Flags, given: Flags, mapped: Flags) -> bool:
        """Whether a custom_vjp rule gets the cotangent of something that all items share. Under
        JAX's own vmap that is their sum, which matters unless the rule is linear."""
        calls = [each for each in self.equations if each.primitive.name == "custom_vjp_call"]
        if all(select(wanted, mapped)) or not calls:
            return False
        # No other axis of a rule's results is as long as the batch.
        size = 2 + max((n for each in calls for y in each.outvars for n in y.aval.shape), default=0)

        def push(*arrays: jax.Array) -> Arrays:
            function = jax.vmap(jaxprs.as_function(self.jaxpr), [0 if m else None for m in mapped])
            chosen = select(wanted, arrays)
            return jax.jvp(lambda *xs: function(*spread(wanted, xs, arrays)), chosen, chosen)[1]

        with suppress(Unsupported):
            count, pulling = len(self.inputs), self.vjp(wanted, given)
            if pulling.emitter.flattened("cpu").is_linear(count, len(pulling.inputs)):
                return False
        own = (e for e in _jax.equations(self.jaxpr) if e.primitive.name == "custom_vjp_call")
        if len(list(own)) < len(calls):  # An inner kernel has one, and will look for itself.
            return True
        with attempt("JAX's jvp of the function"), plainly():
            equations = _jax.equations(jax.make_jaxpr(push)(*self._batched(mapped, size)).jaxpr)
        results = (y.aval for e in equations if e.primitive.name == "custom_lin" for y in e.outvars)
        return any(y.dtype != jax.dtypes.float0 and size not in y.shape for y in results)

    def hidden_in_rules(self, wanted: Flags) -> str | None:
        """Says what its custom derivatives do that no kernel can, if they do any such thing."""
        if not self.has_own_rules:
            return None
        derived = (
            self.vjp(wanted, self.smooth) if self.has("custom_vjp_call") else self.primal(wanted)
        )
        effects = [each for each in derived.equations if each.effects]
        if effects:
            return f"{effects[-1].primitive.name} in a custom derivative has a side effect"
        return "a custom derivative gives logs" if derived.has_logs else None

    def primal(self, wanted: Flags) -> "ItemFunction":
        """The results as a custom derivative's rules give them."""
        reverse = self.has("custom_vjp_call")

        def run(arrays: Arrays, _: Arrays) -> Arrays:
            function, chosen = (
                self.partly(wanted, [True] * len(self.outputs), arrays, reverse),
                select(wanted, arrays),
            )
            return (jax.vjp(function, *chosen) if reverse else jax.jvp(function, chosen, chosen))[0]

        return self.derive(("", *wanted), run, [], [], self.likes)

    def jvp(self, wanted: Flags) -> "ItemFunction":
        """From the arguments and the wanted ones' tangents, to those of the inexact results."""

        def push(arrays: Arrays, tangents: Arrays) -> Arrays:
            function = self.partly(wanted, self.smooth, arrays, reverse=False)
            return jax.jvp(function, select(wanted, arrays), list(tangents))[1]

        types, labels = select(wanted, self.inputs), select(wanted, self.labels)
        return self.derive(("_jvp", *wanted), push, types, labels, select(self.smooth, self.likes))

    def vjp(self, wanted: Flags, given: Flags) -> "ItemFunction":
        """From the arguments and the given results' cotangents, to the wanted arguments'."""
        logs: list[object] = []

        def pull(arrays: Arrays, cotangents: Arrays) -> Arrays:
            function = self.partly(wanted, given, arrays, reverse=True)
            pull_back = jax.vjp(function, *select(wanted, arrays))[1]
            if not hasattr(pull_back, "with_logs"):
                return pull_back(list(cotangents))
            pulled, logged = pull_back.with_logs(list(cotangents))
            logs.extend(jax.tree.leaves(logged))
            return pulled

        types, likes = select(given, self.outputs), select(wanted, range(len(wanted)))
        derived = self.derive(
            ("_vjp", *wanted, *given), pull, types, ["result"] * len(types), likes
        )
        derived.has_logs |= bool(logs)
        return derived

    def replay(self, reverse: bool) -> Callable[..., list[jax.Array]]:
        """The function, in the form for a mode."""
        return partial(
            replace(
                self._replay, reverse=reverse, opens_rules=reverse and self._replay.opens_rules
            ),
            self.jaxpr,
        )

    def partly(
        self, wanted: Flags, kept: Flags, arrays: Arrays, reverse: bool
    ) -> Callable[..., Arrays]:
        """The kept results as a function of the wanted arguments."""
        return lambda *chosen: select(kept, self.replay(reverse)(*spread(wanted, chosen, arrays)))

    def derive(
        self,
        key: tuple[str | bool, ...],
        function: Callable[[Arrays, Arrays], Arrays],
        types: Types,
        labels: Sequence[str],
        likes: Sequence[int | None],
    ) -> "ItemFunction":
        """Of a function that takes the arguments, and more arrays of these types.

        The key starts with what its name adds. Raises Unavailable, or NoReverseMode.
        """
        if key not in self._derived:
            jaxpr = self._trace(function, types)
            labels = [*self.labels, *(f"d {label}" for label in labels)]
            likes = likes or [None] * len(jaxpr.out_avals)
            name = f"{self.name}{key[0]}"
            self._derived[key] = ItemFunction(
                self.settings, name, jaxpr, labels, likes, self._as_op
            )
        return self._derived[key]

    def _trace(self, function: Callable[[Arrays, Arrays], Arrays], types: Types) -> _jax.Jaxpr:
        try:
            with attempt("JAX's derivative of the function"), plainly():
                jaxpr = jax.make_jaxpr(lambda *rows: function(*rows))(self.inputs, types)
                # JAX would say so only when it runs.
                if jaxprs.has_primitive(jaxpr, "custom_lin"):
                    raise TypeError("a custom_vjp function has no forward mode")
                return jaxpr
        except Unavailable as error:
            cause = error.__cause__
            is_of_while = isinstance(cause, ValueError) and "while_loop" in str(cause)
            if isinstance(cause, NoReverseMode) or (is_of_while and self.settings.is_for_jit):
                raise NoReverseMode from None
            if not is_of_while or self._replay.opens_rules:
                raise
        self._replay = replace(self._replay, opens_rules=True)
        return self._trace(function, types)
