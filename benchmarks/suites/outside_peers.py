"""Against plain C++, MuJoCo's C and CmdStan

Programs of [the page of whole programs](programs.md), against the best that their users could get
by leaving JAX. The peers are in `benchmarks/outside`. Each program runs in a process of its own,
under `jo.optimize_for` and under `jo.kernel`. No time includes compiling.

- **`gradient_*`** is one gradient of a NumPyro posterior, in a loop of 200 leapfrog steps. The peer
  is C++ of the same precision on one thread, with its gradient derived by hand, its data laid out
  for it, `-O3 -march=native -ffast-math` and glibc's vector math. Both must trace the same path.
- **`mjx_*`** is 256 scenes in float64, against MuJoCo's `rollout` with a thread on each core. Both
  must reach the same positions, but for at most 2% of them.
- **`nuts_*`** is NumPyro's NUTS in float64, with 4 chains of 500 iterations of warm-up and 500
  draws. A figure is the whole run's time over its leapfrog steps. Our `chain_method` is
  `jo.optimize_for(jax.vmap(chain))` or `jax.pmap(jo.kernel(chain))`, and JAX has the best of its
  three. CmdStan has `--O1`, `-march=native`, no range checks and its GLM functions. It runs a chain
  on each core, and its time includes starting and writing the draws. All must find the same
  posterior.

CmdStan has a column if `CMDSTAN` names its folder, where the models' builds are then kept. After
`micromamba create -p DIR -c conda-forge cmdstan`, that is `DIR/bin/cmdstan`. `ROWS` may name some
of the programs, with spaces between names or patterns, as in `ROWS="nuts_* mjx_hopper"`.
"""

import fnmatch
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import jax_ops as jo
from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.kernels import operations, races
from benchmarks.outside import in_cxx, in_mujoco, in_stan
from benchmarks.programs import posteriors, simulation
from benchmarks.suites.programs import share_apart

WRAPPERS = {"optimize_for": jo.optimize_for, "kernel": lambda job: jax.jit(jo.kernel(job))}
STEPS = 200
MOST_APART = 0.02  # The share of the positions that may differ between MJX and MuJoCo.
CHAINS, WARMUP, SAMPLES = 4, 500, 500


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


class WarmupKept(NUTS):
    """Adapts in its first draws, so that MCMC keeps those too and their steps can be counted."""

    def init(self, rng_key: jax.Array, num_warmup: int, *args: Any, **kwargs: Any) -> Any:
        return super().init(rng_key, WARMUP, *args, **kwargs)


class Run(NamedTuple):
    draws: Mapping[str, Any]  # Each is [chain, iteration, ...], with the warm-up.
    steps: Any


def sampler(name: str, chain_method: Any) -> Callable[[], Run]:
    """`MCMC.run` compiles at each call, so it is jitted whole."""
    model = getattr(posteriors, name)()[0]

    def run(key: jax.Array) -> Run:
        lengths = {"num_warmup": 0, "num_samples": WARMUP + SAMPLES, "num_chains": CHAINS}
        mcmc = MCMC(WarmupKept(model), **lengths, chain_method=chain_method, progress_bar=False)
        mcmc.run(key, extra_fields=["num_steps"])
        return Run(mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()["num_steps"])

    return harness.jitted(run, jax.random.key(0))


def check_posterior(what: str, got: Run, due: Run) -> None:
    """Means, and mean distances from the mean, agree within five of their standard errors."""

    def estimate(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        independent = np.clip(effective_sample_size(x), 1, CHAINS * SAMPLES)
        return x.mean((0, 1)), x.var((0, 1)) / independent

    for site in due.draws:
        pair = [
            np.float64(r.draws[site])[:, WARMUP:].reshape(CHAINS, SAMPLES, -1) for r in (got, due)
        ]
        for values in (pair, [abs(x - x.mean((0, 1))) for x in pair]):
            (a, a_variance), (b, b_variance) = map(estimate, values)
            if not (errors := np.max(abs(a - b) / np.sqrt(a_variance + b_variance))) < 5:
                raise AssertionError(f"{what}: {site} is off by {errors:.1f} standard errors")


def nuts(name: str) -> list[Row]:
    jax.config.update("jax_num_cpu_devices", CHAINS)
    jax.config.update("jax_enable_x64", True)
    methods = {
        "optimize_for": lambda chain: jo.optimize_for(jax.vmap(chain)),
        "kernel": lambda chain: jax.pmap(jo.kernel(chain)),
        "sequential": lambda chain: partial(jax.lax.map, chain),
        "vectorized": "vectorized",
        "parallel": "parallel",
    }
    racers: dict[str, Any] = {form: sampler(name, method) for form, method in methods.items()}
    runs = {form: racer() for form, racer in racers.items()}
    with tempfile.TemporaryDirectory() as folder:
        if in_stan.is_usable():
            data = getattr(posteriors, name)()[1]
            racers["CmdStan"] = in_stan.Chains(name, data, Path(folder), CHAINS, WARMUP, SAMPLES)
        seconds = harness.race(racers, turns=3)
        if in_stan.is_usable():
            columns = racers["CmdStan"].columns()
            runs["CmdStan"] = Run(columns, columns["n_leapfrog__"])
    for form in WRAPPERS:
        for peer in runs.keys() & {"sequential", "CmdStan"}:
            check_posterior(f"{name}, {form} against {peer}", runs[peer], runs[form])
    a_step = {form: x / int(runs[form].steps.sum()) for form, x in seconds.items()}
    plain = {method: a_step.pop(method) for method in ("sequential", "vectorized", "parallel")}
    best = min(plain, key=plain.__getitem__)
    return rows(f"nuts_{name} (JAX: {best})", {"JAX": plain[best], **a_step}, None)


PROGRAMS: dict[str, list[Callable[[], list[Row]]]] = {
    **{
        f"gradient_{name}": [partial(gradient, name, dtype) for dtype in ("float32", "float64")]
        for name in ("logistic", "radon", "mixture")
    },
    "mjx_hopper": [partial(physics, "hopper", 4)],
    "mjx_humanoid": [partial(physics, "humanoid", 2)],
    **{f"nuts_{name}": [partial(nuts, name)] for name in ("eight_schools", "radon", "logistic")},
}


def run() -> Iterator[Row]:
    patterns, found = os.environ.get("ROWS", "*").split(), []
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(PROGRAMS, pattern)]:
        raise SystemExit(f"ROWS names {', '.join(unknown)}; there are {', '.join(PROGRAMS)}")
    for name, measures in PROGRAMS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            for measure in measures:
                found += (new := harness.in_new_process(measure))
                yield from new
    for form in WRAPPERS:
        if own := [r for r in found if r.work.startswith("nuts") and r.work.endswith(form)]:
            peers = "JAX and CmdStan" if in_stan.is_usable() else "JAX alone"
            yield races.geometric_mean(f"NUTS against {peers}, {form}", own, 2.5)
