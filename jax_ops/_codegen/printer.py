"""Prints the statements of a scheduled function as C++, which is the same for a CPU and a GPU."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count, groupby

import numpy as np

from jax_ops._codegen import costs, ir, memory
from jax_ops._codegen.graph import Line
from jax_ops._codegen.ir import BOOL, Value
from jax_ops._codegen.operations import OPERATIONS
from jax_ops._codegen.schedule import Schedule

# A compiler's time grows faster than a function's length, so a long run of statements is cut into
# functions of this many, and a kernel with many calls of long math functions shares their code.
_PIECE = 1000
_LONG_MATH, _MOST_INLINED = 16, 40

_SPECIAL = {"float16": "jo::half", "bfloat16": "jo::bfloat16", "float32": "float"}
_SPECIAL |= {"float64": "double", "bool": "bool"}


def element_type(dtype: np.dtype) -> str:
    return _SPECIAL.get(dtype.name, f"{dtype.name}_t")


def value_type(dtype: np.dtype, varies: bool) -> str:
    name = "b1" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"
    return name.upper() if varies else name


def quoted(text: str) -> str:
    """A string literal."""
    data = text.encode(errors="surrogateescape")
    plain = (32 <= byte < 127 and chr(byte) not in '"\\?' for byte in data)
    return '"' + "".join(chr(b) if ok else f"\\{b:03o}" for b, ok in zip(data, plain)) + '"'


def _literal(number: np.generic) -> str:
    if number.dtype == BOOL:
        return "true" if number else "false"
    if number.dtype.kind == "f" and np.isfinite(number):
        with np.printoptions(legacy=False):  # The user's setting may drop digits.
            return f"{number!s}{'f' if number.itemsize == 4 else ''}"
    if number.dtype.kind == "f":
        bits = f"uint{8 * number.itemsize}"
        return f"jo::bit_cast<{element_type(number.dtype)}>({bits}_t({int(number.view(bits)):#x}u))"
    return str(number) if abs(int(number.item())) < 2**31 else f"{int(number.item()) % 2**64:#x}u"


class Printer:
    def __init__(self, schedule: Schedule, buffers: Mapping[ir.Buffer, str]) -> None:
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}  # Functions that the statements call, by name.
        self._schedule, self._lanes, self._buffers = schedule, schedule.lanes, buffers
        self._names: dict[Value, str] = {}
        self._numbers = count()
        self._depth, self._line = 1, Line("", 0)
        self._is_on_threads = False
        self._masks: list[str] = []  # The last has the lanes that the current block runs for.
        self._places: dict[ir.Index, str] = {}  # Those that the current block can see.
        self._users: defaultdict[Value, list[ir.Statement]] = defaultdict(list)
        for statement in (statements := list(schedule.function.body.walk())):
            for value in statement.operands:
                self._users[value].append(statement)
        self._makers = {s.results[0]: s for s in statements if isinstance(s, ir.Op)}
        self.operations = [OPERATIONS[s.name] for s in self._makers.values()]
        self._shares_math = sum(op.cost >= _LONG_MATH for op in self.operations) > _MOST_INLINED

    def add(self, text: str, line: Line | None = None) -> None:
        """A debugger or profiler shows `line` as the text's source."""
        if line:
            self.lines.append(
                f"#line {line.number}" + f" {quoted(line.file)}" * (line.file != self._line.file)
            )
            self._line = line
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, opening: str, closing: str = "}", line: Line | None = None) -> Iterator[None]:
        self.add(f"{opening} {{".lstrip(), line)
        places = dict(self._places)
        self._depth += 1
        yield
        self._depth -= 1
        self._places = places
        self.add(closing)

    def block(self, block: ir.Block) -> None:
        for is_simple, group in groupby(
            block.statements, lambda s: isinstance(s, ir.Op | ir.Access)
        ):
            statements = list(group)
            if is_simple and len(statements) > 2 * _PIECE and not self._schedule.on_gpu:
                for first in range(0, len(statements), _PIECE):
                    self._piece(statements[first : first + _PIECE])
                continue
            for statement in statements:
                self._statement(statement)

    def _piece(self, statements: Sequence[ir.Statement]) -> None:
        inside, kept = set(statements), f"kept{next(self._numbers)}"
        with self.braces("struct", f"}} {kept};"):
            for value in (value for statement in statements for value in statement.results):
                if not inside.issuperset(self._users[value]):
                    self.add(f"{self._declared(value)};")
                    self._names[value] = f"{kept}.{self._names[value]}"
        with self.braces("[&]() JO_APART", "}();"):
            for statement in statements:
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        getattr(self, f"_{type(statement).__name__.lower()}")(statement)

    def _declared(self, value: Value) -> str:
        """The left side of the value's assignment."""
        if value in self._names:
            return self._names[value]
        self._names[value] = f"v{next(self._numbers)}"
        return f"{value_type(value.dtype, self._lanes.vary(value))} {self._names[value]}"

    def _as(self, value: Value, varies: bool) -> str:
        """The value, in every lane if it `varies`."""
        kind = value_type(value.dtype, varies)
        if value.constant is not None:
            return f"{kind}({_literal(value.constant)})"
        name = self._names[value]
        if value.is_counter:
            return f"gen::indices<N>({name}, n)" if self._lanes.vary(value) else f"{kind}({name})"
        return name if self._lanes.vary(value) == varies else f"{kind}({name}[0])"

    def _like(self, value: Value, other: Value) -> str:
        return self._as(value, self._lanes.vary(other))

    def _select(self, mask: str, value: Value, otherwise: str) -> str:
        if value.dtype == BOOL:
            return f"({mask} & {self._as(value, True)}) | (~{mask} & {otherwise})"
        return f"jo::select({mask}, {self._as(value, True)}, {otherwise})"

    @property
    def _mask(self) -> str:
        return self._masks[-1] if self._masks else "B1(true)"

    def _within(self, mask: str) -> str:
        return f"{self._masks[-1]} & {mask}" if self._masks else mask

    def _op(self, s: ir.Op) -> None:
        varies, operation = self._lanes.vary(*s.args), OPERATIONS[s.name]
        args = [self._as(arg, varies) for arg in s.args]
        if s.name == "largest" and varies and self._masks:
            args = [self._select(self._masks[-1], s.args[0], "0")]
        spelling = operation.spelling
        if self._shares_math and operation.cost >= _LONG_MATH:
            spelling = self._shared(s.name, len(args))
        fields = {"T": element_type(s.results[0].dtype), "V": value_type(s.args[0].dtype, varies)}
        if operation.results == 1:
            return self.add(
                f"{self._declared(s.results[0])} = {spelling.format(*args, **fields)};", s.line
            )
        for result in s.results:
            if result not in self._names:
                self.add(f"{self._declared(result)};")
        out = ", ".join(self._names[result] for result in s.results)
        self.add(f"{spelling.format(*args, out=out, **fields)};", s.line)

    def _shared(self, name: str, arity: int) -> str:
        """The spelling of a call to the one copy of an operation's code."""
        operation, names = OPERATIONS[name], [f"x{k}" for k in range(arity)]
        has_two = operation.results == 2
        params = ", ".join([f"V {x}" for x in names] + ["V& y0", "V& y1"] * has_two)
        body = operation.spelling.format(*names, V="V", out="y0, y1")
        self.helpers[name] = (
            f"template <class V>\nJO_APART auto shared_{name}({params}) {{ return {body}; }}"
        )
        return (
            f"shared_{name}({', '.join([f'{{{k}}}' for k in range(arity)] + ['{out}'] * has_two)})"
        )

    def _index(self, index: ir.Index, varies: bool) -> str:
        def term(value: Value) -> str:
            return (
                self._as(value, True)
                if varies
                else self._names[value] + ".raw" * (not value.is_counter)
            )

        parts = [term(v) if step == 1 else f"{term(v)} * {step}" for v, step in ir.terms_of(index)]
        if ir.offset_of(index) or not parts:
            parts.append(str(ir.offset_of(index)))
        return " + ".join(parts)

    def _is_scattered(self, s: ir.Access) -> bool:
        return self._lanes.vary(*(value for value, _ in ir.terms_of(s.index)))

    def _place(self, index: ir.Index) -> str:
        """The arguments for an index that may differ between items."""
        base = ir.Affine(ir.terms_of(index))
        if base not in self._places:
            name = self._places[base] = f"place{next(self._numbers)}"
            self.add(f"gen::Place<N> {name}({self._index(base, True)}, {self._mask});")
        return f"{self._places[base]}, {ir.offset_of(index)}"

    def _load(self, s: ir.Load) -> None:
        buffer, kind = self._buffers[s.buffer], value_type(s.buffer.held, True)
        lies_apart = self._lanes.vary(s.buffer) and s.buffer not in self._schedule.wide.offsets
        if costs.is_contiguous(s, self._lanes):
            text = f"gen::load<{kind}>({buffer} + {self._index(s.index, False)}, n)"
        elif self._is_scattered(s) and self._lanes.hold_items and not lies_apart:
            text = f"gen::gather<{kind}>({buffer}, {self._place(s.index)})"
        elif self._is_scattered(s) or lies_apart:
            text = f"gen::gather<{kind}>({buffer}, {self._index(s.index, True)})"
        else:
            text = f"{buffer}[{self._index(s.index, False)}]"
        self.add(f"{self._declared(s.results[0])} = {text};", s.line)

    def _store(self, s: ir.Store) -> None:
        buffer, mask, value = self._buffers[s.buffer], self._mask, self._as(s.value, True)
        if costs.is_contiguous(s, self._lanes):
            place, rounding = f"{buffer} + {self._index(s.index, False)}", self._makers.get(s.value)
            is_result = s.buffer in self._schedule.function.results
            if is_result and rounding and rounding.name == f"round_to_{s.buffer.dtype}":
                value = self._as(rounding.args[0], True)  # The store rounds.
            if s.buffer in self._schedule.streamed:
                text = f"gen::store({place}, {value}, n, streams_{buffer})"
            else:
                text = f"gen::store({place}, {value}, n)"
        elif self._is_scattered(s):
            index = self._place(s.index) if self._lanes.hold_items else self._index(s.index, True)
            text = f"gen::scatter({buffer}, {index}, {value}, {mask})"
        else:
            place = f"{buffer}[{self._index(s.index, False)}]"
            if self._schedule.team:
                text = f"Team::put({place}, {self._as(s.value, False)}.raw)"
            elif not self._lanes.vary(s.buffer):
                text = f"{place} = {self._as(s.value, False)}.raw"
            elif s in self._lanes.masked:
                text = f"{place} = {self._select(mask, s.value, place)}"
            else:
                text = f"{place} = {value}"
        self.add(f"{text};", s.line)

    def _check(self, s: ir.Check) -> None:
        if self._schedule.on_gpu:
            return self.add(
                f"JO_CHECK({self._as(s.condition, False)}[0], {quoted(s.message)});", s.line
            )
        fails = f"~{self._as(s.condition, self._lanes.hold_items)}"
        self.add(
            f"if (({self._within(fails)}).any()) return task.fail({quoted(s.message)});", s.line
        )

    def _if(self, s: ir.If) -> None:
        diverges = self._lanes.diverges(s)
        for result in s.results:
            self.add(f"{self._declared(result)} = {'false' if result.dtype == BOOL else 0};")
        condition = self._as(s.condition, diverges)
        for is_second, (branch, values) in enumerate(zip(s.branches, s.values)):
            opening = "else" if is_second else f"if ({condition}[0])"
            if diverges:
                mask = f"mask{next(self._numbers)}"
                opening = (
                    f"if (B1 {mask} = {self._within('~' * is_second + condition)}; {mask}.any())"
                )
                self._masks.append(mask)
            with self.braces(opening, line=s.line):
                self.block(branch)
                for result, value in zip(s.results, values):
                    name, text = self._names[result], self._like(value, result)
                    if diverges and is_second:
                        text = self._select(mask, value, name)
                    self.add(f"{name} = {text};")
            if diverges:
                self._masks.pop()

    def _loop(self, s: ir.Loop) -> None:
        counter = self._names[s.counter] = f"k{next(self._numbers)}"
        if self._lanes.vary(s.counter) and self._schedule.team:
            return self._team_loop(s, counter)
        if self._lanes.vary(s.counter):
            return self._folding_loop(s, counter)
        if grain := self._grain(s):
            with (
                self._on_threads(s, str(s.count), str(grain)),
                self.braces(
                    f"for (int64_t {counter} = first; {counter} < last; ++{counter})", line=s.line
                ),
            ):
                return self.block(s.body)
        for carried, start, result in zip(s.carried, s.starts, s.results):
            self.add(f"{self._declared(carried)} = {self._like(start, carried)};")
            if self._lanes.vary(carried) == self._lanes.vary(result):
                self._names[result] = self._names[carried]
            else:
                self.add(f"{self._declared(result)} = {self._like(start, result)};")
        if diverges := self._lanes.diverges(s):
            self.add(f"B1 going{counter[1:]} = {self._masks[-1] if self._masks else 'true'};")
            self._masks.append(f"going{counter[1:]}")
        if s.count is None:
            opening = "while (true)"
        elif s.reverse:
            opening = f"for (int64_t {counter} = {s.count - 1}; {counter} >= 0; --{counter})"
        else:
            opening = f"for (int64_t {counter} = 0; {counter} < {s.count}; ++{counter})"
        with self.braces(opening, line=s.line):
            self.block(s.body)
            self._advance(s, self._masks.pop() if diverges else None)

    def _grain(self, s: ir.Loop) -> int | None:
        return None if self._is_on_threads else self._schedule.grain(s)

    @contextmanager
    def _on_threads(self, s: ir.Loop, count: str, grain: str) -> Iterator[None]:
        """A function of a range of steps, which has buffers of its own for those in the loop."""
        inside = list(s.walk())
        blocks = {block for statement in inside for block in statement.blocks}
        buffers = (
            t.buffer for t in inside if isinstance(t, ir.Access) and t.buffer.block in blocks
        )
        own = memory.Workspace([(buffer, (0, 0)) for buffer in dict.fromkeys(buffers)], 64)
        function = "[&](const gen::Task& task, int64_t first, int64_t last)"
        with self.braces(f"task.share({count}, {grain}, {own.size}, {function}", "});"):
            for buffer, offset in own.offsets.items():
                kind = element_type(buffer.held)
                self.add(f"{kind}* {self._buffers[buffer]} = task.buffer<{kind}>({offset});")
            self._is_on_threads = True
            yield
            self._is_on_threads = False

    def _advance(self, s: ir.Loop, mask: str | None) -> None:
        """Gives the carried values their next ones, all at once, in the lanes of the mask."""
        updates = []
        for carried, following, result in zip(s.carried, s.nexts, s.results):
            name, text = self._names[carried], self._like(following, carried)
            if mask and self._lanes.vary(carried):
                text = self._select(mask, following, name)
            updates.append((name, text))
            if self._names.get(result, name) != name and mask and s.folds is None:
                updates.append(
                    (self._names[result], self._select(mask, following, self._names[result]))
                )
        if not set(s.carried).isdisjoint(s.nexts):
            for name, text in updates:
                self.add(f"decltype({name}) next_{name} = {text};")
            updates = [(name, f"next_{name}") for name, _ in updates]
        for name, text in updates:
            self.add(f"{name} = {text};")

    def _break(self, s: ir.Break) -> None:
        if not self._lanes.vary(s.condition):
            return self.add(f"if (!{self._as(s.condition, False)}[0]) break;", s.line)
        self.add(f"{self._masks[-1]} &= {self._as(s.condition, True)};", s.line)
        self.add(f"if (!{self._masks[-1]}.any()) break;")

    def _team_loop(self, s: ir.Loop, counter: str) -> None:
        """The threads of a block take the steps in turn. Each has a vector of one lane."""
        writes = any(isinstance(inner, ir.Store) for inner in s.walk())
        for carried, start in zip(s.carried, s.starts):
            self.add(f"{self._declared(carried)} = {self._as(start, True)};")
        if writes:
            self.add("Team::wait();")
        steps = f"int {counter} = threadIdx.x; {counter} < {s.count}; {counter} += Team::size"
        with self.braces(f"for ({steps})", line=s.line):
            self.add("constexpr int n = 1;")
            self.block(s.body)
            self._advance(s, None)
        if writes:
            self.add("Team::wait();")
        self._fold(s, "Team::fold")

    def _fold(self, s: ir.Loop, function: str) -> None:
        for result, carried, name in zip(s.results, s.carried, s.folds or ()):
            joined = OPERATIONS[name].spelling.format("a", "b")
            combine = f"[](auto a, auto b) JO_STEP {{ return {joined}; }}"
            self.add(f"{self._declared(result)} = {function}({self._names[carried]}, {combine});")

    def _folding_loop(self, s: ir.Loop, counter: str) -> None:
        lane = element_type(self._schedule.lane_type)
        size = sum(costs.cost_of(inner, self._lanes) for inner in s.body.walk())
        waits = s.folds or any(inner.blocks for inner in s.body.statements)
        # The rounds of a random generator are one long chain, on two values.
        draws = any(isinstance(t, ir.Op) and t.name == "threefry" for t in s.body.statements)
        is_chain = (waits and size <= 12) or (draws and size <= 128)
        registers = 4 if is_chain else 2 if size <= 64 else 1
        for result in s.results:
            self.add(f"{self._declared(result)};")
        with self.braces(""):
            self.add(f"constexpr int N = gen::width({registers} * jo::lanes<{lane}>, {s.count});")
            self.add(f"JO_VARYING_TYPES({lane}, N);")
            for carried, start in zip(s.carried, s.starts):
                self.add(f"{self._declared(carried)} = {self._as(start, True)};")
            opening = f"gen::along<N, {s.count}>([&](int64_t {counter}, int n) JO_STEP"
            closing, threads = "});", ExitStack()
            if grain := self._grain(s):
                vectors = f"gen::divide_up({s.count}, N)"
                threads.enter_context(self._on_threads(s, vectors, f"{grain} / N + 1"))
                closing = "}, first, last);"
            with threads, self.braces(opening, closing, s.line):
                for buffer in self._schedule.prefetches.get(s, ()):
                    self.add(
                        f"gen::prefetch<N>({self._buffers[buffer]}, {buffer.size} + {counter});"
                    )
                self._masks.append(f"gen::first_lanes<{lane}, N>(n)")
                self.block(s.body)
                self._advance(s, self._masks.pop())
            self._fold(s, "gen::fold")
