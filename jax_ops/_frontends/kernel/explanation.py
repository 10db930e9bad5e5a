"""What `.explain` reports."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from jax_ops._base import _jax, jaxprs
from jax_ops._compiler import Unsupported
from jax_ops._core.definition import Unavailable
from jax_ops._core.derivatives.linear import derivative_p
from jax_ops._core.primitive import call_p
from jax_ops._frontends.kernel.item import ItemFunction
from jax_ops._frontends.kernel.lowering import Batch
from jax_ops._frontends.kernel.source import Compiled
from jax_ops._frontends.kernel.targets import default_platform, target_of


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a kernel would run a call. Nothing is built to find out."""

    name: str
    items: int
    refused: str | None = None  # Why it is not one kernel, if it is not.
    lanes: str = ""  # What feeds them.
    memory: int = 0  # Bytes of workspace for one thread.
    source: str = ""
    notes: tuple[str, ...] = ()  # On its parts, and on other ways to call it.

    @property
    def summary(self) -> str:
        how = f"plain JAX, since {self.refused}" if self.refused else f"lanes: {self.lanes}"
        return f"{self.items:,} item{'s' * (self.items != 1)}; {how}"

    def __repr__(self) -> str:
        if self.refused:
            how = "is not one kernel" if self.notes else "runs as plain JAX"
            return "\n  ".join([f"{self.name} {how}: {self.refused}", *self.notes])
        lines = [
            f"{self.name}, on {self.items:,} item{'s' * (self.items != 1)}, is one kernel.",
            f"lanes:  {self.lanes}",
            f"memory: {self.memory:,} bytes for each thread, beyond its arguments and results",
            f"source: {len(self.source.splitlines()):,} lines, in .source",
        ]
        return "\n  ".join([*lines, *self.notes])


def explain(item: ItemFunction, batch: Batch) -> Explanation:
    name, platform, items = item.settings.name, default_platform(), batch.items * batch.groups
    try:
        if reason := "it has no items" if not items else item.emitter.objection(platform, batch):
            return Explanation(name, items, reason)
        plan, source = item.emitter.native(platform, batch.convention).source(
            target_of(platform), batch.items
        )
    except Unsupported as error:
        return Explanation(name, items, str(error))
    return Explanation(name, items, None, plan.lanes, plan.memory.size, source.text)


def of_equation(equation: jaxprs.Equation) -> list[Explanation]:
    """Of each generated kernel that it calls, bodies apart."""
    avals, platform = [x.aval for x in equation.invars], default_platform()
    if equation.primitive is derivative_p:
        with suppress(Unavailable):
            jaxpr = equation.params["linear"].resolve(avals, platform).jaxpr
            return [found for found, _ in parts_of(jaxpr)]
    call = equation.params["call"] if equation.primitive is call_p else None
    if not call or not (source := call.op.source(Compiled)):
        return []
    return [explain(*source.planned(call, avals, platform))]


def parts_of(jaxpr: _jax.Jaxpr) -> Iterator[tuple[Explanation, str]]:
    """Of each kernel that it calls, with the call's source."""
    for equation in _jax.equations(jaxpr):
        yield from ((found, jaxprs.source(equation)) for found in of_equation(equation))
