"""Gradients of one objective over many observations, in float64. No vmap is outside them.

The problems and their sizes are those of the GradBench suite: gmm, llsq, kmeans, ode and ba.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import normal, program


def _gaussians(d, k, n=1000):
    below = np.tril_indices(d, -1)

    def loglik(p, points):
        weights, means, log_scales, shears = p
        roots = jnp.zeros((k, d, d)).at[:, below[0], below[1]].set(shears)
        gaps = points[:, None] - means
        white = gaps * jnp.exp(log_scales) + jnp.einsum("kab,nkb->nka", roots, gaps)
        scores = jax.nn.log_softmax(weights) + log_scales.sum(1) - (white**2).sum(2) / 2
        return jax.nn.logsumexp(scores, 1).sum()

    p = normal(0, k), normal(1, k, d), 0.1 * normal(2, k, d), 0.1 * normal(3, k, len(below[0]))
    return jax.grad(loglik), (p, normal(4, n, d)), None


@program(x64=True)
def gaussians_2d():
    return _gaussians(2, 5)


@program(x64=True)
def gaussians_20d():
    return _gaussians(20, 25)


@program(x64=True)
def polynomial_fit(n=4096, terms=128):
    def miss(c, t):
        powers = jnp.cumprod(jnp.concatenate([jnp.ones(1), jnp.broadcast_to(t, terms - 1)]))
        return (powers @ c - jnp.sign(t)) ** 2

    loss = lambda c, ts: jax.vmap(miss, (None, 0))(c, ts).sum()
    return jax.grad(loss), (normal(0, terms), jnp.linspace(-1, 1, n)), None


@program(x64=True)
def k_means_newton():
    def spread(centres, points):
        return ((points[:, None] - centres) ** 2).sum(2).min(1).sum()

    def step(centres, points):
        slope = lambda c: jax.grad(spread)(c, points)
        g, h = jax.jvp(slope, (centres,), (jnp.ones_like(centres),))
        return centres - g / h

    points = normal(0, 10000, 8)
    return step, (points[:100] + 0.01, points), None


@program(x64=True)
def decay_chain(n=10000, steps=100, h=0.02):
    def total(rates):
        rate = lambda y: rates * (jnp.pad(y[:-1], (1, 0), constant_values=1) - y)

        def step(y, _):
            a = rate(y)
            b = rate(y + h / 2 * a)
            c = rate(y + h / 2 * b)
            return y + h / 6 * (a + 2 * (b + c) + rate(y + h * c)), None

        return (lax.scan(step, jnp.linspace(0, 1, n), length=steps)[0] ** 2).sum()

    return jax.grad(total), (1 + 0.1 * normal(0, n),), None


@program(x64=True)
def bundle_adjustment(cameras=50, points=8000, seen=32000):
    rng = np.random.default_rng(0)
    by, of = rng.integers(0, cameras, seen), rng.integers(0, points, seen)

    def miss(camera, point, pixel):
        turn, x = camera[:3], point - camera[3:6]
        angle = jnp.linalg.norm(turn)
        u = turn / angle
        x = (
            x * jnp.cos(angle)
            + jnp.cross(u, x) * jnp.sin(angle)
            + u * (u @ x) * (1 - jnp.cos(angle))
        )
        flat = x[:2] / (x[2] + 20)
        return ((flat * (1 + camera[6] * (flat @ flat)) * camera[7] - pixel) ** 2).sum()

    loss = lambda cs, xs, pixels: jax.vmap(miss)(cs[by], xs[of], pixels).sum()
    return (
        jax.grad(loss, (0, 1)),
        (normal(0, cameras, 8), normal(1, points, 3), normal(2, seen, 2)),
        None,
    )
