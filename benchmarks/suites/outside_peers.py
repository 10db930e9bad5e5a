"""Against plain C++ and MuJoCo's C

Programs of [the page of whole programs](programs.md), against the best that their users could get
by leaving JAX. The peers are in `benchmarks/outside`. Each program runs in a process of its own,
under `jo.optimize_for` and under `jo.kernel`. No time includes compiling.

- **`gradient_*`** is one gradient of a NumPyro posterior, in a loop of 200 leapfrog steps. The peer
  is C++ of the same precision on one thread, with its gradient derived by hand, its data laid out
  for it, `-O3 -march=native -ffast-math` and glibc's vector math. Both must trace the same path.
- **`mjx_*`** is 256 scenes in float64, against MuJoCo's `rollout` with a thread on each core. Both
  must reach the same positions, but for at most 2% of them.

`ROWS` may name some of the programs, with spaces between names or patterns, as in
`ROWS="gradient_* mjx_hopper"`.
"""

import fnmatch
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_ops as jo
from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.kernels import operations, races
from benchmarks.outside import in_cxx, in_mujoco
from benchmarks.programs import posteriors, simulation
from benchmarks.suites.programs import MOST_APART, share_apart

WRAPPERS = {"optimize_for": jo.optimize_for, "kernel": lambda job: jax.jit(jo.kernel(job))}
STEPS = 200


def ours(job: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Callable[[], Any]]:
    def run(function: Callable[..., Any]) -> Any:
        return jax.block_until_ready(function(*args))

    return {form: partial(run, wrap(job)) for form, wrap in WRAPPERS.items()}


def rows(work: str, seconds: Mapping[str, float], target: float | None, **more: Any) -> list[Row]:
    peers = {name: x for name, x in seconds.items() if name not in WRAPPERS}
    return [
        Row(f"{work}, {form}", {OURS: seconds[form], **peers}, target, **more) for form in WRAPPERS
    ]


def gradient(name: str, dtype: str) -> list[Row]:
    jax.config.update("jax_enable_x64", dtype == "float64")
    posterior = getattr(posteriors, name)
    job, args, _ = posteriors.leapfrog(posterior, STEPS)
    start = np.stack(args)
    racers = ours(job, args) | {"C++": in_cxx.contender(name, posterior()[1], start, STEPS)}

    def changes(state: Any, energies: Any) -> Any:
        return [*(np.stack(state) - start), energies - energies[0]]

    for form in WRAPPERS:
        races.check(f"{name}, {form}", changes(*racers[form]()), changes(*racers["C++"]()), dtype)
    seconds = {form: x / STEPS for form, x in harness.race(racers).items()}
    # A register holds half as many doubles, and the peak is of float32.
    flops = operations.count(job, *args) / STEPS * (2 if dtype == "float64" else 1)
    return rows(f"gradient_{name}, {dtype}", seconds, 0.9, flops=flops)


def physics(name: str, target: float) -> list[Row]:
    jax.config.update("jax_enable_x64", True)
    rollout, args, _ = getattr(simulation, f"mjx_{name}")()
    peer = in_mujoco.contender(simulation.mujoco_model(name), *map(np.array, args))
    racers = ours(jax.vmap(rollout), args) | {"MuJoCo": peer}
    for form in WRAPPERS:
        if (apart := share_apart(racers[form](), peer())) > MOST_APART:
            raise AssertionError(f"{name}: {apart:.1%} of the results of {form} differ from C's")
    return rows(f"mjx_{name}", harness.race(racers, turns=5), target)


PROGRAMS: dict[str, list[Callable[[], list[Row]]]] = {
    **{
        f"gradient_{name}": [partial(gradient, name, dtype) for dtype in ("float32", "float64")]
        for name in ("logistic", "radon", "mixture")
    },
    "mjx_hopper": [partial(physics, "hopper", 4)],
    "mjx_humanoid": [partial(physics, "humanoid", 2)],
}


def run() -> Iterator[Row]:
    patterns = os.environ.get("ROWS", "*").split()
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(PROGRAMS, pattern)]:
        raise SystemExit(f"ROWS names {', '.join(unknown)}; there are {', '.join(PROGRAMS)}")
    for name, measures in PROGRAMS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            for measure in measures:
                yield from harness.in_new_process(measure)
