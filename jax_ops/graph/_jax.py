"""What the graph layer needs of JAX that is private, or differs between versions."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax._src import config, core, sharding_impls, source_info_util

Params = Mapping[str, Any]

# Leaves any enclosing trace, so that a back end's arithmetic on weights gives arrays.
outside_traces = core.eval_context

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_BUILTIN_RULES = ("relu", "_softmax", "_logsumexp_impl")
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "remat2": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as x64, the mesh and the matmul precision."""
    return config.trace_context()


def unpack(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bodies(op: str, params: Params) -> Sequence[Any]:
    """The jaxprs that the walk enters."""
    if op == "cond":
        # A choice by platform may hold code that only one platform can lower.
        return () if params.get("branches_platforms") else params["branches"]
    if op == "jit" and not _has_only_shardings(params):
        return ()
    return [params[key] for key in _BODIES.get(op, ())]


def _has_only_shardings(params: Params) -> bool:
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not params["compiler_options_kvs"] and all(layout is None for layout in layouts)


def jit_shardings(params: Params) -> tuple[list[Any], list[Any]]:
    """Of the arguments and of the results, with None where there is none."""

    def given(key: str) -> list[Any]:
        return [None if isinstance(s, sharding_impls.UnspecifiedValue) else s for s in params[key]]

    return given("in_shardings"), given("out_shardings")


def inlined_body(op: str, params: Params) -> Any:
    """The jaxpr of a call that means nothing but its body, or None."""
    if op == "closed_call":
        return params["call_jaxpr"]
    if op == "jit" and _has_only_shardings(params):
        arguments, results = jit_shardings(params)
        if all(sharding is None for sharding in (*arguments, *results)):
            return params["jaxpr"]
    return None


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def bind(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def source(equation: Any) -> str:
    """The innermost line outside JAX that made an equation."""
    return source_info_util.summarize(equation.source_info)


def builtin_rule(op: str, params: Params) -> str | None:
    """The function's name, if this is JAX's relu, softmax or logsumexp with its own rule."""
    if op != "custom_jvp_call":
        return None
    body = unpack(params["call_jaxpr"])[0]
    places = [item.debug_info.func_src_info or "" for item in (body, params["jvp_jaxpr_fun"])]
    name = places[0].partition(" ")[0]
    # A user's rule around one takes on its name and place, and `defjvps` makes a rule inside JAX.
    is_jax = name in _BUILTIN_RULES and all(_JAX_FOLDER in place for place in places)
    return name if is_jax and not _has_custom_jvp(body) else None


def _has_custom_jvp(jaxpr: Any) -> bool:
    here = any(equation.primitive.name == "custom_jvp_call" for equation in jaxpr.eqns)
    return here or any(map(_has_custom_jvp, core.subjaxprs(jaxpr)))


def like(array: Any, aval: Any) -> Any:
    """The array, as weakly typed as `aval`, so that it promotes as the original did."""
    weak = getattr(aval, "weak_type", None)
    if weak is None or jax.typeof(array).weak_type == weak:
        return array
    convert = jax.lax.convert_element_type_p
    return convert.bind(array, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_tracer(value: Any) -> bool:
    return isinstance(value, core.Tracer)


def is_plain_array(aval: Any) -> bool:
    """Whether NumPy can hold a value of this type: not a Ref, a key or a symbolic shape."""
    return (
        isinstance(aval, core.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and all(type(size) is int or not jax.export.is_symbolic_dim(size) for size in aval.shape)
    )


def has_explicit_sharding(aval: Any) -> bool:
    return any(axis is not None for axis in aval.sharding.spec)
