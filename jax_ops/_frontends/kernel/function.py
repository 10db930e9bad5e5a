"""A kernel with no schema: it takes and gives what the user's function does."""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import jax

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._compiler import Unsupported
from jax_ops._core.definition import Arrays, UserFunction
from jax_ops._core.op import Op
from jax_ops._core.pickling import Remake
from jax_ops._frontends.kernel import maps, regions
from jax_ops._frontends.kernel.around import Around
from jax_ops._frontends.kernel.binding import Bound, bind, check_rules
from jax_ops._frontends.kernel.explanation import Explanation, explain, parts_of
from jax_ops._frontends.kernel.native import MANY
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.targets import default_platform, require_compiler
from jax_ops._frontends.kernel.tracing import item_type, plainly, policy

_MOST_PARTS = 12  # That an explanation lists.
_OF_MAPS = "most of its work is in a vmap, which is a kernel of its own"


@dataclass
class _Traced:
    """The user's function, for the arguments of one call."""

    jaxpr: _jax.Jaxpr
    arrays: list[Any]
    labels: list[str]
    structure: jax.tree_util.PyTreeDef  # Of its results.

    @property
    def is_on_mesh(self) -> bool:
        return any(map(_jax.is_on_mesh, (*self.arrays, *self.jaxpr.consts)))


class KernelFunction:
    """What `jax_ops.kernel` makes of a function. Call it as that function."""

    __module__ = "jax_ops"

    def __init__(
        self, settings: Settings, function: UserFunction, static: Sequence[str], remake: Remake
    ) -> None:
        self._settings, self._function, self._static, self._remake = (
            settings,
            function,
            static,
            remake,
        )
        functools.update_wrapper(self, function, updated=())

        def jitted(settings: Settings) -> Callable[..., Any]:
            @functools.wraps(function, updated=())
            def traced(*args: Any, **kwargs: Any) -> Any:
                return self._apply(settings, args, kwargs)

            # jit keeps a program for each type of arguments, and makes an eager call fast.
            return jax.jit(traced, static_argnames=static, inline=True)

        self._alone, self._within = jitted(replace(settings, is_alone=True)), jitted(settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _jax.option("jax_disable_jit"):
            return self._function(*args, **kwargs)
        return (self._alone if _jax.is_eager() else self._within)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jax_ops.kernel {self._settings.name}>"

    def __reduce__(self) -> Any:
        # A decorated function's name now stands for the kernel, so pickle can find only that by it.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return self._remake.__reduce__()

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How a call with these arguments would run, and how a batch of such calls would.

        `print(kernel.explain(x))` gives the report, and its `.source` the C++ or CUDA.
        """
        settings = replace(self._settings, is_alone=True)
        try:
            traced = self._trace(settings, args, kwargs)
        except Unsupported as error:
            return Explanation(settings.name, 1, str(error))
        whole, reason = _whole(settings, traced)
        if not whole:
            with plainly():
                parts = jax.make_jaxpr(_in_parts(settings, traced)[0])(*traced.jaxpr.in_avals)
            found = list(parts_of(parts))
            lines = Counter(f"{part.summary}, at {source}" for part, source in found)
            notes = tuple(f"{n} x {line}" for line, n in lines.most_common(_MOST_PARTS))
            if str(reason) == _OF_MAPS and found:
                return replace(
                    max(found, key=lambda pair: len(pair[0].source))[0],
                    notes=notes * (len(found) > 1),
                )
            return Explanation(settings.name, 1, str(reason), notes=notes)
        item, count = whole.item, len(traced.arrays)
        mapped = [k < count for k in range(len(item.inputs))]
        alone, many = (explain(item, item.emitter.batch_of(mapped, n)) for n in (1, MANY))
        if alone.refused:
            return alone if many.refused else replace(alone, notes=(f"under vmap: {many.summary}",))
        is_tiny = not settings.strict and item.emitter.estimate(
            default_platform(), item.emitter.batch_of(mapped, 1)
        ).objection(True)
        within = ["within another program: plain JAX, since one item does not repay a call"] * bool(
            is_tiny
        )
        return replace(alone, notes=(*within, f"under vmap: {many.summary}"))

    def _as_op(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Op, list[jax.Array]]:
        """The op that these arguments run, and its own arguments."""
        settings = replace(self._settings, strict=True)
        traced = self._trace(settings, args, kwargs)
        bound = bind(settings, traced.jaxpr, traced.labels)
        return Op(bound.item.definition), bound.operands(traced.arrays)

    def _named(self, count: int, kwargs: dict[str, Any]) -> list[str]:
        """A name for each positional argument that no keyword has."""
        try:
            parameters = inspect.signature(self._function).parameters.values()
            names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        except (TypeError, ValueError):
            names = []
        return [
            names[k] if k < len(names) and names[k] not in kwargs else f"{k:04}"
            for k in range(count)
        ]

    def _trace(self, settings: Settings, args: Sequence[Any], kwargs: dict[str, Any]) -> _Traced:
        """Raises Unsupported if an op cannot take the arguments."""
        keys = self._named(len(args), kwargs)
        given = {**dict(zip(keys, args)), **kwargs}
        paths, structure = jax.tree.flatten_with_path(
            {k: v for k, v in given.items() if k not in self._static}
        )
        avals = [jax.typeof(leaf) for _, leaf in paths]
        for aval in avals:
            _compiler.check_type(aval)

        def trace() -> tuple[_jax.Jaxpr, Any]:
            def run(*arrays: jax.Array) -> Any:
                values = given | jax.tree.unflatten(structure, arrays)
                return self._function(
                    *(values[key] for key in keys), **{key: values[key] for key in kwargs}
                )

            # JAX's errors name the function that is traced, and its line.
            functools.update_wrapper(run, self._function, updated=())
            rest = inspect.Parameter("arrays", inspect.Parameter.VAR_POSITIONAL)
            vars(run)["__signature__"] = inspect.Signature([rest])
            return jax.make_jaxpr(run, return_shape=True)(*map(item_type, avals))

        with _jax.off_mesh():
            jaxpr, shapes = maps.traced(maps.Catch(settings), trace)
        labels = [jax.tree_util.keystr(path) for path, _ in paths]
        return _Traced(jaxpr, [leaf for _, leaf in paths], labels, jax.tree.structure(shapes))

    def _apply(self, settings: Settings, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            traced = self._trace(settings, args, kwargs)
        except Unsupported as error:
            settings.refuse(str(error))
            return self._function(*args, **kwargs)
        whole, reason = _whole(settings, traced)
        if whole and not (traced.is_on_mesh and any(map(regions.is_kernel, whole.item.equations))):
            return traced.structure.unflatten(whole(*traced.arrays))
        if traced.is_on_mesh and (whole or not jaxprs.has_primitive(traced.jaxpr, "while")):
            # Each vmap is a kernel of its own, so that its batch stays sharded.
            result = maps.traced(maps.Catch(settings), lambda: self._function(*args, **kwargs))
            has_kernels = False
        else:
            function, around = _in_parts(settings, traced)
            result, has_kernels = (
                traced.structure.unflatten(function(*traced.arrays)),
                bool(around.kernels),
            )
        if isinstance(reason, Unsupported):
            settings.refuse(str(reason), has_kernels)
        return result


def _whole(settings: Settings, traced: _Traced) -> tuple[Bound | None, Unsupported | str]:
    """The function as one kernel, or else what keeps it from being one, or speaks against that."""
    platform, jaxpr = default_platform(), traced.jaxpr
    try:
        bound = bind(settings, jaxpr, traced.labels)
        check_rules(bound.item)
        if not bound.item.inputs:
            return None, "it has no array among its arguments"
        is_of_maps = regions.is_of_maps(jaxpr)
        if settings.strict or not is_of_maps:
            bound.item.emitter.flattened(platform)
        require_compiler(platform)
    except Unsupported as reason:
        return None, reason
    products = (
        () if settings.strict else filter(None, map(_compiler.large_product, bound.item.equations))
    )
    objection = _OF_MAPS if is_of_maps else next(iter(products), None)
    return (None, objection) if objection else (bound, "")


def _in_parts(settings: Settings, traced: _Traced) -> tuple[Callable[..., Arrays], Around]:
    """The function with a kernel for each region that gains."""
    around, jaxpr = Around(settings), traced.jaxpr
    is_left = traced.is_on_mesh or any(map(jaxprs.is_foreign, _jax.equations(jaxpr)))

    def function(*arrays: jax.Array) -> Arrays:
        with policy(None):
            return jaxprs.as_function(jaxpr)(*arrays) if is_left else around(jaxpr, *arrays)

    if not jaxprs.has_primitive(jaxpr, "while") or jaxpr.effects or not traced.arrays:
        return function, around
    with plainly():
        parts = jaxpr if is_left else jax.make_jaxpr(function)(*jaxpr.in_avals)
    try:
        if jaxprs.has_primitive(parts, "while"):
            # Only as an op does a while loop have reverse mode.
            bound = bind(replace(settings, is_plain=True), parts, traced.labels)
            check_rules(bound.item)
            return bound, around
    except Unsupported:
        pass
    return jaxprs.as_function(parts), around
