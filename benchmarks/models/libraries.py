"""Functions of one item from other people's libraries, used as their manuals show.

Each maker returns the function, and the arguments of a batch of items.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Case = tuple[Callable[..., jax.Array], tuple[Any, ...]]


def _near(rng: np.random.Generator, centre: np.ndarray, items: int) -> np.ndarray:
    return (centre * (1 + rng.standard_normal((items, *centre.shape)) / 10)).astype(np.float32)


def lotka_volterra(items: int) -> Case:
    import diffrax

    def field(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])

    def solve(p: jax.Array, max_steps: int = 4096) -> jax.Array:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=0,
            t1=10,
            dt0=0.1,
            y0=jnp.ones(2, p.dtype),
            args=p,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
            max_steps=max_steps,
        ).ys

    return solve, (_near(np.random.default_rng(0), np.array([1.5, 1, 3, 1]), items),)


def kalman(items: int, steps: int = 1000) -> Case:
    from dynamax.linear_gaussian_ssm import inference

    def loglik(weights: jax.Array, ys: jax.Array) -> jax.Array:
        eye = jnp.eye(4)
        params = inference.make_lgssm_params(
            jnp.zeros(4), eye, weights, eye / 10, eye[:2], eye[:2, :2]
        )
        return inference.lgssm_filter(params, ys).marginal_loglik

    rng = np.random.default_rng(0)
    weights = _near(rng, 0.7 * np.eye(4) + 0.1 * np.eye(4, k=2), items)
    return loglik, (weights, rng.standard_normal((items, steps, 2), np.float32))


def hmm(items: int, steps: int = 2000) -> Case:
    from dynamax.hidden_markov_model import hmm_filter

    def loglik(scores: jax.Array, ys: jax.Array) -> jax.Array:
        likelihoods = -((ys[:, None] - jnp.linspace(-2, 2, 6)) ** 2) / 2
        return hmm_filter(jnp.full(6, 1 / 6), jax.nn.softmax(scores), likelihoods).marginal_loglik

    rng = np.random.default_rng(0)
    return loglik, (
        _near(rng, 1 + np.eye(6), items),
        rng.standard_normal((items, steps), np.float32),
    )


def nuts(items: int, steps: int = 100) -> Case:
    import blackjax

    def funnel(x: jax.Array) -> jax.Array:
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    def chain(start: jax.Array, key: jax.Array) -> jax.Array:
        sampler = blackjax.nuts(funnel, step_size=0.2, inverse_mass_matrix=jnp.ones(10))

        def step(state: tuple, key: jax.Array) -> tuple:
            state = sampler.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, sampler.init(start), jax.random.split(key, steps))[1]

    starts = np.random.default_rng(0).standard_normal((items, 10), np.float32)
    return chain, (starts, jax.random.split(jax.random.key(0), items))


def recurrent(cell: str, items: int, width: int = 16, steps: int = 100) -> Case:
    from flax import linen

    model = linen.RNN(getattr(linen, cell)(width))
    xs = np.random.default_rng(0).standard_normal((items, steps, width), np.float32)
    return model.apply, (model.init(jax.random.key(0), xs[0, :1]), xs)
