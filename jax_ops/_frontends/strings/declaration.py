"""Reads the names in the declaration of a `__global__` function. The compiler checks the types."""

import re
from dataclasses import dataclass

from jax_ops._base.errors import SchemaError
from jax_ops._frontends.strings.cxx import without_comments
from jax_ops._schema import Schema

_BOUNDS = r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)"
_QUALIFIERS = rf"(?:\s+|static\b|inline\b|extern\b|void\b|{_BOUNDS})*?"
_FUNCTION = re.compile(
    rf"(?:template\s*<(?P<template>[^;{{}}]*?)>)?{_QUALIFIERS}(?P<mark>\b__global__\b)"
    rf"{_QUALIFIERS}\b(?P<name>(?!__launch)\w+)\s*\((?P<params>[^;{{}}]*)\)\s*\{{"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    line: int


@dataclass(frozen=True)
class Declaration:
    name: str
    line: int
    template: tuple[str, ...]  # The parameters that have no default.
    params: tuple[Parameter, ...]
    launch_bounds: str
    source: str  # With the function made a `__device__` one, and all else in its place.


def read(schema: Schema, source: str) -> Declaration:
    """The source's only `__global__` function, or else the one that has the op's name."""
    code = without_comments(source)
    # Runs of blanks would make the search quadratic, so it starts at a word.
    starts = (match.start() for match in re.finditer(r"\b(?:template|__global__|__launch)", code))
    by_mark: dict[int, re.Match[str]] = {}
    for match in filter(None, (_FUNCTION.match(code, start) for start in starts)):
        by_mark.setdefault(match.start("mark"), match)
    found = list(by_mark.values())
    chosen = found if len(found) == 1 else [f for f in found if f["name"] == schema.name]
    if len(chosen) != 1:
        names = ", ".join(match["name"] for match in found) or "none"
        problem = (
            f"the source must define one __global__ function, or one named {schema.name} among "
            f"several, and not through a macro. It defines {names}"
        )
        raise SchemaError(schema.explain(problem))
    (match,) = chosen

    def line_of(position: int) -> int:
        return code.count("\n", 0, position) + 1

    params = []
    for start, text in _items(match["params"]):
        parts = re.fullmatch(r"(.*[\s*&>])(\w+)\s*(?:\[[^]]*\]\s*)?", text.partition("=")[0], re.S)
        if not parts or not parts[1].strip():
            problem = f"{match['name']} has the parameter `{text.strip()}`, which needs a name"
            raise SchemaError(schema.explain(problem))
        line = line_of(match.start("params") + start + parts.start(2))
        params.append(Parameter(parts[2], parts[1].strip(), line))
    template = [text.split()[-1] for _, text in _items(match["template"] or "") if "=" not in text]

    bounds = re.compile(_BOUNDS).search(code, match.start(), match.start("name"))
    source = source[: match.start("mark")] + "__device__" + source[match.end("mark") :]
    if bounds:
        source = source[: bounds.start()] + re.sub(".", " ", bounds[0]) + source[bounds.end() :]
    return Declaration(
        match["name"],
        line_of(match.start("name")),
        tuple(template),
        tuple(params),
        bounds[0] if bounds else "",
        source,
    )


def _items(text: str) -> list[tuple[int, str]]:
    """The parts between commas that no bracket encloses, each with its position."""
    items, start, depth = [], 0, 0
    for at, letter in enumerate(text + ","):
        depth += (letter in "<([") - (letter in ">)]")
        if letter == "," and depth == 0:
            items.append((start, text[start:at]))
            start = at + 1
    return [item for item in items if item[1].strip() not in ("", "void")]
