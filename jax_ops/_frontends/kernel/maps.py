"""Catches `jax.vmap` while a function is traced, where its item is still there to be compiled.

Once vmap has batched a function, its branches are selects, its while loops wait for all items, and
a library's counters are shared. So within `catching`, `vmap(f)` becomes `vmap(kernel(f))` where
that is expected to win.

JAX has no hook for this. We wrap the one function that vmap calls. The wrapper does nothing outside
`catching`, and is not installed under a JAX that lacks the function.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
from jax.extend import linear_util

from jax_ops._base import _jax, jaxprs
from jax_ops._compiler import Unsupported
from jax_ops._frontends.kernel import format2, regions
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.tracing import policy

T = TypeVar("T")

_batching = _jax.private("jax._src.interpreters.batching", "vmap inside a kernel")


@dataclass
class Catch:
    settings: Settings
    # Why each vmap that has a loop was left to JAX, with the source of that loop.
    misses: list[tuple[str, str]] = field(default_factory=list)
    traces: list[object] = field(default_factory=list)  # In which the items were traced.


_catch: ContextVar[Catch] = ContextVar("catch")


def traced(catch: Catch, trace: Callable[[], T]) -> T:
    """Calls `trace` with vmap caught. If that fails, as for a function which lets an unmapped value
    out of a vmap by a side effect, it calls it again without."""
    if not format2.is_loaded(catch.settings.identifier):
        try:
            with _catching(catch):
                result = trace()
        except Exception:
            if not catch.traces:
                raise
        else:
            # JAX takes a tracer that has leaked for a constant, and says so only when that is used.
            first = next(iter(result), None) if isinstance(result, tuple) else result
            consts = getattr(first, "consts", ())
            if not any(_jax.trace_of(x) is each for x in consts for each in catch.traces):
                return result
        finally:
            catch.traces.clear()
    with policy(None):
        return trace()


@contextmanager
def _catching(catch: Catch) -> Iterator[None]:
    _install()
    settings, token = catch.settings, _catch.set(catch)
    try:
        with policy((settings.strict, settings.max_steps, settings.is_for_jit)):
            yield
    finally:
        _catch.reset(token)


@functools.cache
def _install() -> None:
    try:
        original = _batching.batch
    except (ImportError, AttributeError):
        return

    @functools.wraps(original)
    def batch(function: Any, axis: _jax.Axis, dims: Any, *args: Any, **kwargs: Any) -> Any:
        catch = _catch.get(None) if policy.value else None
        if catch and _is_plain(axis, dims):
            if isinstance(function, linear_util.WrappedFun):
                function = linear_util.transformation2(_caught)(function, catch, axis, tuple(dims))
            else:
                function = functools.partial(_caught, function, catch, axis, dims)
        return original(function, axis, dims, *args, **kwargs)

    _batching.batch = batch


def _is_plain(axis: _jax.Axis, dims: object) -> bool:
    is_many = jax.export.is_symbolic_dim(axis.size) or axis.size > 1
    are_axes = isinstance(dims, list | tuple) and all(d is None or type(d) is int for d in dims)
    return is_many and are_axes


def _caught(
    function: Callable[..., Sequence[Any]],
    catch: Catch,
    axis: _jax.Axis,
    dims: Sequence[int | None],
    *args: Any,
) -> Sequence[Any]:
    """It runs under the real vmap. What is not mapped may be any object, and is closed over."""
    places = [k for k, dim in enumerate(dims) if dim is not None]
    arrays, results = [args[k] for k in places], list[Any]()
    if not arrays or not all(isinstance(x, jax.Array) and not _jax.is_ref(x) for x in arrays):
        return function(*args)
    made: dict[int, int] = {}  # For each result that the jaxpr gives, its place there.

    def item(*xs: jax.Array) -> list[jax.Array]:
        catch.traces.append(_jax.trace_of(xs[0]))
        given, passed = dict(zip(places, xs)), {id(x): whole for x, whole in zip(xs, arrays)}
        results.extend(function(*(given.get(k, x) for k, x in enumerate(args))))
        passed |= {id(x): x for x in args}
        own = [(k, y) for k, y in enumerate(results) if jaxprs.is_tracer(y) and id(y) not in passed]
        made.update((k, place) for place, (k, _) in enumerate(own))
        results[:] = [None if k in made else passed.get(id(y), y) for k, y in enumerate(results)]
        return [y for _, y in own]

    item.__name__ = item.__qualname__ = catch.settings.name
    jaxpr = jax.make_jaxpr(item)(*arrays)
    items = axis.size if type(axis.size) is int else regions.MANY
    try:
        settings = replace(catch.settings, is_asked_for=False, is_alone=False)
        run: Callable[..., Sequence[Any]] = regions.compiled(settings, jaxpr, [items], is_map=True)
    except Unsupported as reason:
        run = jaxprs.as_function(jaxpr)
        loops = (e for e in _jax.equations(jaxpr) if e.primitive.name in regions.LOOPS)
        if loop := next(loops, None):
            catch.misses.append((str(reason), jaxprs.source(loop)))
    values = run(*arrays)
    return [values[made[k]] if k in made else y for k, y in enumerate(results)]
