"""Spells a nest for a GPU: a program for NVRTC, against generated/cuda.h."""

from jax_ops._compiler.emit.printer import Printer
from jax_ops._compiler.emit.source import Signature, Source, buffer_names, preamble
from jax_ops._compiler.emit.spelling import element_type, quoted
from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.gpu.plans import GpuPlan
from jax_ops._compiler.scalar import ir


def for_cuda(plan: GpuPlan, signature: Signature, header: str) -> Source:
    """`header` declares the kernel, whose parameter is `jo_launch`."""
    p = _Printer(plan, signature)
    p.declare_buffers()
    p.block(plan.nest.body)
    main = [f"using Team = gen::Team<{max(plan.team, 1)}>;", "", "template <class Launch>"]
    main += ["JO_FN void run(const Launch& launch) {", *p.lines, "}"]
    head = "\n".join(preamble(p, "jax_ops/generated/cuda.h", signature.name))
    return Source(
        head, (), "\n".join(main), f"\n{header} {{ jo_{signature.name}::run(jo_launch); }}\n"
    )


def _names_the_warp(statement: ir.Statement) -> bool:
    return any(
        isinstance(s, gir.Open | gir.WarpAdd) or (isinstance(s, ir.Op) and s.name == "team_largest")
        for s in statement.walk()
    )


class _Printer(Printer):
    def __init__(self, plan: GpuPlan, signature: Signature) -> None:
        super().__init__(buffer_names(plan.nest, signature.labels))
        self._plan, self._memory = plan, plan.memory
        self.spellers |= {
            ir.Check: self._check,
            ir.Items: self._items,
            gir.AtomicAdd: lambda s: self._put("jo::atomic_add(&{}, {});", s),
            gir.AtomicAddOnce: lambda s: self._put("Team::add({}, {});", s),
            gir.Close: self._close,
            gir.Open: self._open,
            gir.Phase: self._phase,
            gir.Shared: self._shared_loop,
            gir.Spread: self._spread_loop,
            gir.StoreOnce: lambda s: self._put("Team::put({}, {});", s),
            gir.Wait: lambda _: self.add("Team::wait();"),
            gir.WarpAdd: lambda s: self._put("warp.add({}, {});", s),
        }

    def declare_buffers(self) -> None:
        """The workspace has an item's buffers, and then for each block its own and its threads'."""
        memory = self._memory
        for buffer in memory.local:
            self.add(f"{element_type(buffer.dtype)} {self.buffers[buffer]}[{buffer.size}];")
        shared = [(element_type(b.dtype), self.buffers[b], b.size) for b in memory.shared]
        if memory.tiles.size:
            shared.append(("char", "tiles", memory.tiles.size))
        for kind, name, size in shared:
            self.add(f"__shared__ __align__(8) {kind} shared_{name}[{size}];")
            self.add(f"{kind}* {name} = gen::shared(shared_{name}, launch);")
        item = f"{memory.size} * int64_t(blockIdx.y)"
        block = f"{item} + {memory.of_item.size} + {memory.for_a_block} * int64_t(blockIdx.x)"
        for start, part in ((item, memory.of_item), (block, memory.of_block)):
            for buffer, offset in part.offsets.items():
                kind, name = element_type(buffer.dtype), self.buffers[buffer]
                self.add(f"{kind}* {name} = gen::at<{kind}>(launch.workspace, {start} + {offset});")
        own = f"gen::at<char>(launch.workspace, {block} + {memory.of_block.size})"
        for buffer, offset in memory.of_thread.offsets.items():
            kind = f"gen::Own<{element_type(buffer.dtype)}, {memory.threads}>"
            self.add(f"{kind} {self.buffers[buffer]}({own}, {offset});")

    def _items(self, s: ir.Items) -> None:
        opening = "for (int64_t item = Team::number(); item < items; item += Team::count())"
        if self._plan.phases:
            self.add("const int64_t item = launch.first + blockIdx.y;")
        else:
            self.add("const int64_t items = gen::items_of(launch.call);")
        with self.braces("" if self._plan.phases else opening):
            if _names_the_warp(s):
                place = "threadIdx.x, Team::size" if self._plan.team else "item, items"
                self.add(f"const gen::Warp warp({place});")
            for k, buffer in enumerate([*self._plan.nest.arguments, *self._plan.nest.results]):
                kind = "const " * buffer.is_argument + element_type(buffer.dtype)
                address = f"gen::item_of<{kind}>(launch.call, launch.arrays[{k}], item)"
                name = "__restrict__ " * buffer.is_argument + self.buffers[buffer]
                self.add(f"{kind}* {name} = {address};")
            self.block(s.body)

    def _phase(self, s: gir.Phase) -> None:
        with self.braces(f"if (launch.phase == {self._plan.nest.items.body.statements.index(s)})"):
            self.block(s.body)

    def _spread_loop(self, s: gir.Spread) -> None:
        k = self.name(s.counter)
        self.repeat(s, f"for (int64_t {k} = blockIdx.x; {k} < {s.count}; {k} += gridDim.x)")

    def _shared_loop(self, s: gir.Shared) -> None:
        k, end = self.name(s.counter), str(s.count)
        start, step = f"int {k} = threadIdx.x", "Team::size"
        if s.is_spread:
            start, step = f"int64_t {k} = gen::thread()", "gen::threads()"
        elif s.order.bounds:
            start, end = (
                f"{start} + {self.number(s.order.bounds[0])}",
                self.number(s.order.bounds[1]),
            )
        opening = f"for ({start}; {k} < {end}; {k} += {step})"
        if _names_the_warp(s):
            opening += f" if (const gen::Warp warp({k}, {end}); true)"
        self.repeat(s, opening)

    def _open(self, s: gir.Open) -> None:
        kind = f"gen::Tile<{element_type(s.tile.dtype)}, {s.rows}, {s.tile.size}>"
        tile = self.buffers[s.tile]
        self.add(f"const {kind} {tile}(tiles + {self._memory.tiles.offsets[s.tile]});")
        if s.copies:
            self.add(f"{tile}.fetch(warp, &{self.element(s)}, {self.number(s.length)});")

    def _close(self, s: gir.Close) -> None:
        if s.copies:
            tile = self.buffers[s.tile]
            self.add(f"{tile}.flush(warp, &{self.element(s)}, {self.number(s.length)});")
        self.add("warp.wait();")

    def _put(self, form: str, s: ir.Store) -> None:
        self.add(form.format(self.element(s), f"{self.value(s.value, 1)}[0]"), s.line)

    def _check(self, s: ir.Check) -> None:
        self.add(f"JO_CHECK({self.number(s.condition)}, {quoted(s.message)});", s.line)
