"""Lets a policy of `jax.checkpoint` take a replaced product for the product that it was."""

from collections.abc import Callable
from contextlib import suppress

import jax
from jax.extend.core import Primitive

from jax_ops._base import _jax, jaxprs
from jax_ops._core.call import Call
from jax_ops._core.definition import Definition
from jax_ops._core.derivatives.passes import Function
from jax_ops._core.primitive import call_p
from jax_ops.graph._nodes import Node, Program, Replacement, nested_nodes

Policy = Callable[..., object]  # Takes a primitive, the types of its operands, and its parameters.


def seeing_products(
    policy: Policy, checkpoint: Node, as_function: Callable[[Program], Function]
) -> Policy:
    products: dict[Definition, jaxprs.Equation] = {}  # By the ops that run in their place.
    found = (node.replacement for node in nested_nodes([checkpoint]))
    for made in {id(made.program): made for made in found if made}.values():
        old = nested_nodes(made.original.nodes if made.original else ())
        if product := next((node.equation for node in old if node.op in jaxprs.PRODUCTS), None):
            products |= dict.fromkeys(_forward_ops(made, as_function(made.program)), product)

    def ask(primitive: Primitive, /, *avals: _jax.Aval, **params: object) -> object:
        call = params.get("call")
        if isinstance(call, Call) and primitive is call_p and (old := products.get(call.op)):
            return policy(old.primitive, *(atom.aval for atom in old.invars), **old.params)
        return policy(primitive, *avals, **params)

    return ask


def _forward_ops(made: Replacement, function: Function) -> list[Definition]:
    """The ops that give a replacement's value, which may be others under differentiation."""
    types = [value.type for value in made.program.inputs]
    traces = [jax.make_jaxpr(function)(*types)]
    with suppress(NotImplementedError, ValueError):  # It may have no derivative of its own.
        traces.append(jax.make_jaxpr(lambda *arrays: jax.vjp(function, *arrays)[0])(*types))
    equations = (equation for trace in traces for equation in _jax.equations(trace.jaxpr))
    return [equation.params["call"].op for equation in equations if equation.primitive is call_p]
