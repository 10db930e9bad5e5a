"""What the sources for a CPU and for a GPU have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jax_ops._compiler import thresholds
from jax_ops._compiler.emit.printer import Printer
from jax_ops._compiler.scalar import ir


@dataclass(frozen=True)
class Signature:
    """How the kernel is known to the bridge."""

    name: str  # An identifier that no other kernel has.
    schema: str
    params: Sequence[str]  # The initialisers of its JoParams.
    labels: Sequence[str]  # The user's names for the arguments.


@dataclass(frozen=True)
class Source:
    head: str  # It opens the kernel's namespace.
    parts: Sequence[str]  # Functions that `head` declares.
    main: str
    tail: str = ""  # What follows the namespace.

    @property
    def text(self) -> str:
        return self._file([*self.parts, self.main]) + self.tail

    def files(self, most: int) -> list[str]:
        """The same as several files, which can be compiled at once."""
        lines = sum(part.count("\n") for part in self.parts)
        count = min(most, lines // thresholds.FILE_STATEMENTS)
        if count < 2:
            return [self.text]
        groups: list[list[str]] = [[] for _ in range(count)]
        for function in sorted([self.main, *self.parts], key=len, reverse=True):
            min(groups, key=lambda group: sum(map(len, group))).append(function)
        return list(map(self._file, groups))

    def _file(self, functions: Sequence[str]) -> str:
        return "\n\n".join([self.head, *functions, "}  // namespace\n"])


def buffer_names(nest: ir.Nest, labels: Sequence[str]) -> dict[ir.Buffer, str]:
    words = ("_".join(re.findall(r"[A-Za-z0-9]+", label))[:40] for label in labels)
    names = {x: f"x{k}" for k, x in enumerate(nest.arguments)}
    names |= {x: f"{names[x]}_{word}" for x, word in zip(nest.arguments, words)}
    names |= {y: f"y{k}" for k, y in enumerate(nest.results)}
    return {b: names.get(b, f"buffer{k}") for k, b in enumerate(nest.buffers())}


def preamble(printer: Printer, header: str, name: str) -> list[str]:
    return [
        "// Written by jax_ops.kernel.",
        *(f"#include <{each}>" for each in (header, *sorted(printer.headers))),
        "",
        f"namespace jo_{name} {{",
        "",
        "namespace gen = jo::generated;",
        "JO_UNIFORM_TYPES();",
        *printer.shared.values(),
    ]
