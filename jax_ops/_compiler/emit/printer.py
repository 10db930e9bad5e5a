"""Spells the statements that a CPU and a GPU have in common. It decides nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jax_ops._compiler.emit.spelling import element_type, literal, quoted, value_type
from jax_ops._compiler.operations import OPERATIONS
from jax_ops._compiler.refusals import Line
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import BOOL, Buffer, Register

_ON_SCALARS = ("first_lanes", "indices")  # Their operands have one lane, and their results many.


def holds_values(buffer: Buffer) -> bool:
    """Whether its elements are Vecs or Masks, and not plain numbers."""
    return buffer.lanes > 1 or buffer.dtype == BOOL


class Printer:
    """`buffers` has the name of each."""

    def __init__(self, buffers: Mapping[Buffer, str]) -> None:
        self.lines: list[str] = []
        self.shared: dict[str, str] = {}  # The one copy of each operation's code that has one.
        self.headers: set[str] = set()
        self.buffers = buffers
        self._names: dict[Register, str] = {}
        self._depth, self._file = 1, ""
        self.spellers: dict[type, Callable[[Any], None]] = {
            ir.Op: self._op,
            ir.Load: self._load,
            ir.Store: self._store,
            ir.Loop: self._loop,
            ir.Break: self._break,
            ir.If: self._if,
        }

    def add(self, text: str, line: Line | None = None) -> None:
        """A debugger or profiler shows `line` as the text's source."""
        if line:
            file = "" if line.file == self._file else f" {quoted(line.file)}"
            self.lines.append(f"#line {line.number}{file}")
            self._file = line.file
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, opening: str, closing: str = "}", line: Line | None = None) -> Iterator[None]:
        self.add(f"{opening} {{".lstrip(), line)
        self._depth += 1
        yield
        self._depth -= 1
        self.add(closing)

    @contextmanager
    def elsewhere(self) -> Iterator[list[str]]:
        """Collects the lines of another function."""
        around = self.lines, self._depth, self._file
        self.lines, self._depth, self._file = [], 0, ""
        yield self.lines
        self.lines, self._depth, self._file = around

    def block(self, block: ir.Block) -> None:
        for statement in block.statements:
            self.spellers[type(statement)](statement)

    def name(self, register: Register) -> str:
        if register not in self._names:
            self._names[register] = f"{'k' if register.is_counter else 'v'}{len(self._names)}"
        return self._names[register]

    def declared(self, register: Register) -> str:
        kind = "int64_t" if register.is_counter else value_type(register.dtype, register.lanes)
        return f"{kind} {self.name(register)}"

    def value(self, register: Register, lanes: int) -> str:
        """The register, in each of so many lanes."""
        kind = value_type(register.dtype, lanes)
        if register.constant is not None:
            return f"{kind}({literal(register.constant)})"
        if register.is_counter or register.lanes != lanes:
            return f"{kind}({self.number(register)})"
        return self.name(register)

    def number(self, register: Register) -> str:
        """A register of one lane, as a plain number or bool."""
        if register.constant is not None:
            return literal(register.constant)
        return self.name(register) + ("" if register.is_counter else "[0]")

    def index(self, index: ir.Index) -> str:
        terms = ir.terms_of(index)
        parts = [self.number(r) if step == 1 else f"{self.number(r)} * {step}" for r, step in terms]
        if ir.offset_of(index) or not parts:
            parts.append(str(ir.offset_of(index)))
        return " + ".join(parts)

    def element(self, s: ir.Access) -> str:
        return f"{self.buffers[s.buffer]}[{self.index(s.index)}]"

    def _op(self, s: ir.Op) -> None:
        operation, first = OPERATIONS[s.name], s.results[0]
        lanes = 1 if s.name in _ON_SCALARS else max(r.lanes for r in (*s.args, first))
        args = [self.value(arg, lanes) for arg in s.args]
        spelling = self.spelling(s.name, s.is_shared)
        fields = {"T": element_type(first.dtype), "V": value_type(s.args[0].dtype, lanes)}
        self.headers.update(filter(None, [operation.header]))
        if operation.results == 1:
            return self.add(f"{self.declared(first)} = {spelling.format(*args, **fields)};", s.line)
        self.add(" ".join(f"{self.declared(result)};" for result in s.results))
        out = ", ".join(map(self.name, s.results))
        self.add(f"{spelling.format(*args, out=out, **fields)};", s.line)

    def spelling(self, name: str, is_shared: bool) -> str:
        operation = OPERATIONS[name]
        if not is_shared:
            return operation.spelling
        names, has_two = [f"x{k}" for k in range(operation.arity)], operation.results == 2
        params = ", ".join([f"V {x}" for x in names] + ["V& y0", "V& y1"] * has_two)
        body = operation.spelling.format(*names, V="V", out="y0, y1")
        self.shared[name] = (
            f"template <class V>\nJO_APART auto shared_{name}({params}) {{ return {body}; }}"
        )
        fields = [f"{{{k}}}" for k in range(len(names))] + ["{out}"] * has_two
        return f"shared_{name}({', '.join(fields)})"

    def _load(self, s: ir.Load) -> None:
        self.add(f"{self.declared(s.results[0])} = {self.element(s)};", s.line)

    def _store(self, s: ir.Store) -> None:
        value = self.value(s.value, s.buffer.lanes)
        self.add(f"{self.element(s)} = {value}{'' if holds_values(s.buffer) else '[0]'};", s.line)

    def _break(self, s: ir.Break) -> None:
        self.add(f"if (!{self.number(s.condition)}) break;", s.line)

    def _if(self, s: ir.If) -> None:
        for result in s.results:
            self.add(f"{self.declared(result)};")
        openings = f"if ({self.number(s.condition)})", "else"
        for opening, branch, values in zip(openings, s.branches, s.values):
            with self.braces(opening, line=s.line):
                self.block(branch)
                self.assign(s.results, values)

    def assign(self, targets: Sequence[Register], sources: Sequence[Register]) -> None:
        """All at once."""
        pairs = [(self.name(t), self.value(s, t.lanes)) for t, s in zip(targets, sources)]
        if not set(targets).isdisjoint(sources):
            for name, text in pairs:
                self.add(f"const auto next_{name} = {text};")
            pairs = [(name, f"next_{name}") for name, _ in pairs]
        for name, text in pairs:
            self.add(f"{name} = {text};")

    def _loop(self, s: ir.Loop) -> None:
        k = self.name(s.counter)
        first, end = map(self.number, s.order.bounds) if s.order.bounds else ("0", str(s.count))
        if s.count is None:
            self.repeat(s, "while (true)")
        elif s.order.reverse:
            self.repeat(s, f"for (int64_t {k} = {end} - 1; {k} >= {first}; --{k})")
        else:
            self.repeat(s, f"for (int64_t {k} = {first}; {k} < {end}; ++{k})")

    def repeat(self, s: ir.Loop, opening: str, closing: str = "}") -> None:
        for carried, start in zip(s.carried, s.starts):
            self.add(f"{self.declared(carried)} = {self.value(start, carried.lanes)};")
        with self.braces(opening, closing, s.line):
            self.block(s.body)
            self.assign(s.carried, s.nexts)
        for result, carried in zip(s.results, s.carried):
            self.add(f"{self.declared(result)} = {self.value(carried, result.lanes)};")
