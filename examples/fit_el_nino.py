"""Finds the period of El Niño, by fitting a state-space model through `jo.kernel`.

The model is a damped cycle, driven by random shocks and seen through noise. A Kalman filter gives
its likelihood, which is climbed by gradient from many starting points at once. Plain JAX then does
the same, with the same function. Both find that these data need no noise beyond the shocks.

The data are monthly sea surface temperatures of the Pacific off Peru, from 1950 to 2010. They are
in the public domain, from NOAA's National Weather Service (ERSST.v3b, Niño 1+2), and come with
statsmodels.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.stats import norm
from statsmodels.datasets import elnino

import jax_ops as jo

STARTS, STEPS = 64, 200

Likelihood = Callable[[Array, Array, Array, Array], Array]


@jo.kernel
def log_likelihood(F: Array, Q: Array, noise: Array, ys: Array) -> Array:
    """The state moves by F, with shocks of covariance Q. `ys` is its first element, with noise."""

    def step(state: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
        m, P = state
        error, variance = y - m[0], P[0, 0] + noise
        gain = P[0] / variance
        m, P = m + gain * error, P - jnp.outer(gain, P[0])
        return (F @ m, F @ P @ F.T + Q), norm.logpdf(error, scale=jnp.sqrt(variance))

    return lax.scan(step, (jnp.zeros(len(F)), jnp.eye(len(F))), ys)[1].sum()


def anomalies() -> np.ndarray:
    """Each month's temperature, less the mean of that month over all the years."""
    by_year = elnino.load_pandas().data.drop(columns="YEAR").to_numpy()
    return (by_year - by_year.mean(0)).ravel()


def parameters(free: Array) -> tuple[Array, Array, Array, Array]:
    """The period, the damping, and the standard deviations of the shocks and of the noise."""
    return 2 + jnp.exp(free[0]), jax.nn.sigmoid(free[1]), abs(free[2]), abs(free[3])


@dataclass
class Fit:
    parameters: list[float]
    log_likelihood: float
    first_seconds: float  # Of the first step, which compiles.
    seconds: float  # Of all the others.


def fit(likelihood: Likelihood, ys: Array, starts: int = STARTS) -> Fit:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, STEPS), b1=0.8, b2=0.9)

    def loss(free: Array, ys: Array) -> Array:
        period, damping, shock, noise = parameters(free)
        cos, sin = jnp.cos(2 * jnp.pi / period), jnp.sin(2 * jnp.pi / period)
        F = damping * jnp.array([[cos, sin], [-sin, cos]])
        return -likelihood(F, shock**2 * jnp.eye(2), noise**2, ys)

    @jax.jit
    def step(free: Array, state: optax.OptState, ys: Array) -> tuple[Array, optax.OptState, Array]:
        losses, gradients = jax.vmap(jax.value_and_grad(loss), (0, None))(free, ys)
        updates, state = optimizer.update(gradients, state)
        return free + updates, state, losses

    bounds = [1, 0, 0.1, 0.1], [5, 3, 1, 1]
    free = jnp.asarray(np.random.default_rng(0).uniform(*bounds, (starts, 4)))
    state, times = optimizer.init(free), []
    for _ in range(STEPS):
        start = time.perf_counter()
        free, state, losses = jax.block_until_ready(step(free, state, ys))
        times.append(time.perf_counter() - start)
    best = jnp.nanargmin(losses)
    found = [float(x) for x in parameters(free[best])]
    return Fit(found, -float(losses[best]), times[0], sum(times[1:]))


def main() -> None:
    ys = jnp.asarray(anomalies())
    print(f"Fitting a cycle to {len(ys)} months of sea temperatures (NOAA), from {STARTS} starts.")
    ours, plain = fit(log_likelihood, ys), fit(log_likelihood.__wrapped__, ys)

    labels = ["period (months)", "damping", "shocks (deg C)", "noise (deg C)", "log-likelihood"]
    labels += ["first step, compiling (s)", f"the other {STEPS - 1} steps (s)"]
    columns = [[*f.parameters, f.log_likelihood, f.first_seconds, f.seconds] for f in (ours, plain)]
    print(f"\n{'':26}{'jo.kernel':>12}{'plain JAX':>12}")
    for label, left, right in zip(labels, *columns):
        print(f"{label:26}{left:12.3f}{right:12.3f}")

    is_as_likely = abs(ours.log_likelihood - plain.log_likelihood) < 0.01
    if not (is_as_likely and np.allclose(ours.parameters, plain.parameters, rtol=0.01, atol=0.005)):
        sys.exit("The two fits differ.")
    print(
        f"\nThe fits agree. With jo.kernel a step is {plain.seconds / ours.seconds:.1f}x as fast."
    )


if __name__ == "__main__":
    main()
