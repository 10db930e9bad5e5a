"""What a kernel and all its derivatives share: the user's options, and how they refuse."""

import inspect
import re
import warnings
from dataclasses import dataclass, field
from functools import partial

from jax_ops._base.errors import BuildError
from jax_ops._codegen.graph import Line
from jax_ops._core.definition import UserFunction


@dataclass
class Settings:
    name: str
    line: Line  # Where the function is defined.
    strict: bool = False
    max_steps: int | None = None
    least_items: int = 0  # A smaller batch runs as plain JAX.
    _told: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, function: UserFunction, strict: bool, max_steps: int | None) -> "Settings":
        if not callable(function):
            raise TypeError(f"jax_ops.kernel takes a function or a schema, not {function!r:.60}")
        while isinstance(function := inspect.unwrap(function), partial):
            function = function.func
        code = getattr(function, "__code__", None)
        line = Line(code.co_filename, code.co_firstlineno) if code else Line("<unknown>", 0)
        return cls(getattr(function, "__name__", type(function).__name__), line, strict, max_steps)

    @property
    def identifier(self) -> str:
        words = "_".join(re.findall(r"[A-Za-z0-9]+", self.name))[:32]
        return words if words[:1].isalpha() else f"kernel{words}"

    def refuse(self, reason: str) -> None:
        """Raises if the kernel is strict, and else warns, once for each reason."""
        if self.strict:
            raise BuildError(f"{self.name} cannot be compiled: {reason}")
        if reason not in self._told:
            self._told.add(reason)
            message = f"{self.name} runs as plain JAX, since it cannot be compiled: {reason}"
            warnings.warn_explicit(message, UserWarning, *self.line)
