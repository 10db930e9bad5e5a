"""Prints a nest, for people. A type such as float32x8 has 8 lanes."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

from jax_ops._compiler.scalar import ir

_NOT_SHOWN = ("results", "line", "body", "branches", "values", "nexts")


def nest_text(nest: ir.Nest) -> str:
    return _Text(nest).text


class _Text:
    def __init__(self, nest: ir.Nest) -> None:
        self._names: dict[object, str] = {b: f"x{k}" for k, b in enumerate(nest.arguments)}
        self._names |= {buffer: f"y{k}" for k, buffer in enumerate(nest.results)}
        buffers = nest.buffers()
        for k, buffer in enumerate(buffers):
            self._names.setdefault(buffer, f"b{k}")
        self._count = 0
        declared = ", ".join(f"{self._names[b]}: {_type(b)}[{b.size}]" for b in buffers)
        self.text = "\n".join([f"buffers {declared}", *self._lines(nest.body, "")])

    def _lines(self, block: ir.Block, indent: str) -> Iterator[str]:
        for s in block.statements:
            results = f"{self._defined(s.results)} = " if s.results else ""
            bound = f" ({self._defined(s.bound)})" if s.bound else ""
            yield f"{indent}{results}{self._words(s)}{bound}{':' if s.blocks else ''}"
            for k, inner in enumerate(s.blocks):
                if k:
                    yield f"{indent}else:"
                yield from self._lines(inner, indent + "  ")
                if given := s.given_by(inner):
                    yield f"{indent}  give {self._shown(given)}"

    def _words(self, s: ir.Statement) -> str:
        if isinstance(s, ir.Op):
            return f"{'shared ' * s.is_shared}{s.name} {self._shown(s.args)}"
        words, hidden = [type(s).__name__.lower()], list(_NOT_SHOWN)
        if isinstance(s, ir.Access):
            words.append(f"{self._names[s.buffer]}[{self._shown(s.index)}]")
            hidden += ["buffer", "index"]
        for holder in (s, s.order) if isinstance(s, ir.Loop) else (s,):
            for each in fields(holder):
                value = getattr(holder, each.name)
                is_bound = (
                    value in s.bound if isinstance(value, ir.Register) else each.name == "carried"
                )
                is_default = (
                    value is None or (value is each.default) or (type(value) is list and not value)
                )
                if each.name not in (*hidden, "order") and not is_default and not is_bound:
                    words.append(f"{each.name}={self._shown(value)}")
        return " ".join(words)

    def _defined(self, registers: Sequence[ir.Register]) -> str:
        for register in registers:
            if register not in self._names:
                self._names[register] = f"{'k' if register.is_counter else 'v'}{self._count}"
                self._count += 1
        return ", ".join(f"{self._names[register]}: {_type(register)}" for register in registers)

    def _shown(self, value: object) -> str:
        if isinstance(value, ir.Register) and value.constant is not None:
            return str(value.constant)
        if isinstance(value, ir.Register | ir.Buffer):
            return self._names.get(value, "?")
        if isinstance(value, ir.Affine):
            terms = [
                self._shown(r) if step == 1 else f"{step}*{self._shown(r)}"
                for r, step in value.terms
            ]
            return " + ".join([*terms, str(value.offset)] if value.offset or not terms else terms)
        if isinstance(value, list | tuple):
            return ", ".join(map(self._shown, value)) or "()"
        if is_dataclass(value):
            parts = ((each.name, getattr(value, each.name)) for each in fields(value))
            return f"({', '.join(f'{name}={self._shown(part)}' for name, part in parts if part)})"
        return str(value)


def _type(thing: ir.Register | ir.Buffer) -> str:
    return f"{thing.dtype}x{thing.lanes}" if thing.lanes > 1 else str(thing.dtype)
