"""Adds the steps that compile kernels to the default back end, which uses public names alone."""

from collections.abc import Sequence

import jax

from jax_ops.graph._backend import Backend, Step
from jax_ops.graph._graph import Options
from jax_ops.graph._large_runs import LargeRuns
from jax_ops.graph._loops import Loops
from jax_ops.graph._small_runs import SmallRuns


class WithKernels(Backend):
    """Another back end, and the options `loops` and `runs`.

    If `loops` is None, it is on for a CPU alone. So is `runs`, unless `loops` is False.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, options={**backend.options, "loops": None, "runs": None})
        self._backend = backend

    def steps(self, options: Options) -> Sequence[Step]:
        on_cpu = jax.default_backend() == "cpu"
        has_loops = _is_on(options, "loops", on_cpu)
        has_runs = _is_on(options, "runs", on_cpu and has_loops)
        steps = list(self._backend.steps({name: options[name] for name in self._backend.options}))
        if has_runs:
            # Small products would pass for dense layers. Rows are better off in jax_ops.nn.
            steps = [SmallRuns(), *steps, LargeRuns()]
        return [Loops(), *steps] if has_loops else steps


def _is_on(options: Options, name: str, default: bool) -> bool:
    wanted = options[name]
    if wanted not in (True, False, None):
        raise TypeError(f"the option {name} must be True, False or None, not {wanted!r:.60}")
    return default if wanted is None else bool(wanted)
