"""All that differs between the supported versions of JAX, or is not part of its stable API."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn

import jax
import jax.extend.core
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

Aval = Any  # jax.core.ShapedArray, whose attributes vary.
Jaxpr = Any
Equation = Any
Axis = Any  # What a batching rule is told of the mapped axis.
MaybeLinear = Any  # In a transpose rule: an array, or a placeholder that has its `aval`.


class _Moved:
    """Stands for a name that this version of JAX lacks, and raises when it is used."""

    def __init__(self, path: str, feature: str) -> None:
        self._problem = (
            f"{feature} needs {path}, which JAX {jax.__version__} does not have. The rest of "
            "jax_ops works. Upgrade jax-ops, or install an older JAX"
        )

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ImportError(self._problem)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()

    __instancecheck__ = __getitem__ = __call__


def private(paths: str | Sequence[str], feature: str) -> Any:
    """What the first of these dotted names stands for. If none exists, only `feature` breaks."""
    paths = [paths] if isinstance(paths, str) else paths
    for path in paths:
        with suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)
    return _Moved(paths[0], feature)


def require(*values: object) -> None:
    """Raises if `private` did not find one of these."""
    for value in values:
        if isinstance(value, _Moved):
            value()


_get_axis_env = private("jax._src.core.get_axis_env", "Sharding an op over explicit axes")
_convert_constvars = private(
    "jax._src.interpreters.partial_eval.convert_constvars_jaxpr", "Differentiating an op"
)
_dce_jaxpr = private("jax.interpreters.partial_eval.dce_jaxpr", "Differentiating an op")
_apply_primitive = private("jax.interpreters.xla.apply_primitive", "Running an op without jit")
_batchers = private("jax.interpreters.batching.fancy_primitive_batchers", "jax.vmap of an op")


class Traced:
    """A function of arrays as a jaxpr, less whatever its results do not need."""

    def __init__(self, function: Callable[..., Any], avals: Sequence[Aval]) -> None:
        closed, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*avals)
        self._tree: Any = jax.tree.structure(shapes)
        self.jaxpr, used = _eliminate_dead_code(closed)
        count = len(used) - len(avals)
        self._consts = [const for const, live in zip(closed.consts, used[:count]) if live]
        self.reads: list[bool] = used[count:]

    def __call__(self, *arrays: Any) -> Any:
        """Arrays that it does not read may be None."""
        live = [array for array, read in zip(arrays, self.reads) if read]
        return self._tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *self._consts, *live))


def _eliminate_dead_code(closed: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    """Returns a jaxpr whose first inputs are the live constants, and which inputs are live."""
    jaxpr = _convert_constvars(closed.jaxpr)
    return _dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, those inside jit, scan and the like included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def new_primitive(name: str, abstract_eval: Callable[..., Any], subject: str = "") -> Primitive:
    """A primitive with several results, which runs eagerly by compiling itself.

    `jax_debug_nans` blames the parameter named `subject`.
    """

    def run(*arrays: jax.Array, **params: object) -> Sequence[jax.Array]:
        try:
            return _apply_primitive(primitive, *arrays, **params)
        except FloatingPointError as error:
            blamed = str(error).replace(name, repr(params[subject]) if subject else name, 1)
            raise FloatingPointError(blamed) from None

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run)
    return primitive


# While it is true, a program for the CPU gets the CUDA kernels, under targets whose names end in
# "_simulated". The tests' GPU simulator serves those. It is part of the keys of JAX's caches.
simulating_cuda = jax.make_user_context(False)


EXPANSIONS: dict[object, Callable[..., Any]] = {}  # What `lower_as` was given, by primitive.


def lower_as(primitive: Primitive, expand: Callable[..., Any]) -> None:
    """Lowers to the JAX code `expand(platform, devices, *operands, **params)`.

    `devices` is how many the compiler may still partition the operation over.
    """
    EXPANSIONS[primitive] = expand

    def rule_for(platform: str) -> Callable[..., Any]:
        def rule(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: object) -> Any:
            devices = _automatic_devices(ctx.module_context.axis_context)
            chosen = "cuda" if platform == "cpu" and simulating_cuda.value else platform
            function = lambda *arrays: expand(chosen, devices, *arrays, **params)  # noqa: E731
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

        return rule

    for platform in ("cpu", "cuda", "tpu", "rocm"):
        mlir.register_lowering(primitive, rule_for(platform), platform=platform)
    mlir.register_lowering(primitive, rule_for("this platform"))


def _automatic_devices(context: object) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = [n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes]
        return int(np.prod(sizes))
    return getattr(context, "num_devices", 1)


def def_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(axis, operands, dims, **params)` is called only where some operand is mapped."""

    def batch(
        axis: Axis, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: object
    ) -> Any:
        if any(dim is not None for dim in dims):
            return rule(axis, operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    if not isinstance(_batchers, _Moved):  # Otherwise vmap reports that it has no rule.
        _batchers[primitive] = batch


def with_mapped_axis(aval: Aval, axis: Axis) -> Aval:
    """The type that `aval` has outside a vmap, where the mapped axis leads."""
    return jax.extend.core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)


def array_type(peers: Sequence[Aval], shape: Sequence[Any], dtype: np.dtype) -> Aval:
    """An unsharded type on the mesh of `peers`, varying over the manual axes that they do."""
    if not peers:
        return jax.core.ShapedArray(tuple(shape), dtype)
    peer = max(peers, key=lambda aval: (len(varying_axes(aval)), not aval.sharding.mesh.empty))
    sharding = peer.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return peer.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    return aval.manual_axis_type.varying


def vary(array: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Marks an array inside shard_map as varying over these axes too."""
    missing = axes - varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def mesh_axes_of_vmap() -> frozenset[Hashable]:
    """The explicit mesh axes that enclosing vmaps map over, and so hide from types."""
    return frozenset(_get_axis_env().explicit_mesh_axis_names)


def known_size(array: Any) -> float:
    """For comparing sizes. A symbolic one counts as larger than any number."""
    return array.size if isinstance(array.size, int) else float("inf")


def zeros(aval: Aval) -> Any:
    return ad.zeros_like_aval(aval)


def compiles_more_loops() -> bool:
    """Whether XLA makes one function of most loops on a CPU, and not only of the smallest."""
    return jax.__version_info__ >= (0, 12)


def option(name: str) -> Any:
    return getattr(jax.config, name)


def is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref)


def has_cuda_device() -> bool:
    """Starts JAX's back ends, if a CUDA plugin is installed."""
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13, 14)):
        return False
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def off_mesh() -> AbstractContextManager[object]:
    """What is traced in here has no mesh, and so can serve inside and outside of any."""
    return jax.sharding.use_abstract_mesh(_NO_MESH)


def call_off_mesh(
    function: Callable[..., Any], operands: Sequence[Any], types: Sequence[Aval]
) -> Any:
    """At lowering, runs such code on arrays of a mesh, such as those that vary in a shard_map."""
    if all(jax.typeof(x).sharding.mesh.empty for x in operands):
        return function(*operands)
    return _off_mesh_p.bind(*operands, function=function, types=tuple(types))


def _lower_off_mesh(
    ctx: Any, *operands: mlir.ir.Value, function: Callable[..., Any], types: Sequence[Aval]
) -> Any:
    with off_mesh():
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        return mlir.lower_fun(function)(ctx.replace(avals_in=avals), *operands)


_off_mesh_p = new_primitive("jax_ops_off_mesh", lambda *_, function, types: types)
mlir.register_lowering(_off_mesh_p, _lower_off_mesh)


_cache = private("jax._src.util.cache", "jax_ops.kernel")
_traces = private("jax._src.core.trace_ctx", "jax_ops.kernel")


@functools.cache
def _generations() -> Callable[[], object]:
    return (
        object
        if isinstance(_cache, _Moved)
        else _cache(trace_context_in_key=False)(lambda: object())
    )


def generation() -> object:
    """For the key of a cache that `jax.clear_caches()` must empty."""
    return _generations()()


def is_eager() -> bool:
    """Whether no transform is being traced."""
    return isinstance(_traces, _Moved) or _traces.is_top_level()


def enclosing_items() -> int | None:
    """How many items the vmaps around this code have. None if a jit or a loop may hide them all."""
    trace, items = None if isinstance(_traces, _Moved) else _traces.trace, 1
    while trace is not None:
        if hasattr(trace, "frame"):
            return items if items > 1 else None
        size = getattr(getattr(trace, "axis_data", None), "size", 1)
        trace, items = (
            getattr(trace, "parent_trace", None),
            items * (size if type(size) is int else 1),
        )
    return items


def trace_of(value: object) -> object:
    return getattr(value, "_trace", None)


def has_named_axes() -> bool:
    return not isinstance(_get_axis_env, _Moved) and bool(_get_axis_env().axis_sizes)


def is_on_mesh(value: object) -> bool:
    return not getattr(getattr(jax.typeof(value), "sharding", None), "mesh", _NO_MESH).empty


_NO_MESH = jax.sharding.AbstractMesh((), ())
