"""Samples the parameters of a state-space model with NumPyro's NUTS, through a C++ likelihood.

kalman.cc has no gradient code. The same filter as a `lax.scan` is here to compare with.
"""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo

kalman = jo.load(Path(__file__).with_suffix(".cc")).kalman


def kalman_scan(y, a, q, c, r):
    def step(carry, observed):
        mean, p = carry
        variance, error = c @ p @ c + r, observed - c @ mean
        gain = p @ c / variance
        mean, p = a @ (mean + gain * error), a @ (p - jnp.outer(gain, p @ c)) @ a.T + (q + q.T) / 2
        return (mean, p), jax.scipy.stats.norm.logpdf(error, 0, jnp.sqrt(variance))

    return jax.lax.scan(step, (jnp.zeros_like(c), jnp.eye(len(c), dtype=c.dtype)), y)[1].sum()


def cycle(damping, drift, noise, harmonics=3):
    """The arguments after `y` for a damped cycle that is observed with noise.

    Each harmonic has two states.
    """
    angles = 0.3 * np.arange(1, harmonics + 1)
    turns = [
        jnp.array([[cos, sin], [-sin, cos]]) for cos, sin in zip(np.cos(angles), np.sin(angles))
    ]
    a, c = damping * jax.scipy.linalg.block_diag(*turns), jnp.array([1.0, 0.0] * harmonics)
    return a, drift**2 * jnp.eye(len(c)), c, noise**2


def simulate(steps, *parameters):
    a, q, c, r = map(np.asarray, cycle(*parameters))
    rng, state, y = np.random.default_rng(0), np.zeros(len(c)), []
    for _ in range(steps):
        y.append(c @ state + rng.normal(0, np.sqrt(r)))
        state = a @ state + rng.multivariate_normal(np.zeros(len(c)), q)
    return jnp.array(y)


def sampler(likelihood, y, harmonics=3, draws=1000):
    """A jitted function from a key to posterior draws."""
    import numpyro
    from numpyro.distributions import HalfNormal, Uniform

    def model():
        damping = numpyro.sample("damping", Uniform(0, 1))
        drift, noise = (numpyro.sample(name, HalfNormal(1)) for name in ("drift", "noise"))
        numpyro.factor("y", likelihood(y, *cycle(damping, drift, noise, harmonics)))

    def sample(key):
        nuts = numpyro.infer.NUTS(model)
        mcmc = numpyro.infer.MCMC(nuts, num_warmup=500, num_samples=draws, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    return jax.jit(sample)


if __name__ == "__main__":
    y, key = simulate(300, 0.9, 0.5, 0.7), jax.random.key(0)
    for name, likelihood in {"C++": kalman, "lax.scan": kalman_scan}.items():
        sample = sampler(likelihood, y).lower(key).compile()
        start = time.perf_counter()
        draws = jax.device_get(sample(key))
        summary = ", ".join(f"{k} {v.mean():.3f} ± {v.std():.3f}" for k, v in draws.items())
        print(f"{name}: {time.perf_counter() - start:.2f} s, {summary}")
