"""Spells a nest for a CPU: a library's source, against generated/cpu.h."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from jax_ops._base import _dtypes
from jax_ops._compiler.emit.printer import Printer, holds_values
from jax_ops._compiler.emit.source import Signature, Source, buffer_names, preamble
from jax_ops._compiler.emit.spelling import element_type, quoted, value_type
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.scalar.ir import Buffer
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.costs import estimate
from jax_ops._compiler.vector.memory import Memory

# `own` is the workspace of one thread of a `Threads`, and `item` the first of the current vector.
_PARAMETERS = "const gen::Task& task, char* const main, char* const own, const int64_t item"


@dataclass(frozen=True)
class _Place:
    """Where in the source a statement stands."""

    width: vir.Width
    has_item: bool = False
    threads: vir.Threads | None = None
    leave: str = "return;"  # What follows a failure.
    named: frozenset[Buffer] = field(default_factory=frozenset)


def for_cpu(nest: ir.Nest, memory: Memory, signature: Signature) -> Source:
    items = nest.items
    assert isinstance(items, vir.Vectors)
    p = _Printer(nest, memory, signature)
    with p.scope(nest.body):
        p.block(nest.body)
    numbers = (
        f"{{{p.numbers[total]}, {total.size}, {interval * (total.lanes == 1)}}}"
        for total, interval in items.sums
    )
    sums = [f"constexpr gen::Summed sums[] = {{{', '.join(numbers)}}};"] if items.sums else []
    cost = int(min(1 + estimate(items.body).work, 2**40))
    plan = [quoted(signature.schema), "params", len(signature.params), "run", items.width.lanes]
    plan += [cost, memory.main.size, "sums" if sums else "nullptr", len(items.sums)]
    plan += ["true"] * items.refills
    main = [
        "void run(const gen::Task& task) {",
        f"  {_types(items.width)}",
        "  [[maybe_unused]] char *const main = task.workspace, *const own = nullptr;",
        "  [[maybe_unused]] const int64_t item = task.first;",
        *p.lines,
        "}",
        "",
        f"constexpr JoParam params[] = {{{', '.join(signature.params)}}};",
        f"constexpr gen::Plan plan{{{', '.join(map(str, plan))}}};",
        "jo::detail::Block block(gen::declare<plan>);",
    ]
    declarations = [f"bool part{k}({_PARAMETERS});" for k in range(len(p.parts))]
    head = preamble(p, "jax_ops/generated/cpu.h", signature.name)
    return Source("\n".join([*head, *sums, *declarations]), p.parts, "\n".join(main))


def _types(width: vir.Width) -> str:
    return f"JO_LANES({element_type(width.lane)}, {width.lanes});"


def _used(block: ir.Block) -> Iterator[Buffer]:
    """Within one function."""
    for s in block.statements:
        if not isinstance(s, vir.Apart | vir.Threads):
            yield from (s.buffer,) if isinstance(s, vir.Stage) else (*s.reads, *s.writes)
            for inner in s.blocks:
                yield from _used(inner)


class _Printer(Printer):
    def __init__(self, nest: ir.Nest, memory: Memory, signature: Signature) -> None:
        super().__init__(buffer_names(nest, signature.labels))
        self.parts: list[str] = []
        self.numbers = {buffer: k for k, buffer in enumerate([*nest.arguments, *nest.results])}
        self._memory, self._items = memory, nest.items
        assert isinstance(self._items, vir.Vectors)
        self._is_across, self._place = self._items.width.lanes > 1, _Place(self._items.width)
        self._sums = {total: k for k, (total, _) in enumerate(self._items.sums)}
        self._streamed = {
            s.buffer for s in nest.body.walk() if isinstance(s, vir.StoreRun) and s.streams
        }
        self.spellers |= {
            ir.Call: self._call,
            ir.Check: self._check,
            vir.Apart: self._apart,
            vir.Gather: self._gather,
            vir.LoadRun: self._load_run,
            vir.Packed: self._packed,
            vir.Peeled: self._peeled,
            vir.Prefetch: self._prefetch,
            vir.Scatter: self._scatter,
            vir.Stage: self._stage,
            vir.StoreRun: self._store_run,
            vir.Threads: self._threads,
            vir.Vectors: self._vectors,
            vir.Wide: self._wide,
        }

    @contextmanager
    def scope(self, block: ir.Block, place: _Place | None = None) -> Iterator[None]:
        """Names each buffer of the block that can be reached from here."""
        around, self._place = self._place, place or self._place
        new = (b for b in dict.fromkeys(_used(block)) if b not in self._place.named)
        named = [buffer for buffer in new if self._declare(buffer)]
        self._place = replace(self._place, named=self._place.named.union(named))
        yield
        self._place = around

    def _declare(self, buffer: Buffer) -> bool:
        place, name, main = self._place, self.buffers[buffer], self._memory.main
        own = self._memory.of_threads[place.threads] if place.threads else main
        kind = (
            value_type(buffer.dtype, buffer.lanes)
            if holds_values(buffer)
            else element_type(buffer.dtype)
        )
        if buffer in main.offsets or buffer in own.offsets:
            if buffer.lanes not in (1, place.width.lanes):
                return False
            base, workspace = ("main", main) if buffer in main.offsets else ("own", own)
            address = f"({kind}*)({base} + {workspace.offsets[buffer]})"
            if buffer in self._sums:
                address = f"task.sum(sums, {self._sums[buffer]}, {address})"
            self.add(f"{kind}* const {name} = {address};")
            return True
        is_own = buffer.block is self._items.body
        if buffer not in self.numbers or (is_own and not place.has_item):
            return False
        k, kind = self.numbers[buffer], "const " * buffer.is_argument + element_type(buffer.dtype)
        if is_own and self._is_across:
            self.add(f"const auto {name} = gen::Items<N>{{task, item}}.spread<{kind}>({k});")
        else:
            self.add(f"{kind}* const {name} = task.item<{kind}>({k}, item);")
        if buffer in self._streamed:
            size = buffer.size * buffer.dtype.itemsize
            self.add(f"const bool streams_{name} = task.should_stream({k}, {size});")
        return True

    def _vectors(self, s: vir.Vectors) -> None:
        for k, (total, interval) in enumerate(s.sums):
            name, totals = self.buffers[total], f"task.totals_of(sums, {k})"
            self.add(f"gen::Sum sum_{name}({name}, {totals}, {total.size}, {interval});")
        step = "gen::kQueued" if s.refills else "N"
        with self.braces(f"for (int64_t item = task.first; item < task.last; item += {step})"):
            count = f"gen::Items<{step}>{{task, item}}.count()"
            self.add(f"[[maybe_unused]] {self.declared(s.count)} = {count};")
            for total, _ in s.sums:
                self.add(f"sum_{self.buffers[total]}.expect({self.number(s.count)});")
            with self.scope(s.body, replace(self._place, has_item=True)):
                self.block(s.body)

    def _stage(self, s: vir.Stage) -> None:
        method, array = "read" if s.array.is_argument else "write", s.array
        template = f"<{element_type(array.dtype)}, {array.size}>"
        args = f"{self.numbers[array]}, {self.buffers[s.buffer]}"
        if s.item and s.mask:
            args += f", {self.name(s.item)}, {self.value(s.mask, s.item.lanes)}"
        self.add(f"gen::Items<N>{{task, item}}.{method}{template}({args});")

    def _wide(self, s: vir.Wide) -> None:
        for result in s.results:
            self.add(f"{self.declared(result)};")
        with self.braces(""):
            self.add(_types(s.width))
            with self.scope(s.body, replace(self._place, width=s.width)):
                self.block(s.body)
            self.assign(s.results, s.values)

    def _apart(self, s: vir.Apart) -> None:
        number = len(self.parts)
        self.parts.append("")
        with self.elsewhere() as lines, self.braces(f"JO_APART bool part{number}({_PARAMETERS})"):
            self.add(_types(self._place.width))
            with self.scope(s.body, replace(self._place, leave="return false;", named=frozenset())):
                self.block(s.body)
            self.add("return true;")
        self.parts[number] = "\n".join(lines)
        call = f"part{number}(task, main, own, item)"
        may_fail = any(inner.may_fail for inner in s.walk())
        self.add(f"if (!{call}) {self._place.leave}" if may_fail else f"{call};")

    def _threads(self, s: vir.Threads) -> None:
        size = self._memory.of_threads[s].size
        function = f"[&](const gen::Task& share, {self.declared(s.first)}, {self.declared(s.end)})"
        with self.braces(f"task.share({s.count}, {s.grain}, {size}, {function}", "});", s.line):
            self.add("[[maybe_unused]] char* const own = share.workspace;")
            with self.scope(
                s.body, replace(self._place, threads=s, leave="return;", named=frozenset())
            ):
                self.block(s.body)

    def _packed(self, s: vir.Packed) -> None:
        columns = (", ".join(self.value(x, 1) for x in column) for column in zip(*s.args))
        vector = self.spelling(s.name, s.is_shared).format(*map("gen::pack({})".format, columns))
        self.add(" ".join(f"{self.declared(result)};" for result in s.results))
        self.add(f"gen::unpack({vector}, {', '.join(map(self.name, s.results))});", s.line)

    def _peeled(self, s: vir.Peeled) -> None:
        step = f"[&]({self.declared(s.counter)}, [[maybe_unused]] {self.declared(s.n)}) JO_STEP"
        bounds = "".join(f", {self.number(bound)}" for bound in s.order.bounds or ())
        self.repeat(s, f"gen::along<N, {s.elements}>({step}", f"}}{bounds});")

    def _check(self, s: ir.Check) -> None:
        failing = f"task.fail({quoted(s.message)}); {self._place.leave}"
        self.add(f"if (!{self.number(s.condition)}) {{ {failing} }}", s.line)

    def _call(self, s: ir.Call) -> None:
        self.headers.add("jax_ops/generated/calls.h")
        rows = ((_dtypes.CODES[dtype], len(shape), *shape) for dtype, shape in s.types)
        types = ", ".join(str(number) for row in rows for number in row)
        lanes = max(x.lanes for x in s.arrays)
        mask = self.value(s.mask, lanes) if s.mask else "gen::Every()"
        arrays = ", ".join(f"gen::passed<{x.size}>({self.buffers[x]})" for x in s.arrays)
        with self.braces("", line=s.line):
            self.add(f"static constexpr int64_t types[] = {{{types}}};")
            names = ", ".join(map(quoted, s.callee))
            self.add(f"static constexpr JoCallee callee{{{names}, types}};")
            call = f"gen::Calling<{lanes}>(task, {mask})(callee, {s.count}, {arrays})"
            self.add(f"if (!{call}) {self._place.leave}")

    def _address(self, s: ir.Access | vir.Prefetch) -> str:
        return f"{self.buffers[s.buffer]} + ({self.index(s.index)})"

    def _count(self, n: ir.Register | None) -> str:
        return self.number(n) if n else "N"

    def _load_run(self, s: vir.LoadRun) -> None:
        (y,) = s.results
        load = f"gen::load<{value_type(y.dtype, y.lanes)}>({self._address(s)}, {self._count(s.n)})"
        self.add(f"{self.declared(y)} = {load};", s.line)

    def _store_run(self, s: vir.StoreRun) -> None:
        args = [self._address(s), self.value(s.value, self._place.width.lanes), self._count(s.n)]
        args += [f"streams_{self.buffers[s.buffer]}"] * s.streams
        self.add(f"gen::store({', '.join(args)});", s.line)

    def _prefetch(self, s: vir.Prefetch) -> None:
        self.add(f"gen::prefetch<N>({self.buffers[s.buffer]}, {self.index(s.index)});")

    def _reaching(self, s: vir.Gather | vir.Scatter) -> str:
        """The buffer, the index and the places, as places.h and tables.h take them."""
        places, lanes = s.places, self._place.width.lanes
        if places.each and places.agree and places.common:
            common = f"{self.number(places.agree)}, {self.number(places.common)}"
            text = f"gen::Agreeing<N>{{{self.value(places.each, lanes)}, {common}}}"
        elif places.each and places.span:
            kind = "InShortTable" if places.is_short else "InTable"
            text = f"gen::{kind}<N, {places.span}>{{{self.value(places.each, lanes)}}}"
        elif places.each:
            text = f"gen::Listed<N>({self.value(places.each, lanes)})"
        else:
            text = f"gen::Strided{{{places.stride}, {self._count(places.n)}}}"
        return f"{self.buffers[s.buffer]}, {self.index(s.index)}, {text}"

    def _gather(self, s: vir.Gather) -> None:
        self.add(" ".join(f"{self.declared(result)};" for result in s.results))
        function, results = "shared_" * s.is_shared + "take", ", ".join(map(self.name, s.results))
        self.add(f"gen::{function}({self._reaching(s)}, {results});", s.line)

    def _scatter(self, s: vir.Scatter) -> None:
        lanes = self._place.width.lanes
        mask = self.value(s.mask, lanes) if s.mask else "gen::Every()"
        values = ", ".join(self.value(value, lanes) for value in s.values)
        function = f"{'shared_' * s.is_shared}put<{str(s.adds).lower()}>"
        self.add(f"gen::{function}({self._reaching(s)}, {mask}, {values});", s.line)
