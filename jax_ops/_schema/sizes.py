"""Integer arithmetic on the names of core dimensions."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}
PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


@dataclass(frozen=True)
class Size:
    """A number or a name, or with two operands an operator."""

    head: int | str
    operands: tuple["Size", ...] = ()

    @property
    def name(self) -> str | None:
        """The name, if the size is nothing else."""
        return self.head if isinstance(self.head, str) and not self.operands else None

    @property
    def names(self) -> set[str]:
        return {self.name} if self.name else {n for size in self.operands for n in size.names}

    def evaluate(self, sizes: Mapping[str, Any]) -> Any:
        if isinstance(self.head, int):
            return self.head
        if not self.operands:
            return sizes[self.head]
        return _OPERATORS[self.head](*(size.evaluate(sizes) for size in self.operands))

    def __str__(self) -> str:
        if not self.operands:
            return str(self.head)
        left, right = self.operands
        if self.head not in PRECEDENCE:
            return f"{self.head}({left}, {right})"
        level = PRECEDENCE[str(self.head)]
        return f"{left._bracketed(level)} {self.head} {right._bracketed(level + 1)}"

    def _bracketed(self, level: int) -> str:
        return f"({self})" if PRECEDENCE.get(str(self.head), level) < level else str(self)
