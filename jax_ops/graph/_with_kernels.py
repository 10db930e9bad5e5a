"""Adds the steps that compile kernels to the default back end, which uses public names alone."""

from collections.abc import Sequence

from jax_ops.graph._backend import Backend, Step
from jax_ops.graph._default.switches import is_on
from jax_ops.graph._graph import Options
from jax_ops.graph._regions import LoneLoops, Loops, Runs, Survey, Whole


class WithKernels(Backend):
    """Another back end, and the options `loops` and `runs`.

    If `loops` is None, it is on where the layers are. So is `runs`, unless `loops` is False.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, options={**backend.options, "loops": None, "runs": None})
        self._backend = backend

    def _catches_vmap(self, options: Options) -> bool:
        return options["loops"] in (True, None) and is_on(options, "loops") and not options["int8"]

    def steps(self, options: Options) -> Sequence[Step]:
        survey = Survey()
        has_loops = is_on(options, "loops")
        has_runs = is_on(options, "runs", has_loops)
        steps = list(self._backend.steps({name: options[name] for name in self._backend.options}))
        if has_runs:
            steps = [Runs(survey, with_products=True), *steps, Runs(survey, with_products=False)]
        steps = [Loops(survey), LoneLoops(survey), *steps] if has_loops else steps
        return [Whole(survey), *steps] if has_loops and has_runs else steps
