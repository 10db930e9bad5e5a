"""NumPyro's NUTS against JAX and CmdStan

Posteriors of [the page of whole programs](programs.md) in float64, with 4 chains of 500 iterations
of warm-up and 500 draws. A figure is the whole run's time, without compiling, over its leapfrog
steps. Our `chain_method` is `jo.optimize_for(jax.vmap(chain))` or `jax.pmap(jo.kernel(chain))`, and
JAX has the best of its three. CmdStan has `--O1`, `-march=native`, no range checks and its GLM
functions. It runs a chain on each core, and its time includes starting and writing the draws. All
must find the same posterior.

CmdStan has a column if `CMDSTAN` names its folder, where the models' builds are then kept. After
`micromamba create -p DIR -c conda-forge cmdstan`, that is `DIR/bin/cmdstan`.
"""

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
from benchmarks.harness import Row
from benchmarks.kernels import races
from benchmarks.outside import in_stan
from benchmarks.programs import posteriors
from benchmarks.suites.outside_peers import WRAPPERS, rows

CHAINS, WARMUP, SAMPLES = 4, 500, 500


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
    return rows(f"{name} (JAX: {best})", {"JAX": plain[best], **a_step}, None)


def run() -> Iterator[Row]:
    found = []
    for name in ("eight_schools", "radon", "logistic"):
        found += (new := harness.in_new_process(nuts, name))
        yield from new
    peers = "JAX and CmdStan" if in_stan.is_usable() else "JAX alone"
    for form in WRAPPERS:
        own = [row for row in found if row.work.endswith(form)]
        yield races.geometric_mean(f"against {peers}, {form}", own, 2.5)
