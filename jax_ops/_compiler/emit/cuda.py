"""Spells a nest for a GPU: a program for NVRTC, against generated/cuda.h."""

from jax_ops._compiler.emit.printer import Printer
from jax_ops._compiler.emit.source import Signature, Source, buffer_names, preamble
from jax_ops._compiler.emit.spelling import element_type, quoted
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.vector import ir as vir
from jax_ops._compiler.vector.memory import Memory


def for_cuda(nest: ir.Nest, memory: Memory, team: int, signature: Signature, header: str) -> Source:
    """`header` declares the kernel, whose parameter is `jo_launch`."""
    p = _Printer(nest, signature)
    for buffer in memory.local:
        kind = "__shared__ " * bool(team) + element_type(buffer.dtype)
        p.add(f"{kind} {p.buffers[buffer]}[{buffer.size}];")
    for buffer, offset in memory.main.offsets.items():
        kind, name = element_type(buffer.dtype), p.buffers[buffer]
        if team:
            place = f"{memory.main.size} * Team::number() + {offset}"
            p.add(f"{kind}* {name} = gen::at<{kind}>(launch.workspace, {place});")
        else:
            p.add(f"gen::Interleaved<{kind}> {name}(launch.workspace, {offset});")
    p.block(nest.body)
    main = [f"using Team = gen::Team<{max(team, 1)}>;", "", "template <class Launch>"]
    main += ["JO_FN void run(const Launch& launch) {", *p.lines, "}"]
    head = "\n".join(preamble(p, "jax_ops/generated/cuda.h", signature.name))
    return Source(
        head, (), "\n".join(main), f"\n{header} {{ jo_{signature.name}::run(jo_launch); }}\n"
    )


class _Printer(Printer):
    def __init__(self, nest: ir.Nest, signature: Signature) -> None:
        super().__init__(buffer_names(nest, signature.labels))
        self._arrays = [*nest.arguments, *nest.results]
        self.spellers |= {
            ir.Check: self._check,
            ir.Items: self._items,
            vir.Shared: self._shared_loop,
            vir.StoreOnce: self._store_once,
            vir.Wait: lambda _: self.add("Team::wait();"),
        }

    def _items(self, s: ir.Items) -> None:
        self.add("const int64_t items = gen::items_of(launch.call);")
        with self.braces(
            "for (int64_t item = Team::number(); item < items; item += Team::count())"
        ):
            for k, buffer in enumerate(self._arrays):
                kind = "const " * buffer.is_argument + element_type(buffer.dtype)
                address = f"gen::item_of<{kind}>(launch.call, launch.arrays[{k}], item)"
                name = "__restrict__ " * buffer.is_argument + self.buffers[buffer]
                self.add(f"{kind}* {name} = {address};")
            self.block(s.body)

    def _shared_loop(self, s: vir.Shared) -> None:
        k = self.name(s.counter)
        self.repeat(s, f"for (int {k} = threadIdx.x; {k} < {s.count}; {k} += Team::size)")

    def _store_once(self, s: vir.StoreOnce) -> None:
        self.add(f"Team::put({self.element(s)}, {self.value(s.value, 1)}[0]);", s.line)

    def _check(self, s: ir.Check) -> None:
        self.add(f"JO_CHECK({self.number(s.condition)}, {quoted(s.message)});", s.line)
