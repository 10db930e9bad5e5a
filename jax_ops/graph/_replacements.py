"""Gives a back end's replacement its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax.custom_derivatives import SymbolicZero

from jax_ops._base import _dtypes
from jax_ops._core.definition import Arrays
from jax_ops._core.derivatives.linear import Linear, differentiate, select, spread
from jax_ops._core.derivatives.passes import Flags, Function, Pass, Switch
from jax_ops.graph._nodes import Program, Replacement, nested_nodes


def differentiable(made: Replacement, new: Function, original: Function | None) -> Function:
    """`new`, with the derivative that the back end asked for. Both take the same arrays."""

    def differentiated(_: Flags) -> Pass:
        if not (original and made.original):
            raise NotImplementedError(
                _Blamed(made.name).explain(
                    'its derivative is "original", but no nodes lead from its inputs alone to the '
                    "value that it replaces. Give graph.call all the inputs, and one result"
                )
            )
        if made.derivative == "original" or _has_custom_derivative(made.original):
            return Pass(original, gives_value=False)
        sources = {"its own function": new, "the nodes that it replaces": original}
        return Pass(_first_that_works(made.name, sources), gives_value=False)

    reach = partial(_reach, made.original) if made.original else None
    return Switch(made.name, new, differentiated, reach)


@dataclass(frozen=True)
class _Blamed:
    name: str

    def explain(self, problem: str) -> str:
        return f"optimize_for: the replacement {self.name}: {problem}"


def _first_that_works(name: str, sources: dict[str, Function]) -> Function:
    """A function with the derivative of the first source that has one, in each mode and order."""
    function = jax.custom_jvp(lambda *arrays: next(iter(sources.values()))(*arrays))

    def rule(arrays: Arrays, tangents: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        results = function(*arrays)
        types = [jax.typeof(y).to_tangent_aval() for y in results]
        smooth = [_dtypes.is_inexact(y.dtype) for y in results]
        moved = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        forward, backward = zip(
            *(
                differentiate(lambda *xs, f=source: select(smooth, f(*xs)), moved, what)
                for what, source in sources.items()
            )
        )
        dots = select(moved, tangents)
        inputs, outputs = tuple(map(jax.typeof, dots)), tuple(select(smooth, types))
        pushed = Linear(_Blamed(name), inputs, outputs, forward, backward)(arrays, dots)
        zeros = [SymbolicZero(aval) for aval in types]
        return results, spread(smooth, pushed, zeros)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _has_custom_derivative(program: Program) -> bool:
    return any(
        node.op in ("custom_jvp_call", "custom_vjp_call") and not node.jax_rule
        for node in nested_nodes(program.nodes)
    )


def _reach(program: Program, chosen: Flags) -> Flags:
    """Which outputs the chosen inputs may affect."""
    reached = {value for value, on in zip(program.inputs, chosen) if on}
    for node in program.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return tuple(value in reached for value in program.outputs)
