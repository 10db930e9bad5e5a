"""Functions of one item from other people's libraries, used as their manuals show."""

import jax
import jax.numpy as jnp
import numpy as np


def _near(rng, centre, items, spread=0.1):
    return np.float32(centre * (1 + spread * rng.standard_normal((items, *np.shape(centre)))))


def lotka_volterra(items):
    import diffrax

    def field(t, y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])

    def solve(p, max_steps=4096):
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


def kalman(items, steps=1000):
    from dynamax.linear_gaussian_ssm import inference

    def loglik(weights, ys):
        eye = jnp.eye(4)
        params = inference.make_lgssm_params(
            jnp.zeros(4), eye, weights, eye / 10, eye[:2], eye[:2, :2]
        )
        return inference.lgssm_filter(params, ys).marginal_loglik

    rng = np.random.default_rng(0)
    weights = _near(rng, 0.7 * np.eye(4) + 0.1 * np.eye(4, k=2), items)
    return loglik, (weights, rng.standard_normal((items, steps, 2), np.float32))


def hmm(items, steps=2000):
    from dynamax.hidden_markov_model import hmm_filter

    def loglik(scores, ys):
        likelihoods = -((ys[:, None] - jnp.linspace(-2, 2, 6)) ** 2) / 2
        return hmm_filter(jnp.full(6, 1 / 6), jax.nn.softmax(scores), likelihoods).marginal_loglik

    rng = np.random.default_rng(0)
    return loglik, (
        _near(rng, 1 + np.eye(6), items),
        rng.standard_normal((items, steps), np.float32),
    )


def nuts(items, steps=100):
    import blackjax

    def funnel(x):
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    def chain(start, key):
        sampler = blackjax.nuts(funnel, step_size=0.2, inverse_mass_matrix=jnp.ones(10))

        def step(state, key):
            state = sampler.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, sampler.init(start), jax.random.split(key, steps))[1]

    starts = np.random.default_rng(0).standard_normal((items, 10), np.float32)
    return chain, (starts, jax.random.split(jax.random.key(0), items))


def recurrent(cell, items, width=16, steps=100):
    from flax import linen

    model = linen.RNN(getattr(linen, cell)(width))
    xs = np.random.default_rng(0).standard_normal((items, steps, width), np.float32)
    return model.apply, (model.init(jax.random.key(0), xs[0, :1]), xs)
