"""What the compiler is told of primitives that its table does not have: ours, and callbacks."""

import dis
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs
from jax_ops._base.jaxprs import Equation
from jax_ops._compiler import Target, Unsupported
from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays, Unavailable
from jax_ops._core.derivatives.linear import derivative_p
from jax_ops._core.primitive import call_p
from jax_ops._frontends.kernel import callees
from jax_ops._native.custom_call import Options

_LONGEST_MESSAGE = 400


@runtime_checkable
class Generated(Protocol):
    """The source of an op whose kernels are generated."""

    def as_maps(self, call: Call, operands: Arrays) -> Arrays: ...
    def inner(self, equation: Equation) -> Sequence[Equation]: ...
    def time(self, call: Call, avals: Sequence[_jax.Aval], items: int, target: Target) -> float: ...


def generated(equation: Equation) -> Generated | None:
    sources = equation.params["call"].op.sources if equation.primitive is call_p else ()
    return next((source for source in sources if isinstance(source, Generated)), None)


def all_equations(jaxpr: _jax.Jaxpr) -> Iterator[Equation]:
    """With those of the generated kernels that it calls."""
    for equation in _jax.equations(jaxpr):
        yield equation
        if source := generated(equation):
            yield from source.inner(equation)


def expander(equation: Equation, platform: str) -> Callable[..., Any]:
    if source := generated(equation):
        return lambda *operands, call: source.as_maps(call, operands)
    if equation.primitive is call_p:
        return partial(callees.op_form, equation, platform)
    if equation.primitive is derivative_p:
        return partial(callees.derivative_form, platform)
    if isinstance(equation.params.get("options"), Options):
        return callees.custom_call_form
    if equation.primitive.name == "pure_callback":
        return _failing(equation)
    return jaxprs.plain_form(equation.primitive)


def own_time(target: Target, equation: Equation, items: int) -> float | None:
    avals = [x.aval for x in equation.invars]
    if source := generated(equation):
        return source.time(equation.params["call"], avals, items, target)
    if equation.primitive is derivative_p:
        with suppress(Unavailable):
            jaxpr = equation.params["linear"].resolve(avals, target.platform).jaxpr
            return _compiler.xla_time(
                jaxpr, [True] * len(jaxpr.invars), items, target, partial(own_time, target)
            )
    if equation.primitive is call_p:  # A kernel that someone wrote is taken to be bound by memory.
        size = sum(
            x.aval.size * x.aval.dtype.itemsize for x in (*equation.invars, *equation.outvars)
        )
        return 2 * (target.dispatch + items * size / target.vector_bytes)
    return None


def as_maps(
    function: Callable[..., Arrays], batch: Shape, shapes: Sequence[Shape], *arrays: jax.Array
) -> Arrays:
    """A function of one item, over leading axes. Its results have these shapes, and so are summed
    along an axis on which they have one element."""
    if not batch:
        return function(*arrays)
    inner = partial(as_maps, function, batch[1:], [shape[1:] for shape in shapes])
    if batch[0] == 1:
        return [jnp.expand_dims(y, 0) for y in inner(*(x[0] for x in arrays))]
    mapped, summed = (
        tuple(n == batch[0] for n in row)
        for row in ([len(x) for x in arrays], [s[0] for s in shapes])
    )
    summed = tuple(not is_stacked for is_stacked in summed)
    jaxpr = jax.make_jaxpr(inner)(*(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays))
    operands = (x if is_mapped else x[0] for x, is_mapped in zip(arrays, mapped))
    results = _compiler.map_p.bind(
        *operands, jaxpr=jaxpr, length=batch[0], mapped=mapped, summed=summed
    )
    return [y[None] if adds else y for y, adds in zip(results, summed)]


def _failing(equation: Equation) -> Callable[..., Arrays]:
    """A callback that has no way to return is how JAX code reports an error, so it becomes a check.

    It is never called. Its message is read from the texts that it holds.
    """
    function = getattr(equation.params["callback"], "callback_func", None)
    code = function.__code__ if inspect.isfunction(function) else None
    names = {instruction.opname for instruction in dis.get_instructions(code)} if code else set()
    if not code or "RAISE_VARARGS" not in names or any(name.startswith("RETURN") for name in names):
        raise Unsupported("pure_callback calls Python")
    held = inspect.getclosurevars(equation.params["callback"].callback_func).nonlocals.values()
    lists = [
        x
        for x in held
        if isinstance(x, list | tuple) and x and all(type(text) is str for text in x)
    ]

    def fail(*operands: jax.Array, **_: object) -> Arrays:
        values: Arrays = [jnp.zeros(y.aval.shape, y.aval.dtype) for y in equation.outvars]
        # As equinox.error_if has it: one integer, which chooses among a list of messages.
        if len(lists) == 1 and [(x.shape, x.dtype.kind) for x in operands] == [((), "i")]:
            for number, text in enumerate(lists[0]):
                values = _compiler.check_p.bind(
                    operands[0] != number, *values, message=text[:_LONGEST_MESSAGE]
                )
        texts = [*_texts(code, function.__doc__), *(x for x in held if type(x) is str)]
        message = f"the callback {code.co_name} raised an error: {' '.join(texts)}"
        return _compiler.check_p.bind(False, *values, message=message[:_LONGEST_MESSAGE])

    return fail


def _texts(code: CodeType, doc: str | None) -> list[str]:
    return [x.strip() for x in code.co_consts if type(x) is str and x != doc]
