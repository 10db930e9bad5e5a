"""Traces a function, has back ends rewrite it, and runs the result."""

import functools
import inspect
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops.graph import _partition, _registry, _state
from jax_ops.graph._backend import Backend
from jax_ops.graph._evaluate import evaluate
from jax_ops.graph._explanation import Explanation
from jax_ops.graph._graph import Graph, Session
from jax_ops.graph._nodes import weights_of

_CACHED_SIGNATURES = 256
_TRACED = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, float, complex)
# For errors of tracing, by the name of their class, since Flax may not be installed.
_HINTS = {
    "ConcretizationTypeError": "optimize_for traces floats as it does arrays. Close over one "
    "that must stay a Python number.",
    "TraceContextError": "Under optimize_for the variables of a module that is closed over are "
    "constants. To update them, pass the module as an argument.",
}


def optimize_for(fn: Callable[..., Any], backend: Any = "default", **options: Any) -> "Optimized":
    """Returns `fn`, jitted, with parts of its graph replaced by a back end.

    `backend` is a name, a `Backend`, a loaded library, or a list of those to run in order. Each
    gets the options that it declares.

    Arrays and floats among the arguments are traced; other values, ints too, are static. The arrays
    that `fn` closes over are its weights. They are a snapshot, taken at the first call with each
    signature: after changing them, call `optimize_for` again.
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
    return Optimized(fn, chain)


@dataclass(frozen=True)
class _Plan:
    graph: Graph
    seconds: float
    weights: list[Any]
    run: Any  # Jitted. It takes the weights, and then the traced arguments.
    updates: bool  # Whether `run` returns a pair: the result, and the new values of variables.


class Optimized:
    """The function that `optimize_for` returns."""

    def __init__(
        self, fn: Callable[..., Any], chain: Sequence[tuple[Backend, Mapping[str, Any]]]
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        if not inspect.isroutine(fn):
            self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self._fn, self._chain = fn, chain
        self._plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self._derived: WeakValueDictionary[Any, jax.Array] = WeakValueDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plan, arrays = self._plan(args, kwargs)
        result = plan.run(plan.weights, *arrays)
        if plan.updates:
            result, values = result
            _state.update(args, kwargs, values)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What a call with these arguments replaces. ShapeDtypeStructs may stand for arrays."""
        plan, _ = self._plan(args, kwargs)
        return Explanation(plan.graph, plan.seconds)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program to inspect. It takes a list of the weights, and then the flat arguments."""
        plan, arrays = self._plan(args, kwargs)
        return plan.run.lower(plan.weights, *arrays)

    def _plan(self, args: Any, kwargs: Any) -> tuple[_Plan, list[Any]]:
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        traced = [isinstance(leaf, _TRACED) for leaf in leaves]
        arrays = [leaf for leaf, on in zip(leaves, traced) if on]
        types = (jax.typeof(leaf) if on else (type(leaf), leaf) for leaf, on in zip(leaves, traced))
        key: Any = (tree, jaxprs.trace_context(), *types)
        try:
            plan = self._plans.get(key)
        except TypeError as error:
            raise TypeError(
                f"optimize_for: an argument of {self.__name__} is neither an array nor hashable "
                f"({error}). Make it a pytree, or close over it"
            ) from None
        if plan:
            return plan, arrays

        def flat(*values: Any) -> Any:
            given = iter(values)
            args, kwargs = tree.unflatten(next(given) if on else x for x, on in zip(leaves, traced))
            return _state.call(self._fn, args, kwargs)

        plan = self._make(flat, arrays)
        # A tracer that the function closes over is good for this call alone.
        if not plan.graph._session.reads_tracers:
            self._plans[key] = plan
            if len(self._plans) > _CACHED_SIGNATURES:
                self._plans.popitem(last=False)
        return plan, arrays

    def _make(self, flat: Callable[..., Any], arrays: Sequence[Any]) -> _Plan:
        flat.__name__ = self.__name__
        try:
            jaxpr, (shapes, updates) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
        except Exception as error:
            for name in _HINTS.keys() & {kind.__name__ for kind in type(error).__mro__}:
                error.add_note(_HINTS[name])
            raise
        start = time.perf_counter()
        with jaxprs.outside_traces():
            graph = Graph(jaxpr, Session(self._derived))
            for backend, options in self._chain:
                _partition.apply(backend, MappingProxyType(options), graph)
        program = graph._program()
        results: Any = jax.tree.structure((shapes, updates) if updates else shapes)
        weights, types = weights_of([program]), jaxpr.out_avals

        def run(held: Sequence[Any], *values: Any) -> Any:
            outputs = evaluate(program, dict(zip(weights, held)), *values)
            return results.unflatten(map(jaxprs.like, outputs, types))

        run.__name__ = self.__name__
        seconds = time.perf_counter() - start
        return _Plan(graph, seconds, list(weights.values()), jax.jit(run), bool(updates))
