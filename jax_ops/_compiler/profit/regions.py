"""Groups the equations of a body into the regions that may each become a kernel.

What cannot be compiled, or is better not, is a *barrier*. Each other equation runs as late as the
barriers allow, as it would when XLA fused it into its reader. Those between the same barriers that
pass values to each other make a region.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar

from jax_ops._base.jaxprs import Equation
from jax_ops._compiler.flatten.primitives import facts_of
from jax_ops._compiler.profit.xla import is_small_update
from jax_ops._compiler.tensor.dependence import reach


class Step(Protocol):
    """An equation, in whatever form its reader has it."""

    @property
    def inputs(self) -> Sequence[Hashable]: ...
    @property
    def outputs(self) -> Sequence[Hashable]: ...


S = TypeVar("S", bound=Step)


def in_order(
    steps: Sequence[S], is_barrier: Callable[[S], bool], equation_of: Callable[[S], Equation | None]
) -> list[tuple[list[S], bool]]:
    """The regions, and each barrier by itself, in an order that can run. Each comes with whether it
    is a region. Barriers keep their order."""
    makers = {y: k for k, step in enumerate(steps) for y in step.outputs}
    sources = [[makers[x] for x in step.inputs if x in makers] for step in steps]
    barriers = {k for k, step in enumerate(steps) if is_barrier(step)}
    for k, step in enumerate(steps):
        maker = makers.get(step.inputs[0]) if step.inputs else None
        is_of_given = maker is None or maker in barriers
        if is_of_given and (equation := equation_of(step)) and is_small_update(equation):
            barriers.add(k)
    # The place of the first barrier that needs each step.
    due = [k if k in barriers else len(steps) for k in range(len(steps))]
    for k in reversed(range(len(steps))):
        for source in sources[k]:
            equation = equation_of(steps[source])
            # XLA may read through a view for nothing, where a kernel would write it out.
            if k in barriers and equation and facts_of(equation).is_view:
                barriers.add(source)
            due[source] = min(due[source], source if source in barriers else due[k])
    links: defaultdict[int, list[int]] = defaultdict(list)
    for k in set(range(len(steps))) - barriers:
        for source in sources[k]:
            if source not in barriers and due[source] == due[k]:
                links[k].append(source)
                links[source].append(k)
    groups, seen = list[list[int]](), set[int]()
    for k in sorted(range(len(steps)), key=lambda k: (due[k], k)):
        if k not in seen:
            groups.append(sorted(reach(links, [k])))
            seen.update(groups[-1])
    return [([steps[k] for k in group], group[0] not in barriers) for group in groups]
