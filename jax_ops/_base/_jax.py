"""All that differs between the supported versions of JAX, or is not part of its stable API."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax._src.core import get_axis_env
from jax._src.interpreters.partial_eval import convert_constvars_jaxpr
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import PartitionSpec

Aval = Any  # jax.core.ShapedArray, whose attributes vary.
Jaxpr = Any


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
    jaxpr = convert_constvars_jaxpr(closed.jaxpr)
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Every equation, those inside jit, scan and the like included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def new_primitive(name: str, abstract_eval: Callable[..., Any]) -> Any:
    """A primitive with several results, which runs eagerly by compiling itself."""
    primitive = jax.extend.core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(lambda *args, **params: xla.apply_primitive(primitive, *args, **params))
    return primitive


def lower_as(primitive: Any, expand: Callable[..., Any]) -> None:
    """Lowers to the JAX code `expand(platform, devices, *operands, **params)`.

    `devices` is how many the compiler may still partition the operation over.
    """

    def rule_for(platform: str) -> Callable[..., Any]:
        def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
            devices = _automatic_devices(ctx.module_context.axis_context)
            function = lambda *arrays: expand(platform, devices, *arrays, **params)  # noqa: E731
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

        return rule

    for platform in ("cpu", "cuda", "tpu", "rocm"):
        mlir.register_lowering(primitive, rule_for(platform), platform=platform)
    mlir.register_lowering(primitive, rule_for("this platform"))


def _automatic_devices(context: Any) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = [n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes]
        return int(np.prod(sizes))
    return getattr(context, "num_devices", 1)


def def_batching(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(axis, operands, dims, **params)` is called only where some operand is mapped."""

    def batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return rule(axis, operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def with_mapped_axis(aval: Aval, axis: Any) -> Aval:
    """The type that `aval` has outside a vmap, where the mapped axis leads."""
    return jax.extend.core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)


def array_type(peers: Sequence[Aval], shape: Sequence[Any], dtype: np.dtype) -> Aval:
    """An unsharded type on the mesh of `peers`, varying over the manual axes that they do."""
    if not peers:
        return jax.core.ShapedArray(tuple(shape), dtype)
    peer = max(peers, key=lambda aval: (len(varying_axes(aval)), not aval.sharding.mesh.empty))
    sharding = peer.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return peer.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def varying_axes(aval: Aval) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def vary(array: Any, axes: frozenset[Any]) -> Any:
    """Marks an array inside shard_map as varying over these axes too."""
    missing = axes - varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def mesh_axes_of_vmap() -> frozenset[Any]:
    """The explicit mesh axes that enclosing vmaps map over, and so hide from types."""
    return frozenset(get_axis_env().explicit_mesh_axis_names)


def known_size(array: Any) -> float:
    """For comparing sizes. A symbolic one counts as larger than any number."""
    return array.size if isinstance(array.size, int) else float("inf")


def zeros(aval: Aval) -> Any:
    return ad.zeros_like_aval(aval)


def option(name: str) -> Any:
    return getattr(jax.config, name)


def is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


def has_cuda_device() -> bool:
    """Starts JAX's back ends, if a CUDA plugin is installed."""
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13, 14)):
        return False
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False
