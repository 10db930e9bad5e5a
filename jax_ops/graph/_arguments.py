"""Sorts a call's arguments into those that are traced, static and donated."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_ops._base._jax import Aval

Arguments = tuple[Sequence[object], Mapping[str, object]]  # By position, and by keyword.
Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None

_TRACED = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, float, complex)


class Chosen:
    """Some of a function's arguments. As for `jax.jit`, numbers and names imply each other."""

    def __init__(self, function: Callable[..., object], numbers: Numbers, names: Names) -> None:
        self.numbers = set() if numbers is None else set(map(int, np.ravel(numbers)))
        self.names = {names} if isinstance(names, str) else set(names or ())
        if (numbers is None) == (names is None):
            return
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # A built-in function may have no signature.
            return
        for k, parameter in enumerate(parameters):
            either_way = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
            if either_way and (k in self.numbers or parameter.name in self.names):
                self.numbers.add(k)
                self.names.add(parameter.name)

    def map(self, function: Callable[[object], object], arguments: Arguments) -> Arguments:
        if not self.numbers and not self.names:
            return arguments
        args, kwargs = arguments
        places = {k + len(args) if k < 0 else k for k in self.numbers}
        return (
            tuple(function(arg) if k in places else arg for k, arg in enumerate(args)),
            {name: function(arg) if name in self.names else arg for name, arg in kwargs.items()},
        )


@dataclass(frozen=True)
class _Static:
    """A leaf that stands for a whole argument."""

    value: object
    kind: type  # Tells 1 from 1.0.


def flatten(
    arguments: Arguments, static: Chosen
) -> tuple[list[object], list[bool], jax.tree_util.PyTreeDef]:
    """The leaves, and which of them are traced."""
    arguments = static.map(lambda arg: _Static(arg, type(arg)), arguments)
    leaves, tree = jax.tree.flatten(arguments)
    traced = [isinstance(leaf, _TRACED) for leaf in leaves]
    # The floats of an Equinox module are settings, such as a dropout rate, that it branches on.
    if (equinox := sys.modules.get("equinox")) and float in map(type, leaves):
        parts = jax.tree.leaves(arguments, lambda node: isinstance(node, equinox.Module))
        traced = [
            isinstance(leaf, _TRACED) and (leaf is part or type(leaf) is not float)
            for part in parts
            for leaf in jax.tree.leaves(part)
        ]
    return leaves, traced, tree


class _Flag(int):
    """Stands for a bool, and notes whether `~` is applied to it."""

    inverted: list[bool]

    def _like(self, value: object) -> object:
        if not isinstance(value, int):
            return value
        flag = _Flag(value)
        flag.inverted = self.inverted
        return flag

    def __invert__(self) -> Any:
        self.inverted.append(True)
        return self._like(not self)

    def __and__(self, other: Any) -> Any:
        return self._like(bool(self) & other)

    def __or__(self, other: Any) -> Any:
        return self._like(bool(self) | other)

    def __xor__(self, other: Any) -> Any:
        return self._like(bool(self) ^ other)


@dataclass(frozen=True)
class CallTypes:
    """A call's arguments, less the values of those that are traced."""

    tree: jax.tree_util.PyTreeDef
    static: Mapping[int, object]  # By the place of the leaf.
    types: Sequence[Aval]  # Of the other leaves.

    def arguments(self, arrays: Sequence[object]) -> Arguments:
        given = iter(arrays)
        leaves = (
            self.static[k] if k in self.static else next(given) for k in range(self.tree.num_leaves)
        )
        return self.tree.unflatten(x.value if isinstance(x, _Static) else x for x in leaves)

    def with_flags_for(self, function: Callable[[Arguments], object]) -> "CallTypes":
        """To Python `~True` is -2, which is true, and under jax.jit it is False. A function that
        writes that gets NumPy's bools. Any other gets Python's, which it may test with `is`."""
        flags, inverted = (
            {k: _Flag(x) for k, x in self.static.items() if type(x) is bool},
            list[bool](),
        )
        for flag in flags.values():
            flag.inverted = inverted
        if flags:
            probe = replace(self, static={**self.static, **flags})
            with suppress(Exception):  # The real trace reports it.
                jax.eval_shape(lambda *arrays: function(probe.arguments(arrays)), *self.types)
        return (
            replace(self, static={**self.static, **{k: np.bool_(x) for k, x in flags.items()}})
            if inverted
            else self
        )
