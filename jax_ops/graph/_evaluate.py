"""Runs a program on arrays or tracers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
from jax import lax

from jax_ops._base import jaxprs
from jax_ops._base.jaxprs import Params
from jax_ops._codegen import loops
from jax_ops.graph import _policies, _replacements
from jax_ops.graph._graph import bodies
from jax_ops.graph._nodes import Body, Node, Replacement, Value, programs, weights_of

Weights = Mapping[int, jax.Array]  # What stands for each weight here, by the id of its array.
Arrays = list[jax.Array]
Flat = Callable[..., Arrays]


def evaluate(program: Body, weights: Weights, *arrays: jax.Array) -> Arrays:
    known = dict(zip(program.inputs, arrays))

    def read(value: Value) -> jax.Array:
        if value in known or value.array is None:
            return known[value]
        return weights.get(id(value.array), value.array)

    for node in program.nodes:
        known.update(zip(node.outputs, _run(node, weights, [read(v) for v in node.inputs])))
    return [read(value) for value in program.outputs]


def _run(node: Node, weights: Weights, operands: Arrays) -> Sequence[jax.Array]:
    if node.replacement:
        with jax.named_scope(node.replacement.name):
            return _run_replacement(node, node.replacement, weights, operands)
    assert node.equation
    if not any(body.is_changed for body in bodies(node)):
        return jaxprs.bind(node.equation, operands)
    # JAX's own functions trace the new bodies, and turn the weights that they read into operands.
    functions = [partial(evaluate, body, weights) for body in node.bodies]
    if node.op.startswith("custom_"):  # The call keeps its rules.
        jaxpr = jax.make_jaxpr(functions[0])(*operands)
        return jaxprs.bind(node.equation, operands, call_jaxpr=jaxpr)
    if node.op == "remat2":
        return _checkpoint(node, operands, *functions)
    return _CONTROL_FLOW[node.op](node.params, operands, *functions)


def _run_replacement(
    node: Node, made: Replacement, weights: Weights, operands: Arrays
) -> Sequence[jax.Array]:
    if made.derivative == "own" or (made.derivative == "auto" and not made.original):
        return evaluate(made.program, weights, *operands)
    # A primitive must not close over tracers, so the weights become last arguments.
    arrays, count = weights_of(programs(node)), len(operands)

    def flat(program: Body) -> Flat:
        return lambda *xs: evaluate(program, dict(zip(arrays, xs[count:])), *xs[:count])

    original = flat(made.original) if made.original else None
    function = _replacements.differentiable(made, flat(made.program), original)
    return function(*operands, *(weights.get(key, array) for key, array in arrays.items()))


def _cond(params: Params, operands: Arrays, *branches: Flat) -> Arrays:
    return lax.switch(operands[0], [partial(branch, *operands[1:]) for branch in branches])


def _checkpoint(node: Node, operands: Arrays, body: Flat) -> Arrays:
    barrier, policy = node.params["prevent_cse"], node.params["policy"]
    if node.params["differentiated"]:
        # This is a backward pass's recomputation, which must not merge with the forward pass.
        operands = lax.optimization_barrier(operands) if barrier else operands
    if policy:
        policy = _policies.seeing_products(
            policy, node, lambda program: partial(evaluate, program, {})
        )
    return jax.checkpoint(body, prevent_cse=bool(barrier), policy=policy)(*operands)


def _jit(params: Params, operands: Arrays, body: Flat) -> Arrays:
    arguments, results = jaxprs.jit_shardings(params)
    return jax.jit(lambda xs: body(*xs), in_shardings=(arguments,), out_shardings=results)(operands)


_CONTROL_FLOW: dict[str, Flat] = {
    "scan": loops.scan,
    "while": loops.while_loop,
    "cond": _cond,
    "jit": _jit,
}
