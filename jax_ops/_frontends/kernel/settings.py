"""What a kernel and all its derivatives share: the user's options, and how they refuse."""

import inspect
import re
import warnings
from dataclasses import dataclass, field
from functools import partial

from jax_ops._base.errors import BuildError
from jax_ops._compiler import Line
from jax_ops._core.definition import UserFunction


@dataclass(frozen=True)
class Settings:
    name: str
    line: Line  # Where the function is defined.
    strict: bool = False
    max_steps: int | None = None
    is_asked_for: bool = True  # Otherwise we chose this part of the function, and must be surer.
    is_alone: bool = False  # It is called outside any program, so its call costs nothing more.
    is_plain: bool = False  # It is an op only for the reverse mode of its while loops.
    is_for_jit: bool = False  # It stands for jax.jit, and so has the same answers and refusals.
    _told: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(
        cls, function: UserFunction, strict: bool = False, max_steps: int | None = None
    ) -> "Settings":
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

    def refuse(self, reason: str, in_part: bool = False) -> None:
        """Raises if the kernel is strict, and else warns, once for each reason."""
        if self.strict:
            raise BuildError(f"{self.name} cannot be compiled: {reason}")
        if reason not in self._told:
            self._told.add(reason)
            how = "in part as plain JAX, since that part" if in_part else "as plain JAX, since it"
            message = f"{self.name} runs {how} cannot be compiled: {reason}"
            warnings.warn_explicit(message, UserWarning, *self.line)
