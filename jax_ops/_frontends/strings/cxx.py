"""What the generated sources share: C++ types, and line numbers that point at the user's text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jax_ops import _build
from jax_ops._base.errors import BuildError
from jax_ops._base.source_digest import source_digest
from jax_ops._native import registry
from jax_ops._schema import Schema

_SPECIAL = {"bool": "bool", "float16": "jo::half", "float32": "float", "float64": "double"}


def type_of(dtype: np.dtype) -> str:
    return _SPECIAL.get(dtype.name) or (f"{dtype}_t" if dtype.kind in "iu" else f"jo::{dtype}")


def checked_text(schema: Schema, what: str, text: Any) -> str:
    """The text with the line ends that every compiler counts alike."""
    if not isinstance(text, str):
        raise TypeError(schema.explain(f"{what} must be a string of C++, not {text!r:.60}"))
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(schema.explain(f"{what} has a NUL or a surrogate, which no source may"))
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def without_comments(text: str) -> str:
    """The text with blanks for its comments and literals, so that positions stay as they are."""
    skipped = r"//(?:\\\n|[^\n])*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'"
    return re.sub(skipped, lambda match: re.sub(r".", " ", match[0]), text, flags=re.S)


def line_marker(schema: Schema, line: int = 1) -> str:
    """Makes the compiler count what follows as that line of the user's text."""
    return f'#line {line} "<{schema.name}>"\n'


GENERATED = '#line 1 "<generated>"\n'


@contextmanager
def pointing_into(schema: Schema, what: str, text: str) -> Iterator[None]:
    """Starts a compiler's complaint with the line of the user's text that it is about."""
    try:
        yield
    except BuildError as error:
        place = rf"<{schema.name}>\"?(?:[:(]|, line )(\d+)"
        message = str(error)
        # An error inside a header names the user's line only in its trail of instantiations.
        found = re.search(rf"{place}[:)\d ]*(?:fatal |catastrophic )?error", message)
        found = found or re.search(rf"{place}|line (\d+) of <{schema.name}>", message)
        if not found:
            raise
        lines = text.rstrip().split("\n")
        number = min(int(found[found.lastindex or 1]), len(lines))
        heading = f"{schema.name}: line {number} of its {what} does not compile:"
        raise BuildError(f"{heading}\n\n    {lines[number - 1].strip()}\n\n{message}") from None


def meaning(text: str) -> tuple[str, ...]:
    """What an Origin holds for the user's text. That may include a header of theirs."""
    if "include" not in text:
        return (registry.digest(text),)
    digest = source_digest([_build.stage(text, ".cc", "text")], [])
    return (digest,) if digest else ()
