"""The functions that release 0.1.0 exported, pickled and shipped into kernels2-*.tar.xz.

Each program takes the two wrappers, so that it is its own reference with plain functions for them.
Nothing here may change, since a kernel is known by what it computes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def decay(rate, ys):
    return lax.scan(lambda x, y: (jnp.tanh(rate * x + y), None), 0.0, ys)[0] * 3


def doubled(rate, x):
    return lax.while_loop(lambda x: x[0] < 100, lambda x: rate * x, 1 + abs(x))


def gated(x, gate, w):
    h = x * jax.nn.silu(gate)
    return h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * w


def mixed(a, key):
    square = a @ a.T + jnp.eye(6)
    draw = jnp.linalg.cholesky(square) @ jax.random.normal(key, (6,))
    x = jnp.linalg.solve(square, draw) * np.linspace(1, 2, 6, dtype="f")
    return jnp.cumsum(x) + lax.cumlogsumexp(x) + x.argmax(), lax.top_k(x, 2)[0], jnp.sort(x)


def smooth(rate, ys):
    return lax.scan(lambda level, y: (level + rate * (y - level),) * 2, ys[0], ys)[1]


GATED = "gated(x: T[d], gate: T[d], w: T[d]) -> T[d]"


def values(*shape):
    return np.sin(np.arange(np.prod(shape), dtype="f") ** 1.5).reshape(shape)


def with_slopes(function):
    return jax.value_and_grad(lambda *args: jnp.square(function(*args)).sum(), (0, 1))


def programs(kernel, with_schema, optimize_for):
    """By name, a function and its arguments."""
    series, shared = (np.float32(0.5), values(24, 40)), (None, 0)
    keys = np.arange(48, dtype=np.uint32).reshape(24, 2)
    rows = values(5, 300), values(5, 300)[::-1], values(300)
    return {
        "gradient": (with_slopes(jax.vmap(kernel(decay), shared)), series),
        "each_gradient": (jax.vmap(jax.value_and_grad(kernel(decay)), shared), series),
        "while": (jax.vmap(kernel(doubled), shared), (np.float32(2), values(24, 3))),
        "mixed": (jax.vmap(kernel(mixed)), (values(24, 6, 6), keys)),
        "schema": (with_slopes(with_schema(gated)), rows),
        "loop": (with_slopes(jax.vmap(optimize_for(smooth), shared)), series),
        "inner_vmap": (optimize_for(jax.vmap(smooth, shared)), series),
    }
