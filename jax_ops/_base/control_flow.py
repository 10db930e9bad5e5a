"""Runs a loop, a branch or a call of a jaxpr again, with other functions for its bodies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jax_ops._base import jaxprs
from jax_ops._base.jaxprs import Equation, Params

Arrays = Sequence[Array]
Body = Callable[..., Arrays]  # It takes and gives what the jaxpr that it stands for does.


def rebuild(equation: Equation, operands: Arrays, bodies: Sequence[Body]) -> Arrays:
    """`bodies` stand for those that `jaxprs.bodies` lists."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return scan(params, operands, *bodies)
    if name == "while":
        return while_loop(params, operands, *bodies)
    if name == "cond":
        return lax.switch(operands[0], [partial(body, *operands[1:]) for body in bodies])
    if name == "remat2":
        return checkpoint(params, operands, bodies[0], params["policy"])
    if name == "jit":
        arguments, results = jaxprs.jit_shardings(params)
        jitted = jax.jit(
            lambda xs: bodies[0](*xs), in_shardings=(arguments,), out_shardings=results
        )
        return jitted(list(operands))
    # A custom derivative keeps its rules.
    return jaxprs.bind(equation, operands, call_jaxpr=jax.make_jaxpr(bodies[0])(*operands))


def checkpoint(
    params: Params, operands: Arrays, body: Body, policy: Callable[..., Any] | None
) -> Arrays:
    barrier = params["prevent_cse"]
    if params["differentiated"] and barrier:
        # This is a backward pass's recomputation, which must not merge with the forward pass.
        operands = lax.optimization_barrier(operands)
    return jax.checkpoint(body, prevent_cse=bool(barrier), policy=policy)(*operands)


def scan(params: Params, operands: Arrays, body: Body) -> list[Array]:
    fixed, carried = jaxprs.scan_counts(params)

    def step(carry: list[Array], slices: Arrays) -> tuple[list[Array], Arrays]:
        results = body(*operands[:fixed], *carry, *slices)
        return list(results[:carried]), results[carried:]

    settings = {key: params[key] for key in ("length", "reverse", "unroll")}
    first, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
    last, stacked = lax.scan(step, list(first), sliced, **settings)
    return [*last, *stacked]


def while_loop(params: Params, operands: Arrays, test: Body, body: Body) -> list[Array]:
    count = params["cond_nconsts"] + params["body_nconsts"]
    return repeat(*on_all_operands(params, test, body), operands[:count], operands[count:])


def on_all_operands(params: Params, test: Body, body: Body) -> tuple[Body, Body]:
    """The test and the body of a while equation, as functions of all of its operands.

    vmap leaves a loop whose test has an answer for each item. It then runs while any holds.
    """
    own, others = params["cond_nconsts"], params["body_nconsts"]

    def holds(*operands: Array) -> Array:
        return test(*operands[:own], *operands[own + others :])[0]

    def step(*operands: Array) -> Arrays:
        state = body(*operands[own:])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return state
        going = holds(*operands)
        masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in state]
        return list(map(lax.select, masks, state, operands[own + others :]))

    return lambda *operands: [holds(*operands).any()], step


def repeat(test: Body, body: Body, constants: Arrays, state: Arrays) -> list[Array]:
    """A while loop whose functions take the constants, and then the state."""
    return lax.while_loop(
        lambda state: test(*constants, *state)[0],
        lambda state: list(body(*constants, *state)),
        list(state),
    )
