"""The ways to run a kernel on a GPU. Each is carried out, and the fastest nest is kept.

A flow does not show what decides between them: the barriers, the workspace, and the blocks that it
leaves room for.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jax_ops._compiler.gpu import ir as gir
from jax_ops._compiler.gpu.costs import total_time
from jax_ops._compiler.gpu.memory import Memory, in_shared_memory, place
from jax_ops._compiler.gpu.phases import into_phases
from jax_ops._compiler.gpu.staging import stage
from jax_ops._compiler.gpu.teams import for_teams, team_size
from jax_ops._compiler.refusals import Unsupported
from jax_ops._compiler.rewrite.schedules import Schedule, has_rows
from jax_ops._compiler.scalar import ir
from jax_ops._compiler.target import WARP, Target
from jax_ops._compiler.tensor.flow import Flow
from jax_ops._compiler.vector.outline import share_code


@dataclass(frozen=True)
class GpuPlan:
    nest: ir.Nest
    memory: Memory
    team: int  # The threads of a block that shares an item, or 0.
    phases: tuple[int, ...]  # If an item has several blocks, how many in each launch.
    time: float  # For all the items, as a cost, beyond one launch.

    @property
    def lanes(self) -> str:
        """What feeds them, in words."""
        if not self.team:
            return "each item has a thread of the GPU"
        if not self.phases:
            return f"each item has a block of {self.team} threads of the GPU, along its rows"
        launches = f"{len(self.phases)} launches" if self.phases[1:] else "one launch"
        return (
            f"each item has up to {max(self.phases):,} blocks of {self.team} threads of the GPU, "
            f"in {launches}"
        )


def schedules(flow: Flow, target: Target, items: int) -> list[Schedule]:
    """A thread for each item; a block; and with maps, as many blocks as there is room for."""
    found = [Schedule(0, False)]
    if has_rows(flow):
        found.append(Schedule(0, True))
        # A failed check ends its thread, and the other threads and phases would go on without it.
        if not any(each.kind == "check" and each.params["message"] for each in flow.walk()):
            found.append(Schedule(0, True, True, threads=-(-target.resident(WARP) // items)))
    return found


def fastest(options: Iterable[Schedule], follow: Callable[[Schedule], GpuPlan]) -> GpuPlan:
    """Among equals the first. Raises Unsupported if there is none."""
    plans, refusals = [], []
    for schedule in options:
        try:
            plans.append(follow(schedule))
        except Unsupported as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[-1]
    return min(plans, key=lambda plan: plan.time)


def finish(
    nest: ir.Nest, schedule: Schedule, target: Target, items: int, run: Callable[..., ir.Nest]
) -> GpuPlan:
    """The passes after lowering. Raises Unsupported."""
    team = team_size(nest)
    if team and schedule.threads > 1:
        nest = run(into_phases, nest, team, -(-target.resident(team) // items), target)
    nest = run(for_teams, nest, team)
    shared = in_shared_memory(nest, team)
    nest = run(stage, nest, team, shared, target)
    nest = run(share_code, nest)
    memory = place(nest, team, shared)
    if memory.shared_bytes > target.shared_memory:
        raise Unsupported(f"it needs {memory.shared_bytes:,} bytes of a GPU's shared memory")
    if memory.size > target.workspace:
        raise Unsupported(
            f"it needs {memory.size / 2**30:.1f} GB of memory for each item, "
            f"and a kernel may take {target.workspace >> 30} GB"
        )

    if not team:  # Blocks of one warp let few items reach many processors.
        memory.block_items = min(WARP, items, target.workspace // max(memory.size, 1))
    phases = gir.phases_of(nest)
    room = (target.workspace // items - memory.of_item.size) // max(memory.for_a_block, 1)
    widths = tuple(max(min(phase.width, room), 1) for phase in phases)
    memory.blocks = max(widths, default=1)
    return GpuPlan(nest, memory, team, widths, total_time(nest, memory, widths, target, items))
