"""Reads and replays jaxprs, in ways that hold for every supported version of JAX."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
from jax.extend import core, source_info_util

from jax_ops._base._jax import EXPANSIONS, Aval, Jaxpr, equations, private

Equation: TypeAlias = core.JaxprEqn
Params = Mapping[str, Any]  # Each primitive has its own.
Shardings = list[jax.sharding.Sharding | None]

_lowerings = private("jax._src.interpreters.mlir._lowerings", "jax_ops.kernel")
_trace_context = private("jax._src.config.trace_context", "jax_ops.kernel or optimize_for")

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")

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
    return _trace_context()


def outside_traces() -> AbstractContextManager[object]:
    """Leaves any enclosing trace, so that arithmetic on arrays gives arrays."""
    return jax.core.eval_context()


def unpack(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bodies(op: str, params: Params) -> Sequence[Jaxpr]:
    """The bodies of a loop, branch or call, if a rewritten body can take their place."""
    if op == "cond":
        # A choice by platform may hold code that only one platform can lower.
        return () if params.get("branches_platforms") else params["branches"]
    if op == "jit" and not _has_only_shardings(params):
        return ()
    return [params[key] for key in _BODIES.get(op, ())]


def _has_only_shardings(params: Params) -> bool:
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not params["compiler_options_kvs"] and all(layout is None for layout in layouts)


def jit_shardings(params: Params) -> tuple[Shardings, Shardings]:
    """Of the arguments and of the results, with None where there is none."""

    def given(key: str) -> Shardings:
        return [s if isinstance(s, jax.sharding.Sharding) else None for s in params[key]]

    return given("in_shardings"), given("out_shardings")


def inlined_body(op: str, params: Params) -> Jaxpr | None:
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


def bind(
    equation: Equation, operands: Sequence[jax.typing.ArrayLike], **changed: object
) -> Sequence[jax.Array]:
    """Runs an equation on other operands, and with any `changed` parameters."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        params = primitive.get_bind_params({**equation.params, **changed})
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def nested(equation: Equation) -> Iterator[Equation]:
    """An equation, and all within it."""
    yield equation
    for inner in core.jaxprs_in_params(equation.params):
        yield from equations(inner)


def live_equations(jaxpr: Jaxpr) -> list[Equation]:
    """Those that a result or an effect needs. XLA would run no others."""
    needed, live = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def source(equation: Equation) -> str:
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


def _has_custom_jvp(jaxpr: Jaxpr) -> bool:
    here = any(equation.primitive.name == "custom_jvp_call" for equation in jaxpr.eqns)
    return here or any(map(_has_custom_jvp, core.subjaxprs(jaxpr)))


def like(array: jax.Array, aval: Aval) -> jax.Array:
    """The array, as weakly typed as `aval`, so that it promotes as the original did."""
    weak = getattr(aval, "weak_type", None)
    if weak is None or jax.typeof(array).weak_type == weak:
        return array
    convert = jax.lax.convert_element_type_p
    return convert.bind(array, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_plain_array(aval: Aval) -> bool:
    """Whether NumPy can hold a value of this type: not a Ref, a key or a symbolic shape."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and all(type(size) is int or not jax.export.is_symbolic_dim(size) for size in aval.shape)
    )


def user_line(equation: Equation) -> tuple[str, int] | None:
    """The file and number of that line."""
    match = re.fullmatch(r"(.*?):(\d+)(?::\d+)? \(.*\)", source(equation), re.DOTALL)
    return (match[1], int(match[2])) if match else None


def is_from_jax(jaxpr: Jaxpr) -> bool:
    """Whether it was traced from one of JAX's own functions."""
    return _JAX_FOLDER in (unpack(jaxpr)[0].debug_info.func_src_info or "")


def plain_form(primitive: core.Primitive) -> Callable[..., Any]:
    """A function of the operands and parameters that may compute a primitive from other ones.

    It is the JAX code that the primitive lowers to if there is any, and else its `impl`, which may
    only bind the primitive again.
    """
    if primitive in EXPANSIONS:
        return functools.partial(EXPANSIONS[primitive], "this platform", 1)
    if primitive.name.startswith("call_hi_primitive"):
        return primitive.to_lojax
    rule = getattr(_lowerings.get(primitive), "rule", None)
    if inspect.isfunction(rule) and rule.__name__ == "f_lowered":  # From mlir.lower_fun.
        return inspect.getclosurevars(rule).nonlocals["fun"]
    return primitive.impl
