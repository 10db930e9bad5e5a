"""Samples a hierarchical model of votes with NumPyro, twice. The second run differs by one line.

The model is a logistic regression of the vote for Dole or Clinton in 1996. It has slopes for age
and political leaning, and partly pooled intercepts for party, education and income.

The data are 944 answers to the American National Election Studies of 1996 (electionstudies.org).
They are in the public domain, and come with statsmodels.
"""

import sys
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import anes96

import jax_ops as jo

CHAINS = 4

survey = anes96.load_pandas().data
VOTES = survey["vote"].to_numpy(int)
TRAITS = {name: survey[name].to_numpy() for name in ("age", "selfLR")}
GROUPS = {name: np.unique(survey[name], return_inverse=True) for name in ("PID", "educ", "income")}


def model() -> None:
    logits = numpyro.sample("intercept", dist.Normal(0, 2))
    for name, x in TRAITS.items():
        logits += numpyro.sample(f"slope of {name}", dist.Normal()) * (x - x.mean()) / x.std()
    for name, (levels, level) in GROUPS.items():
        spread = numpyro.sample(f"spread of {name}", dist.HalfNormal())
        logits += spread * numpyro.sample(name, dist.Normal().expand([len(levels)]))[level]
    numpyro.sample("vote", dist.Bernoulli(logits=logits), obs=VOTES)


@dataclass
class Fit:
    posterior: dict[str, dict[str, np.ndarray]]
    compiling: float  # In seconds.
    sampling: float


def fit(chain_method: Any, draws: int) -> Fit:
    def sample(key: jax.Array) -> dict[str, jax.Array]:
        lengths = {"num_warmup": draws, "num_samples": draws, "num_chains": CHAINS}
        mcmc = MCMC(NUTS(model), **lengths, chain_method=chain_method, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=True)

    key, start = jax.random.key(0), time.perf_counter()
    program = jax.jit(sample).lower(key).compile()  # Only to time the two stages apart.
    compiled = time.perf_counter()
    samples = jax.device_get(program(key))
    sampled = time.perf_counter()
    return Fit(summary(samples), compiled - start, sampled - compiled)


def errors_apart(a: Fit, b: Fit) -> float:
    """The largest gap between the two means of a parameter, in its Monte Carlo standard errors."""

    def gap(x: dict[str, np.ndarray], y: dict[str, np.ndarray]) -> float:
        variance = x["std"] ** 2 / x["n_eff"] + y["std"] ** 2 / y["n_eff"]
        return np.max(abs(x["mean"] - y["mean"]) / np.sqrt(variance))

    return np.max([gap(a.posterior[name], b.posterior[name]) for name in a.posterior])


def main(draws: int = 1000) -> tuple[Fit, Fit]:
    print(f"{len(VOTES)} voters (ANES 1996); {CHAINS} chains of {draws} draws, after as many more.")
    plain = fit("parallel", draws)
    ours = fit(lambda chain: jax.pmap(jo.kernel(chain)), draws)

    print(f"\n{'':18}{'NumPyro':>16}{'with jax_ops':>16}")
    for name in plain.posterior:
        if name not in GROUPS:
            both = (f.posterior[name] for f in (plain, ours))
            print(f"{name:18}" + "".join(f"{x['mean']:9.2f} ± {x['std']:.2f}" for x in both))
    print(f"{'compiling (s)':18}{plain.compiling:16.1f}{ours.compiling:16.1f}")
    print(f"{'sampling (s)':18}{plain.sampling:16.1f}{ours.sampling:16.1f}")
    if not errors_apart(plain, ours) < 5:
        sys.exit("The two posteriors differ.")
    whole = (ours.compiling + ours.sampling) / (plain.compiling + plain.sampling)
    print(
        f"\nThe posteriors agree. With jax_ops, sampling takes {ours.sampling / plain.sampling:.2f}"
        f" of the time, and the whole run {whole:.2f}."
    )
    return plain, ours


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CHAINS)  # NumPyro's parallel chains need one each.
    main()
