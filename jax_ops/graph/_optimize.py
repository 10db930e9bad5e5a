"""Traces a function, has back ends rewrite it, and runs the result."""

import contextlib
import functools
import inspect
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType, MethodType
from typing import Any

import jax
import numpy as np

from jax_ops._base import _jax, jaxprs
from jax_ops._base._jax import Jaxpr
from jax_ops._frontends.kernel import maps
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.tracing import policy
from jax_ops.graph import _partition, _registry, _state, _weights
from jax_ops.graph._arguments import Arguments, CallTypes, Chosen, Names, Numbers, flatten
from jax_ops.graph._backend import Backend
from jax_ops.graph._entries import Miss
from jax_ops.graph._evaluate import evaluate
from jax_ops.graph._explanation import Explanation
from jax_ops.graph._graph import Graph, Options, Session
from jax_ops.graph._nodes import weights_of
from jax_ops.graph._registry import Choice

_CACHED_SIGNATURES = 256
_CONSTANT_ELEMENTS = 4096
# For errors of tracing, by the name of their class, since Flax may not be installed.
_HINTS = {
    "ConcretizationTypeError": "optimize_for traces floats as it does arrays. Name one that "
    "must stay a Python number in static_argnames, or close over it.",
    "TraceContextError": "Under optimize_for the variables of a module that is closed over are "
    "constants. To update them, pass the module as an argument.",
}


def optimize_for(
    fn: Callable[..., object],
    backend: Choice | Sequence[Choice] = "default",
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    **options: object,
) -> "Optimized":
    """Returns `fn`, jitted, with the loops, batches and layers that gain replaced by kernels.

    For other replacements, `backend` is a name, a `Backend`, a loaded library, or a list of those
    to run in order. Each gets the options that it declares. The static and donated arguments are as
    for `jax.jit`.

    Arrays and floats among the arguments are traced; other values, ints too, are static. The arrays
    that `fn` closes over are its weights. They are a snapshot, taken at the first call: after
    changing them, call `optimize_for` again.

        fast = optimize_for(model)
        y = fast(x)
        print(fast.explain(x))
    """
    if not callable(fn):
        raise TypeError(f"optimize_for takes a function or a module, not {fn!r:.60}")
    backends = _registry.resolve(backend)
    declared = sorted({name for each in backends for name in each.options})
    if unknown := [name for name in options if name not in declared]:
        names = " or ".join(f"'{each.name}'" for each in backends)
        raise TypeError(
            f"optimize_for: {unknown[0]!r} is no option of the back end {names}. "
            f"The options are: {', '.join(declared) or 'none'}"
        )
    chain = [(b, {k: options.get(k, v) for k, v in b.options.items()}) for b in backends]
    choices = static_argnums, static_argnames, donate_argnums, donate_argnames
    static_argnums, static_argnames, donate_argnums, donate_argnames = map(_reusable, choices)
    if any(choice is not None for choice in choices):
        jax.jit(  # For its checks.
            fn,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
        )
    static = Chosen(fn, static_argnums, static_argnames)
    return Optimized(fn, chain, static, Chosen(fn, donate_argnums, donate_argnames))


def _reusable(choice: Numbers | Names) -> Any:
    """Any collection or generator as a tuple, since jax.jit and Chosen both read it."""
    if isinstance(choice, Iterable) and not isinstance(choice, str | np.ndarray | jax.Array):
        return tuple(choice)
    return choice


@dataclass(frozen=True)
class _Plan:
    signature: CallTypes
    snapshot: list[jax.Array]  # The weights as the function read them.
    weights: list[jax.Array]  # As the back ends left them.
    replaced: list[jax.Array]  # Those of the snapshot that other weights were precomputed from.
    run: jax.stages.Wrapped  # It takes `weights`, and then the traced arguments.
    updates: bool  # Whether `run` returns a pair: the result, and the new values of variables.
    explain: Callable[[], Explanation]
    # If no argument is static, donated or updated: `run` for the arguments as the user gives them.
    direct: Callable[..., Any] | None


class _UnknownSignature(Exception):
    """A plan's `direct` was given arguments that it has not been traced for."""


_is_planned = ContextVar("is_planned", default=False)  # The arguments are known to fit the plan.


def _with_weights(function: Callable[..., object], held: Sequence[jax.Array]) -> Callable[..., Any]:
    """The function, jitted, with its first argument given.

    Passing an array takes a microsecond, so a few numbers are better off as constants.
    """
    is_free = all(not jaxprs.is_tracer(x) and not getattr(x, "committed", False) for x in held)
    if is_free and sum(x.size for x in held) <= _CONSTANT_ELEMENTS:
        return jax.jit(functools.partial(function, held))
    return functools.partial(jax.jit(function), held)


class Optimized:
    """The function that `optimize_for` returns."""

    def __init__(
        self,
        fn: Callable[..., object],
        chain: Sequence[tuple[Backend, Options]],
        static: Chosen,
        donated: Chosen,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        if not inspect.isroutine(fn):
            self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self._fn, self._chain, self._static, self._donated = fn, chain, static, donated
        self._plans: OrderedDict[tuple[object, ...], _Plan] = OrderedDict()
        self._only: _Plan | None = None  # While all calls have had one signature.
        self._shared = _weights.Shared()
        self._settings = replace(Settings.of(fn), is_asked_for=False, is_for_jit=True)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        is_eager = _jax.is_eager()
        # Finding a plan takes microseconds for each leaf. jit's own cache does it far faster.
        if is_eager and (only := self._only) and only.direct:
            try:
                return only.direct(*args, **kwargs)
            except (_UnknownSignature, TypeError, OverflowError):
                self._only = None
        plan, arrays = self._plan((args, kwargs))
        if is_eager and plan.direct:
            self._only, token = plan if len(self._plans) == 1 else None, _is_planned.set(True)
            try:
                return plan.direct(*args, **kwargs)
            finally:
                _is_planned.reset(token)
        result = plan.run(plan.weights, *arrays)
        if plan.updates:
            result, values = result
            _state.update((args, kwargs), values)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> "Optimized | MethodType":
        return self if instance is None else MethodType(self, instance)

    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """What a call with these arguments replaces. ShapeDtypeStructs may stand for arrays."""
        return self._plan((args, kwargs))[0].explain()

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program to inspect. It takes a list of the weights, and then the flat arguments."""
        plan, arrays = self._plan((args, kwargs))
        return plan.run.lower(plan.weights, *arrays)

    def free_replaced_weights(self) -> int:
        """Deletes the weights that no signature so far reads, and returns how many bytes they had.

        Those are the float arrays that `int8=True` has replaced. As after a donation, nothing else
        can use them. New signatures still work, if they use the weights as the earlier ones do
        and index none with brackets, for which JAX wants the array itself.
        """
        plans = self._plans.values()
        read = {id(array) for plan in plans for array in plan.weights}
        replaced = {id(a): a for plan in plans for a in plan.replaced if id(a) not in read}
        alive = [array for array in replaced.values() if not array.is_deleted()]
        for array in alive:
            array.delete()
        return sum(array.nbytes for array in alive)

    def _plan(self, arguments: Arguments) -> tuple[_Plan, list[object]]:
        leaves, traced, tree = flatten(arguments, self._static)
        arrays = [leaf for leaf, on in zip(leaves, traced) if on]
        types = [
            (getattr(leaf, "aval", None) or jax.typeof(leaf)) if on else (type(leaf), leaf)
            for leaf, on in zip(leaves, traced)
        ]
        items = 1 if _jax.is_eager() else _jax.enclosing_items()
        key: tuple[object, ...] = (tree, jaxprs.trace_context(), items, *types)
        try:
            plan = self._plans.get(key)
        except TypeError as error:
            raise TypeError(
                f"optimize_for: an argument of {self.__name__} is neither an array nor hashable "
                f"({error}). Make it a pytree that is not static, or close over it"
            ) from None
        if plan:
            return plan, arrays
        static = {k: leaf for k, (leaf, on) in enumerate(zip(leaves, traced)) if not on}
        session = Session(_weights.Weights(self._shared), self._settings, items)
        signature = CallTypes(tree, static, list(map(jax.typeof, arrays)))
        plan = self._make(signature.with_flags_for(self._call), session)
        # A tracer that the function closes over is good for this call alone.
        if not session.reads_tracers:
            self._plans[key] = plan
            if len(self._plans) > _CACHED_SIGNATURES:
                self._plans.popitem(last=False)
        return plan, arrays

    def _call(self, arguments: Arguments) -> object:
        return _state.call(self._fn, arguments)

    def _trace(
        self, signature: CallTypes, session: Session
    ) -> tuple[Jaxpr, tuple[object, dict[int, object]]]:
        def trace() -> tuple[Jaxpr, Any]:
            def flat(*arrays: jax.Array) -> object:
                return self._call(signature.arguments(arrays))

            flat.__name__ = self.__name__
            return jax.make_jaxpr(flat, return_shape=True)(*signature.types)

        catch, first = maps.Catch(self._settings), self._chain[:1]
        try:
            if not any(backend._catches_vmap(options) for backend, options in first):
                return trace()
            traced = maps.traced(catch, trace)
            session.misses += [Miss(first[0][0].name, "vmap", *miss) for miss in catch.misses]
            return traced
        except Exception as error:
            for name in _HINTS.keys() & {kind.__name__ for kind in type(error).__mro__}:
                error.add_note(_HINTS[name])
            if "Reverse-mode differentiation does not work for lax.while_loop" in str(error):
                error.add_note("Or wrap the loop's function in jo.kernel, which has that mode.")
            if "has been deleted" in str(error):
                error.add_note("If free_replaced_weights did that, make such a call before it.")
            raise

    def _make(self, signature: CallTypes, session: Session) -> _Plan:
        jaxpr, (shapes, updates) = self._trace(signature, session)
        with jaxprs.outside_traces(), policy(None):
            start = time.perf_counter()
            graph = Graph(jaxpr, session)
            snapshot = list(session.weights.read)
            for backend, options in self._chain:
                _partition.apply(backend, MappingProxyType(options), graph, session)
            graph._drop_unread()
            session.weights.forget_contents()
            weights, types = weights_of([graph]), jaxpr.out_avals
            seconds = time.perf_counter() - start
        if not session.reads_tracers:
            self._check_snapshot(signature, snapshot)
        results = jax.tree.structure((shapes, updates) if updates else shapes)

        def run(held: Sequence[jax.Array], *values: jax.Array) -> object:
            outputs = evaluate(graph, dict(zip(weights, held)), *values)
            return jax.tree.unflatten(results, map(jaxprs.like, outputs, types))

        def direct(held: Sequence[jax.Array], /, *args: object, **kwargs: object) -> object:
            if not _is_planned.get():
                raise _UnknownSignature
            return run(held, *jax.tree.leaves((args, kwargs)))

        run.__name__ = direct.__name__ = self.__name__
        explain = functools.partial(Explanation, graph, session.edits, session.misses, seconds)
        held = list(weights.values())
        for array in held:
            if isinstance(array, jax.Array) and not jaxprs.is_tracer(array) and array.is_deleted():
                raise RuntimeError(
                    f"optimize_for: {self.__name__} reads a weight of shape {array.shape} that has "
                    "been deleted. Make such a call once before free_replaced_weights"
                )
        donated = self._donate(signature, updates)
        jitted = jax.jit(run, donate_argnums=[1 + k for k in donated])
        is_plain = not (signature.static or donated or updates)
        replaced = [array for array in snapshot if id(array) in session.weights.sources]
        fast = _with_weights(direct, held) if is_plain else None
        return _Plan(signature, snapshot, held, replaced, jitted, bool(updates), explain, fast)

    def _donate(self, signature: CallTypes, updates: Mapping[int, object]) -> list[int]:
        """The places of the donated arrays among those that are traced."""
        if not self._donated.numbers and not self._donated.names:
            return []
        marks = [object() for _ in signature.types]
        arguments = signature.arguments(marks)
        kept: list[object] = [self._donated.map(lambda _: None, arguments)]
        if updates:  # A module that is updated in place lives on, and needs its other variables.
            kept += _state.unchanged(arguments, updates)
        ids = set(map(id, jax.tree.leaves(kept)))
        return [k for k, mark in enumerate(marks) if id(mark) not in ids]

    def _check_snapshot(self, signature: CallTypes, snapshot: Sequence[jax.Array]) -> None:
        """Refuses a new signature that would have newer weights than the others.

        Two signatures may rightly read different arrays, but two traces of one may not. So where
        there is doubt, the earlier signature that is most like this one is traced again.
        """
        plans = [p for p in self._plans.values() if _weights.may_have_changed(p.snapshot, snapshot)]
        if not plans:
            return
        earlier = max(reversed(plans), key=lambda plan: plan.signature.static == signature.static)
        now = Session(_weights.Weights(self._shared), self._settings)
        # One from inside a shard_map, for example, cannot be traced outside it.
        with contextlib.suppress(Exception):
            Graph(self._trace(earlier.signature, now)[0], now)
        if (weight := _weights.changed(earlier.snapshot, now.weights.read)) is not None:
            raise RuntimeError(
                f"optimize_for: a weight of {self.__name__}, of shape {weight.shape}, has changed "
                "since the first call. Arguments of earlier shapes get the old weights, and these "
                "would get the new. Call optimize_for again, or pass the weights as an argument"
            )
