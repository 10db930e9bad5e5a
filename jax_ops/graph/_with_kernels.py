"""Adds the steps that compile kernels to the default back end, which uses public names alone."""

from collections.abc import Sequence

import jax

from jax_ops.graph._backend import Backend, Step
from jax_ops.graph._graph import Options
from jax_ops.graph._regions import LoneLoops, Loops, Runs, Survey, Whole


class WithKernels(Backend):
    """Another back end, and the options `loops` and `runs`.

    If `loops` is None, it is on for a CPU alone. So is `runs`, unless `loops` is False.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, options={**backend.options, "loops": None, "runs": None})
        self._backend = backend

    def _catches_vmap(self, options: Options) -> bool:
        return (
            options["loops"] in (True, None)
            and _is_on(options, "loops", jax.default_backend() == "cpu")
            and not options["int8"]
        )

    def steps(self, options: Options) -> Sequence[Step]:
        on_cpu, survey = jax.default_backend() == "cpu", Survey()
        has_loops = _is_on(options, "loops", on_cpu)
        has_runs = _is_on(options, "runs", on_cpu and has_loops)
        steps = list(self._backend.steps({name: options[name] for name in self._backend.options}))
        if has_runs:
            steps = [Runs(survey, with_products=True), *steps, Runs(survey, with_products=False)]
        steps = [Loops(survey), LoneLoops(survey), *steps] if has_loops else steps
        return [Whole(survey), *steps] if has_loops and has_runs else steps


def _is_on(options: Options, name: str, default: bool) -> bool:
    wanted = options[name]
    if wanted not in (True, False, None):
        raise TypeError(f"the option {name} must be True, False or None, not {wanted!r:.60}")
    return default if wanted is None else bool(wanted)
