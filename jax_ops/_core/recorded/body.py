"""Reads the text of a recorded body, which symbolic.h describes, into its terms."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from jax_ops._core.definition import Unavailable
from jax_ops._core.recorded.operations import ARITY

_HEADER = "jo-expression 1"
_NEWER = "The library that holds this op is newer than this jax_ops: upgrade jax-ops."


class UnrecordedError(Unavailable, ValueError):
    """The body has no recording, though its kernels may work."""


class Term:
    """One value of a body. Arithmetic on terms adds terms to their body."""

    __slots__ = ("args", "body", "detail", "op")

    def __init__(self, body: Body, op: str, args: tuple[Term, ...], detail: Any) -> None:
        self.body, self.op, self.args, self.detail = body, op, args, detail

    def __call__(self, op: str, *others: Term | float) -> Term:
        """Applies an operation to this term and any others: x("sin"), x("pow", 2)."""
        return self.body.apply(op, self, *others)

    def __neg__(self) -> Term:
        return self("neg")

    def __add__(self, other: Term | float) -> Term:
        return self("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.body.apply("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        if other is self.body.one:
            return self
        return self("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.body.apply("div", other, self)


class Body:
    """A parsed body. Equal terms are one object, and each comes after its arguments."""

    def __init__(self, text: str) -> None:
        self.terms: dict[tuple[Any, ...], Term] = {}
        self.outputs: list[tuple[Term, ...]] = []  # One part, or a real and an imaginary one.
        self.draw_kinds: list[str] = []
        self.one = self.constant(1)

        header, *lines = text.splitlines() or [""]
        if header != _HEADER:
            if header.startswith("jo-expression "):
                raise NotImplementedError(f"The recorded body has format {header!r}. {_NEWER}")
            raise ValueError(f"A recorded body starts with {_HEADER!r}, not {header[:40]!r}.")
        values: dict[str, Term] = {}
        for number, line in enumerate(lines):
            op, _, rest = line.partition(" ")
            if op == "error":
                raise UnrecordedError(f"The body could not be recorded: {rest}.")
            if op == "mixed":
                continue
            try:
                if (term := self._read(op, rest.split(), values)) is not None:
                    values[str(number)] = term
            except (KeyError, ValueError, struct.error):
                raise ValueError(
                    f"Line {number} of the recorded body is malformed: {line!r}. "
                    "Rebuild the library."
                ) from None

    def _read(self, op: str, words: list[str], values: dict[str, Term]) -> Term | None:
        if op in ARITY:
            if len(words) != ARITY[op]:
                raise ValueError
            return self.apply(op, *(values[word] for word in words))
        if op == "output":
            if len(words) not in (1, 2):
                raise ValueError
            self.outputs.append(tuple(values[word] for word in words))
            return None
        if op not in ("const", "draw", "input", "real", "imag"):
            raise NotImplementedError(f"The body uses the unknown operation {op!r}. {_NEWER}")
        (word,) = words
        if op == "const":
            return self.constant(*struct.unpack(">d", bytes.fromhex(word)))
        if op == "draw":
            self.draw_kinds.append(word)
            return self._intern(op, (), len(self.draw_kinds) - 1)
        if not word.isdigit():
            raise ValueError
        return self._intern(op, (), int(word))

    def _intern(self, op: str, args: tuple[Term, ...], detail: Any = None) -> Term:
        key = (op, args, detail)
        if key not in self.terms:
            self.terms[key] = Term(self, op, args, detail)
        return self.terms[key]

    def constant(self, value: float) -> Term:
        # Keyed by its bytes, since 0.0 == -0.0 and NaN != NaN.
        return self._intern("const", (), struct.pack("d", value))

    def apply(self, op: str, *args: Term | float) -> Term:
        return self._intern(op, tuple(a if isinstance(a, Term) else self.constant(a) for a in args))

    def needed_for(self, roots: Sequence[Term]) -> list[Term]:
        """The terms that the roots depend on, in order. Bodies are too deep for recursion."""
        needed = set(roots)
        for term in reversed(self.terms.values()):
            if term in needed:
                needed.update(term.args)
        return [term for term in self.terms.values() if term in needed]


def draw_kinds(text: str) -> list[str]:
    """The kind of each random draw that a recorded body makes, in order."""
    return Body(text).draw_kinds
