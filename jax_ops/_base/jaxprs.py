"""Reads and replays jaxprs, in ways that hold for every supported version of JAX."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util

from jax_ops._base._jax import EXPANSIONS, Aval, Equation, Jaxpr, equations, private

Params = Mapping[str, Any]  # Each primitive has its own.
Shardings = list[jax.sharding.Sharding | None]
T = TypeVar("T")

_lowerings = private("jax._src.interpreters.mlir._lowerings", "jax_ops.kernel")
_trace_context = private("jax._src.config.trace_context", "jax_ops.kernel or optimize_for")
_context_names = private("jax._src.config.jaxpr_eqn_ctx_names", "jax_ops.kernel")

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# So that an equation's source is a line of the user's, in our reports and in JAX's.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
_BUILTIN_RULES = ("relu", "_softmax", "_logsumexp_impl")
_ONE_BODY = ("jit", "scan", "remat2", "custom_jvp_call", "custom_vjp_call")


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as x64, the mesh and the matmul precision."""
    return _trace_context()


def outside_traces() -> AbstractContextManager[object]:
    """Leaves any enclosing trace, so that arithmetic on arrays gives arrays."""
    return jax.core.eval_context()


def unpack(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def as_function(jaxpr: Jaxpr) -> Callable[..., list[jax.Array]]:
    return functools.partial(jax.core.eval_jaxpr, *unpack(jaxpr))


def walk(
    closed: Jaxpr,
    operands: Sequence[T],
    visit: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Any, Aval], T] = lambda value, _: value,
) -> list[T]:
    """Runs a jaxpr on values of any kind. It skips what no result or effect needs, as XLA does.

    `visit` gives an equation's results from its operands, and `constant` gives what stands for an
    array that the jaxpr holds.
    """
    jaxpr, consts = unpack(closed)
    known = dict(zip(jaxpr.invars, operands, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        known[var] = constant(value, var.aval)

    def read(atom: Any) -> T:
        return constant(atom.val, atom.aval) if is_literal(atom) else known[atom]

    for equation in live_equations(jaxpr):
        results = visit(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def body_of(params: Params) -> Jaxpr:
    """Of a call or a scan."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def bodies(op: str, params: Params) -> Sequence[Jaxpr]:
    """The bodies of a loop, branch or call, if a rewritten body can take their place."""
    if op == "cond":
        # A choice by platform may hold code that only one platform can lower.
        return () if params.get("branches_platforms") else params["branches"]
    if op == "jit" and not _has_only_shardings(params):
        return ()
    if op == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    return [body_of(params)] if op in _ONE_BODY else ()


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


def contexts(equation: Equation) -> dict[str, object]:
    """The settings that were in force where an equation was made, and that go with it."""
    context = equation.ctx
    if hasattr(context, "threefry_partitionable"):  # Older versions give each an attribute.
        names = set(context.__slots__) - {"configs", "__weakref__"}
        return {name: getattr(context, name) for name in names}
    return dict(zip(_context_names(), context.configs))


def has_primitive(jaxpr: Jaxpr, *names: str) -> bool:
    return any(equation.primitive.name in names for equation in equations(jaxpr))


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
    """The innermost line outside JAX and this package that made an equation."""
    return source_info_util.summarize(equation.source_info)


def effect(equation: Equation) -> str:
    """What to tell of an equation that has effects."""
    is_collective = all(type(each).__name__ == "NamedAxisEffect" for each in equation.effects)
    what = "reads across a named axis" if is_collective else "has a side effect"
    return f"{equation.primitive.name} {what}"


def builtin_rule(op: str, params: Params) -> str | None:
    """The function's name, if this is JAX's relu, softmax or logsumexp with its own rule."""
    if op != "custom_jvp_call":
        return None
    body = unpack(params["call_jaxpr"])[0]
    places = [item.debug_info.func_src_info or "" for item in (body, params["jvp_jaxpr_fun"])]
    name = function_name(body)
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


def function_name(jaxpr: Jaxpr) -> str:
    """Of the Python function that it was traced from."""
    return (unpack(jaxpr)[0].debug_info.func_src_info or "").partition(" ")[0]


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


def is_foreign(equation: Equation) -> bool:
    """Whether its primitive is another library's. Such a one may look across the batch of a vmap,
    as Equinox's do to keep one counter for all items, and the code around it then relies on
    that."""
    impl = equation.primitive.impl
    module = inspect.getmodule(impl.func if isinstance(impl, functools.partial) else impl)
    return module is not None and module.__name__.partition(".")[0] not in ("jax", "jax_ops")


def has_own_rule(equation: Equation) -> bool:
    """Whether it is a custom derivative whose rule is not JAX's."""
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name == "custom_vjp_call"
    return _JAX_FOLDER not in (equation.params["jvp_jaxpr_fun"].debug_info.func_src_info or "")


def places_arrays(equation: Equation) -> bool:
    """Whether it says where an array lies."""
    name, params = equation.primitive.name, equation.params
    if name == "device_put":
        # Under jit, JAX heeds a sharding or a memory, and ignores a bare device.
        return not all(
            place is None or isinstance(place, jax.Device) for place in params["devices"]
        )
    if name == "jit":
        return inlined_body(name, params) is None
    return name in ("layout_constraint", "reshard", "sharding_constraint")
