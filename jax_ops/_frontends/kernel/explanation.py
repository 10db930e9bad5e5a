"""What `.explain` reports."""

from dataclasses import dataclass

from jax_ops._base import _jax
from jax_ops._codegen.graph import Unsupported
from jax_ops._codegen.schedule import Schedule
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays
from jax_ops._frontends.kernel.emit import Emitter, plan_batch


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a kernel would run a call. Nothing is built to find out."""

    name: str
    items: int
    refused: str | None = None  # Why it runs as plain JAX, if it does.
    lanes: str = ""  # What feeds them.
    memory: int = 0  # Bytes of workspace for one item.
    source: str = ""

    def __repr__(self) -> str:
        if self.refused:
            return f"{self.name} runs as plain JAX: {self.refused}"
        return (
            f"{self.name}, on {self.items:,} item{'s' * (self.items != 1)}, is one kernel.\n"
            f"  lanes:  {self.lanes}\n"
            f"  memory: {self.memory:,} bytes for an item, beyond its arguments and results\n"
            f"  source: {len(self.source.splitlines()):,} lines, in .source"
        )


def explain(name: str, emitter: Emitter, call: Call, operands: Arrays) -> Explanation:
    platform = "cuda" if _jax.has_cuda_device() or _jax.simulating_cuda.value else "cpu"
    batch = plan_batch(call, operands, platform, 0)
    try:
        if reason := emitter.left_to_xla(platform):
            return Explanation(name, batch.items, reason)
        chosen, source = emitter.native(platform, batch.convention).plan(batch.items)
    except Unsupported as error:
        return Explanation(name, batch.items, str(error))
    memory = chosen.narrow.size + chosen.wide.size
    return Explanation(name, batch.items, None, _lanes(chosen), memory, source)


def _lanes(chosen: Schedule) -> str:
    if chosen.team:
        return f"each item has a block of {chosen.team} threads of the GPU, along its rows"
    if chosen.on_gpu:
        return "each item has a thread of the GPU"
    if chosen.across:
        count = chosen.registers
        return f"each item has a lane, in {count} register{'s side by side' * (count > 1)}"
    if any(getattr(s, "folds", None) is not None for s in chosen.function.body.walk()):
        return "the elements along an item's rows"
    return "none, since one item has nothing to fill them with"
