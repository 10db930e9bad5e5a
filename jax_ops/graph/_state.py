"""Carries a function's updates of Flax NNX variables back to its caller.

The function is traced on a copy of its arguments, so a batch norm's statistics and a dropout's
counter would otherwise stay as they were.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol

import jax

from jax_ops.graph._arguments import Arguments


class Variable(Protocol):
    def get_raw_value(self) -> object: ...
    def set_raw_value(self, value: object) -> None: ...


def call(function: Callable[..., object], arguments: Arguments) -> tuple[object, dict[int, object]]:
    """The result, and the new value of each variable that changed, by its index."""
    variables = _variables(arguments)
    before = [jax.tree.leaves(variable) for variable in variables]
    result = function(*arguments[0], **arguments[1])
    known = set(map(id, variables + _variables(result)))
    if added := [v for v in _variables(arguments) if id(v) not in known]:
        raise ValueError(
            f"optimize_for: the function adds a variable of type {type(added[0]).__name__} to an "
            "argument, where it would be lost. Return it, for example with nnx.pop"
        )
    return result, {
        k: variable.get_raw_value()
        for k, (variable, old) in enumerate(zip(variables, before))
        if len(new := jax.tree.leaves(variable)) != len(old) or any(map(operator.is_not, new, old))
    }


def update(arguments: Arguments, values: Mapping[int, object]) -> None:
    variables = _variables(arguments)
    places = Counter(map(id, variables))
    if shared := [variables[k] for k in values if places[id(variables[k])] > 1]:
        raise ValueError(
            f"optimize_for: the function updates a variable of type {type(shared[0]).__name__} "
            "that its arguments hold in several places. Pass the state that nnx.split gives, and "
            "call nnx.merge in the function"
        )
    for k, value in values.items():
        variables[k].set_raw_value(value)


def unchanged(arguments: Arguments, values: Mapping[int, object]) -> list[Variable]:
    return [variable for k, variable in enumerate(_variables(arguments)) if k not in values]


def _variables(tree: object) -> list[Variable]:
    if not (nnx := sys.modules.get("flax.nnx")):
        return []
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
