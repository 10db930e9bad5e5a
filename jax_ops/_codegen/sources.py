"""Puts a kernel's statements into a source file: a library for a CPU, or a CUDA program."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jax_ops._codegen import ir, memory
from jax_ops._codegen.printer import Printer, element_type, quoted, value_type
from jax_ops._codegen.schedule import Schedule


@dataclass(frozen=True)
class Signature:
    """How the kernel is known to the bridge."""

    name: str  # An identifier that no other kernel has.
    schema: str
    params: Sequence[str]  # The initialisers of its JoParams.
    labels: Sequence[str]  # The user's names for the arguments.


def _buffer_names(function: ir.Function, labels: Sequence[str]) -> dict[ir.Buffer, str]:
    words = ("_".join(re.findall(r"[A-Za-z0-9]+", label))[:40] for label in labels)
    names = {
        buffer: f"x{k}_{word}" for k, (buffer, word) in enumerate(zip(function.arguments, words))
    }
    names |= {buffer: f"y{k}" for k, buffer in enumerate(function.results)}
    return {b: names.get(b, f"buffer{k}") for k, b in enumerate(memory.in_order(function))}


def _file(printer: Printer, header: str, name: str, text: Sequence[str]) -> str:
    headers = [header, *sorted({op.header for op in printer.operations if op.header})]
    lines = ["// Written by jax_ops.kernel.", *(f"#include <{each}>" for each in headers), ""]
    lines += ["namespace {", f"namespace jo_{name} {{", "", "namespace gen = jo::generated;"]
    lines += ["JO_UNIFORM_TYPES();", *printer.helpers.values(), *text]
    return "\n".join([*lines, "", "}  // namespace", "}  // namespace", ""])


def for_cpu(schedule: Schedule, signature: Signature) -> str:
    function, across = schedule.function, schedule.across
    names = _buffer_names(function, signature.labels)
    numbers = {buffer: k for k, buffer in enumerate([*function.arguments, *function.results])}
    shared = {b for b, is_it in zip(function.arguments, schedule.convention.shared) if is_it}
    p = Printer(schedule, names)

    def placed(buffer: ir.Buffer, offset: int) -> tuple[str, str]:
        """The type of a buffer's elements, and its address."""
        kind, place = element_type(buffer.held), str(offset)
        if schedule.lanes.vary(buffer):
            kind, place = value_type(buffer.held, True), f"{schedule.narrow.size} + {offset} * N"
        return kind, f"task.buffer<{kind}>({place})"

    def pointer(buffer: ir.Buffer, item: str) -> str:
        kind = f"{'' if buffer.block else 'const '}{element_type(buffer.dtype)}"
        return f"{kind}* {names[buffer]} = task.item<{kind}>({numbers[buffer]}, {item});"

    offsets = schedule.narrow.offsets | schedule.wide.offsets
    for buffer in names:
        if buffer in shared:
            p.add(pointer(buffer, "task.first"))
        elif buffer in offsets:
            kind, address = placed(buffer, offsets[buffer])
            p.add(f"{kind}* {names[buffer]} = {address};")
    sums, first = [], 0
    for buffer in schedule.sums:
        place = (
            f"{names[buffer]}, task.totals + {first}, {buffer.size}, {schedule.interval(buffer)}"
        )
        p.add(f"gen::Sum sum_{names[buffer]}({place});")
        sums.append(f"{{{numbers[buffer]}, {buffer.size}}}")
        first += buffer.size
    for buffer in filter(schedule.streamed.__contains__, function.results):
        size = buffer.size * buffer.dtype.itemsize
        p.add(
            f"const bool streams_{names[buffer]} = task.should_stream({numbers[buffer]}, {size});"
        )
    p.block(schedule.once)

    with p.braces("for (gen::Items<N> items{task, task.first}; items.count(); items.first += N)"):
        for buffer in (b for b in numbers if b not in shared):
            kind, k = element_type(buffer.dtype), numbers[buffer]
            if buffer in schedule.sums:
                p.add(f"sum_{names[buffer]}.expect(items.count());")
            elif buffer in schedule.staged:
                p.add(f"items.read<{kind}, {buffer.size}>({k}, {names[buffer]});")
            elif buffer not in offsets and not across:
                p.add(pointer(buffer, "items.first"))
            elif buffer not in offsets and across and schedule.estimate.accesses[buffer]:
                p.add(f"auto {names[buffer]} = items.spread<const {kind}>({k});")
        p.block(schedule.body)
        for buffer in function.results:
            kind, k = element_type(buffer.dtype), numbers[buffer]
            if across and buffer not in schedule.sums:
                p.add(f"items.write<{kind}, {buffer.size}>({k}, {names[buffer]});")

    lane = element_type(schedule.lane_type)
    lanes = f"{schedule.registers} * jo::lanes<{lane}>" if across else "1"
    if schedule.most_lanes:
        lanes = f"gen::width({lanes}, {schedule.most_lanes})"
    cost = int(min(schedule.cost * schedule.registers, 2**40))
    workspace = f"{schedule.narrow.size} + int64_t({schedule.wide.size}) * N"
    plan = [quoted(signature.schema), "params", str(len(signature.params)), "run", "N", str(cost)]
    plan += [workspace, "sums" if sums else "nullptr", str(len(sums))]
    text = [f"constexpr int N = {lanes};  // Items at a time.", f"JO_VARYING_TYPES({lane}, N);", ""]
    text += ["void run(const gen::Task& task) {", *p.lines, "}", ""]
    text += [f"constexpr JoParam params[] = {{{', '.join(signature.params)}}};"]
    text += [f"constexpr gen::Summed sums[] = {{{', '.join(sums)}}};"] if sums else []
    text += [f"constexpr gen::Plan plan{{{', '.join(plan)}}};"]
    text += ["jo::detail::Block block(gen::declare<plan>);"]
    return _file(p, "jax_ops/generated/cpu.h", signature.name, text)


def for_cuda(schedule: Schedule, signature: Signature, header: str) -> str:
    """`header` declares the kernel, whose parameter is `jo_launch`."""
    function = schedule.function
    names = _buffer_names(function, signature.labels)
    p = Printer(schedule, names)
    for buffer, name in names.items():
        kind = element_type(buffer.held)
        if buffer in schedule.local:
            p.add(f"{'__shared__ ' if schedule.team else ''}{kind} {name}[{buffer.size}];")
        elif buffer in schedule.narrow.offsets:
            offset = f"{schedule.narrow.size} * Team::number() + {schedule.narrow.offsets[buffer]}"
            p.add(f"{kind}* {name} = gen::at<{kind}>(launch.workspace, {offset});")
        elif buffer in schedule.wide.offsets:
            offset = str(schedule.wide.offsets[buffer])
            p.add(f"gen::Interleaved<{kind}> {name}(launch.workspace, {offset});")
    p.add("const int64_t items = gen::items_of(launch.call);")
    with p.braces("for (int64_t item = Team::number(); item < items; item += Team::count())"):
        for k, buffer in enumerate([*function.arguments, *function.results]):
            kind = f"{'' if buffer.block else 'const '}{element_type(buffer.dtype)}"
            address = f"gen::item_of<{kind}>(launch.call, launch.arrays[{k}], item)"
            p.add(f"{kind}* {'' if buffer.block else '__restrict__ '}{names[buffer]} = {address};")
        p.block(function.body)
    text = [f"using Team = gen::Team<{max(schedule.team, 1)}>;", "constexpr int N = 1;"]
    text += ["JO_VARYING_TYPES(float, N);"]
    text += ["", "template <class Launch>", "JO_FN void run(const Launch& launch) {", *p.lines, "}"]
    body = _file(p, "jax_ops/generated/cuda.h", signature.name, text)
    return f"{body}\n{header} {{ jo_{signature.name}::run(jo_launch); }}\n"
