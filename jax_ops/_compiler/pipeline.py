"""The order of the passes, from a flow to a nest that only remains to be spelled."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jax_ops._compiler import thresholds
from jax_ops._compiler.emit.cpu import for_cpu
from jax_ops._compiler.emit.source import Signature, Source
from jax_ops._compiler.gpu import plans as gpu
from jax_ops._compiler.lowering.items import lower
from jax_ops._compiler.lowering.scope import Room
from jax_ops._compiler.refusals import TooLarge, Unsupported
from jax_ops._compiler.rewrite.halves import round_states
from jax_ops._compiler.rewrite.hoist import hoist
from jax_ops._compiler.rewrite.layouts import arrange
from jax_ops._compiler.rewrite.maps import form_maps, roll_up
from jax_ops._compiler.rewrite.products import fuse_products, spell_out_products
from jax_ops._compiler.rewrite.schedules import Schedule, choose
from jax_ops._compiler.rewrite.share import share
from jax_ops._compiler.rewrite.sums import into_sinks
from jax_ops._compiler.rewrite.updates import add_in_place, update_last
from jax_ops._compiler.scalar.dead_code import eliminate
from jax_ops._compiler.scalar.fusion import fuse
from jax_ops._compiler.scalar.ir import Nest
from jax_ops._compiler.scalar.text import nest_text
from jax_ops._compiler.scalar.verify import verify_nest
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor.description import Description
from jax_ops._compiler.tensor.flow import Convention, Flow
from jax_ops._compiler.tensor.prune import prune
from jax_ops._compiler.tensor.text import flow_text
from jax_ops._compiler.tensor.verify import verify_flow
from jax_ops._compiler.tensor.work import written_out
from jax_ops._compiler.vector.ir import Threads, Vectors, Wide
from jax_ops._compiler.vector.memory import Memory, place
from jax_ops._compiler.vector.outline import outline, share_code
from jax_ops._compiler.vector.packing import pack_math
from jax_ops._compiler.vector.rows import join_rows
from jax_ops._compiler.vector.threads import share_loops
from jax_ops._compiler.vector.traffic import prefetch_rows, prefetch_tapes, stream_results
from jax_ops._compiler.vector.vectorise import vectorise

Form = TypeVar("Form", Flow, Nest)


@dataclass(frozen=True)
class Plan:
    nest: Nest
    memory: Memory

    def for_cpu(self, signature: Signature) -> Source:
        return for_cpu(self.nest, self.memory, signature)

    @property
    def lanes(self) -> str:
        """What feeds them, in words."""
        items = self.nest.items
        assert isinstance(items, Vectors)
        if items.width.lanes > 1:
            return f"each item has a lane, {items.width.lanes} at a time"
        statements = self.nest.body.walk()
        if not any(isinstance(s, Wide) for s in statements):
            return "none, since one item has nothing to fill them with"
        has_threads = any(isinstance(s, Threads) for s in statements)
        return "the elements along an item's rows" + ", which threads share" * has_threads


def plan(description: Description, target: Target, items: int) -> Plan | gpu.GpuPlan:
    """For about so many items in a group. Raises Unsupported."""
    run, convention = _Runner(description.name), description.convention
    flow = run(round_states, run.show("flatten", description.flow))
    flow = run(share, flow)
    flow = run(prune, flow)
    if target.is_gpu:
        return gpu.fastest(
            gpu.schedules(flow, target, items),
            lambda each: gpu.finish(
                _lowered(flow, convention, each, target, run), each, target, items, run
            ),
        )
    schedule = choose(flow, convention, target, items)
    return _for_cpu(_lowered(flow, convention, schedule, target, run), schedule, target, items, run)


def _lowered(
    flow: Flow, convention: Convention, schedule: Schedule, target: Target, run: "_Runner"
) -> Nest:
    if schedule.has_maps:
        flow = run(hoist, flow)
        flow = run(form_maps, flow, target.for_maps)
    elif schedule.lane and written_out(flow) > thresholds.ROLLED_UP:
        flow = run(roll_up, flow)
    flow = run(spell_out_products, flow)
    flow = run(prune, flow)
    flow = run(into_sinks, flow, convention.summed, target)
    flow = run(prune, flow)
    flow = run(add_in_place, flow)
    flow = run(arrange, flow)
    flow = run(hoist, flow)
    flow = run(prune, flow)
    flow = run(fuse_products, flow)
    flow = run(prune, flow)
    flow = run(update_last, flow)

    room = Room(target, schedule.has_rows, schedule.threads, schedule.lane)
    nest = run(lower, flow, convention, room)
    nest = run(eliminate, nest)
    nest = run(fuse, nest)
    if (size := len(nest.body.walk())) > target.largest_kernel:
        raise TooLarge(f"it has {size:,} statements, and the limit is {target.largest_kernel:,}")
    return nest


def _for_cpu(nest: Nest, schedule: Schedule, target: Target, items: int, run: "_Runner") -> Plan:
    nest = run(vectorise, nest, schedule.lane, items, target)
    nest = run(join_rows, nest, target)
    nest = run(eliminate, nest)
    nest = run(pack_math, nest, target)
    nest = run(share_loops, nest)
    nest = run(stream_results, nest)
    nest = run(prefetch_rows, nest, target)
    nest = run(prefetch_tapes, nest, target)
    nest = run(outline, nest)
    nest = run(share_code, nest)
    memory = place(nest)
    if memory.size > target.workspace:
        raise Unsupported(
            f"it needs {memory.size / 2**30:.1f} GB of memory for each thread, "
            f"and a kernel may take {target.workspace >> 30} GB"
        )
    return Plan(nest, memory)


class _Runner:
    """JAX_OPS_DUMP names a folder for each pass's result, and JAX_OPS_VERIFY=1 checks each."""

    def __init__(self, name: str) -> None:
        folder = os.environ.get("JAX_OPS_DUMP")
        self._folder = Path(folder, name) if folder else None
        self._verifies, self._count = os.environ.get("JAX_OPS_VERIFY") == "1", 0

    def __call__(self, function: Callable[..., Form], *args: Any) -> Form:
        return self.show(function.__name__, function(*args))

    def show(self, name: str, result: Form) -> Form:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            text = flow_text(result) if isinstance(result, Flow) else nest_text(result)
            (self._folder / f"{self._count:02}-{name}.txt").write_text(text + "\n")
        self._count += 1
        if self._verifies:
            try:
                verify_flow(result) if isinstance(result, Flow) else verify_nest(result)
            except Exception as error:
                error.add_note(f"After the pass {name}.")
                raise
        return result
