"""Runs a program on arrays or tracers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax import lax

from jax_ops._base import jaxprs
from jax_ops.graph import _derivatives
from jax_ops.graph._nodes import (
    Node,
    Program,
    Replacement,
    Value,
    nested_nodes,
    programs,
    weights_of,
)

Weights = Mapping[int, Any]  # What stands for each weight in this trace, by the id of its array.
Body = Callable[..., list[Any]]


def evaluate(program: Program, weights: Weights, *arrays: Any) -> list[Any]:
    known = dict(zip(program.inputs, arrays))

    def read(value: Value) -> Any:
        return known[value] if value in known else weights.get(id(value._array), value._array)

    for node in program.nodes:
        known.update(zip(node.outputs, _run(node, weights, [read(v) for v in node.inputs])))
    return [read(value) for value in program.outputs]


def _run(node: Node, weights: Weights, operands: list[Any]) -> Sequence[Any]:
    if node._replacement:
        with jax.named_scope(node._replacement.name):
            return _run_replacement(node, node._replacement, weights, operands)
    if not node._bodies or not any(body._is_changed() for body in node._bodies):
        return jaxprs.bind(node._equation, operands)
    if node.op.startswith("custom_"):
        return _run_custom_derivative(node, weights, operands)
    # JAX's own functions trace the new bodies, and turn the weights that they read into operands.
    bodies = [partial(evaluate, program, weights) for program in programs(node)]
    return _CONTROL_FLOW[node.op](node.params, operands, *bodies)


def _explicit(node: Node, weights: Weights) -> tuple[list[Any], Callable[..., Body]]:
    """A primitive must not close over tracers, so the weights become last arguments."""
    arrays = weights_of(programs(node))
    count = len(node.inputs)

    def as_function(program: Program) -> Body:
        return lambda *xs: evaluate(program, dict(zip(arrays, xs[count:])), *xs[:count])

    return [weights.get(key, array) for key, array in arrays.items()], as_function


def _run_replacement(
    node: Node, made: Replacement, weights: Weights, operands: list[Any]
) -> Sequence[Any]:
    if made.derivative == "own" or not made.original:
        return evaluate(made.program, weights, *operands)
    extra, as_function = _explicit(node, weights)
    new, original = as_function(made.program), as_function(made.original)
    avals = [jax.typeof(x) for x in (*operands, *extra)]
    is_free = made.derivative == "auto" and not _has_custom_derivative(made.original)

    @cache
    def source(active: tuple[bool, ...]) -> tuple[Body, bool]:
        own = is_free and _derivatives.has_rule(new, avals, active)
        return (new if own else original), own

    reach = partial(_reach, made.original)
    return _derivatives.Borrower(new, source, reach, made.name)(*operands, *extra)


def _has_custom_derivative(program: Program) -> bool:
    return any(
        node.op in ("custom_jvp_call", "custom_vjp_call")
        and not jaxprs.builtin_rule(node.op, node.params)
        for node in nested_nodes(program.nodes)
    )


def _reach(program: Program, chosen: Sequence[bool]) -> tuple[bool, ...]:
    """Which outputs the chosen inputs may affect."""
    reached = {value for value, on in zip(program.inputs, chosen) if on}
    for node in program.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return tuple(value in reached for value in program.outputs)


def _run_custom_derivative(node: Node, weights: Weights, operands: list[Any]) -> Sequence[Any]:
    """The new body gives the value, and the call as it was gives the derivative."""
    extra, as_function = _explicit(node, weights)

    def original(*arrays: Any) -> list[Any]:
        return list(jaxprs.bind(node._equation, arrays[: len(node.inputs)]))

    new = as_function(programs(node)[0])
    reach = partial(_reach, Program(node.inputs, [node], node.outputs))
    function = _derivatives.Borrower(new, lambda _: (original, True), reach, node.op)
    return function(*operands, *extra)


def _scan(params: Any, operands: list[Any], body: Body) -> list[Any]:
    fixed, carried = jaxprs.scan_counts(params)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*operands[:fixed], *carry, *slices)
        return results[:carried], results[carried:]

    settings = {key: params[key] for key in ("length", "reverse", "unroll")}
    first, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
    last, stacked = lax.scan(step, first, sliced, **settings)
    return [*last, *stacked]


def _while(params: Any, operands: list[Any], test: Body, body: Body) -> list[Any]:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return test(*operands[:middle], *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        return body(*operands[middle:end], *carry)

    if not params["cond_jaxpr"].out_avals[0].shape:
        return lax.while_loop(goes_on, step, operands[end:])

    # Under vmap the test gives a flag for each item, and those that have ended stay as they are.
    def step_some(carry: list[Any]) -> list[Any]:
        flags = goes_on(carry)
        return [
            lax.select(lax.broadcast_in_dim(flags, new.shape, range(flags.ndim)), new, old)
            for new, old in zip(step(carry), carry)
        ]

    return lax.while_loop(lambda carry: goes_on(carry).any(), step_some, operands[end:])


def _cond(params: Any, operands: list[Any], *branches: Body) -> list[Any]:
    return lax.switch(operands[0], [partial(branch, *operands[1:]) for branch in branches])


def _checkpoint(params: Any, operands: list[Any], body: Body) -> list[Any]:
    barrier = params["prevent_cse"]
    if params["differentiated"]:
        # This is a backward pass's recomputation, which must not merge with the forward pass.
        operands = lax.optimization_barrier(operands) if barrier else operands
    return jax.checkpoint(body, prevent_cse=bool(barrier), policy=params["policy"])(*operands)


def _jit(params: Any, operands: list[Any], body: Body) -> list[Any]:
    arguments, results = jaxprs.jit_shardings(params)
    return jax.jit(lambda xs: body(*xs), in_shardings=(arguments,), out_shardings=results)(operands)


_CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "jit": _jit,
}
