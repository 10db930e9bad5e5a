"""Fits predator-prey models with diffrax, twice. The second fit differs by one line."""

import time
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_ops as jo

TIMES = np.linspace(0, 5, 20)
TYPICAL = np.float32([1.5, 1, 3, 1])


def field(t: jax.Array, y: jax.Array, rates: jax.Array) -> jax.Array:
    prey, predators = y
    births, predation, deaths, growth = rates
    return jnp.stack(
        [prey * (births - predation * predators), predators * (growth * prey - deaths)]
    )


def solve(rates: jax.Array) -> jax.Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=TIMES[-1],
        dt0=0.1,
        y0=jnp.ones(2),
        args=rates,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    ).ys


def fit(solve: Callable, observed: jax.Array, steps: int) -> tuple[jax.Array, float, float]:
    """The rates of each population, and the seconds that compiling and then fitting took."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps))

    def loss(rates: jax.Array) -> jax.Array:
        return jnp.square(jax.vmap(solve)(rates) - observed).sum()

    @jax.jit
    def step(rates: jax.Array, moments: optax.OptState) -> tuple:
        updates, moments = optimizer.update(jax.grad(loss)(rates), moments)
        return rates + updates, moments

    rates = jnp.tile(TYPICAL, (len(observed), 1))
    moments, start = optimizer.init(rates), time.perf_counter()
    jax.block_until_ready(step(rates, moments))
    compiled = time.perf_counter()
    for _ in range(steps):
        rates, moments = step(rates, moments)
    return rates.block_until_ready(), compiled - start, time.perf_counter() - compiled


def main(populations: int = 256, steps: int = 200) -> list[jax.Array]:
    true = TYPICAL * np.random.default_rng(0).uniform(0.9, 1.1, (populations, 4)).astype("float32")
    observed, fits = jax.jit(jax.vmap(solve))(true), []
    for name, solver in (("diffrax", solve), ("with optimize_for", jo.optimize_for(solve))):
        rates, compiling, fitting = fit(solver, observed, steps)
        print(
            f"{name:>17}: {steps} steps in {fitting:.2f} s, after {compiling:.0f} s of compiling. "
            f"The rates are off by {abs(rates / true - 1).mean():.1%}"
        )
        fits.append(rates)
    return fits


if __name__ == "__main__":
    main()
