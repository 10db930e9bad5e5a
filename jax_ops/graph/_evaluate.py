"""Runs a program on arrays or tracers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ops._base import _jax, control_flow, jaxprs
from jax_ops._compiler import NoReverseMode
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
        results = jaxprs.bind(node.equation, operands)
    else:
        # JAX's own functions trace the new bodies, and turn the weights that they read into
        # operands.
        functions = [partial(evaluate, body, weights) for body in node.bodies]
        if node.op == "remat2" and (policy := node.params["policy"]):
            policy = _policies.seeing_products(
                policy, node, lambda each: partial(evaluate, each, {})
            )
            return control_flow.checkpoint(node.params, operands, functions[0], policy)
        results = control_flow.rebuild(node.equation, operands, functions)
    return list(map(_after_while, results)) if node.op == "while" else results


def _after_while(array: jax.Array) -> jax.Array:
    """The same array. JAX refuses reverse mode through the loop, and this says so first, with the
    fix."""
    return _refusing(array) if jnp.issubdtype(array.dtype, jnp.inexact) else array


def _refuse(*_: object) -> NoReturn:
    raise NoReverseMode


_tangent_p = _jax.new_primitive("jax_ops_while_tangent", lambda aval: [aval])
_jax.lower_as(_tangent_p, lambda _platform, _devices, array: [array])
_jax.def_batching(_tangent_p, lambda _, arrays, dims: (_tangent_p.bind(*arrays), dims))
ad.primitive_jvps[_tangent_p] = lambda xs, dots: (_tangent_p.bind(*xs), _tangent_p.bind(*dots))
ad.primitive_transposes[_tangent_p] = _refuse
_refusing = jax.custom_jvp(lambda array: array)
_refusing.defjvp(lambda xs, dots: (_refusing(*xs), _tangent_p.bind(*dots)[0]))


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
