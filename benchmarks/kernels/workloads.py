"""Functions of one item in plain JAX, as users write them: what `jo.kernel` is measured on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., jax.Array]
    make: Callable[[int], tuple[Any, ...]]  # The arguments for a batch of so many items.
    in_axes: int | tuple[int | None, ...]
    items: int

    def arguments(self, dtype: DTypeLike = jnp.float32, items: int = 0) -> list[jax.Array]:
        arrays = jax.device_put(self.make(items or self.items))
        return [x.astype(dtype) if is_float(x) else x for x in arrays]

    def are_mapped(self, count: int) -> list[bool]:
        axes = self.in_axes if isinstance(self.in_axes, tuple) else (self.in_axes,) * count
        return [axis == 0 for axis in axes]

    def first_item(self, args: list[jax.Array]) -> list[jax.Array]:
        return [x[0] if is_it else x for x, is_it in zip(args, self.are_mapped(len(args)))]


def is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def real(x: float) -> jax.Array:
    """A float32, or a float64 where JAX has them enabled."""
    return jnp.array(x, float)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


# Loops: a small state and many steps.


def garch(p, returns):
    def step(carry, r):
        v, total = carry
        return (p[0] + p[1] * r * r + p[2] * v, total - 0.5 * (jnp.log(v) + r * r / v)), None

    return lax.scan(step, (real(1), real(0)), returns)[0][1]


def lorenz(p, u, steps=1000):
    def f(u):
        return jnp.stack(
            [p[0] * (u[1] - u[0]), u[0] * (p[1] - u[2]) - u[1], u[0] * u[1] - p[2] * u[2]]
        )

    def step(u, _, h=0.002):
        a = f(u)
        b = f(u + h / 2 * a)
        c = f(u + h / 2 * b)
        return u + h / 6 * (a + 2 * b + 2 * c + f(u + h * c)), None

    return lax.scan(step, u, length=steps)[0].sum()


def kalman(F, H, ys):
    def step(carry, y):
        m, P, total = carry
        m, P = F @ m, F @ P @ F.T + 0.1 * jnp.eye(4)
        S, e = H @ P @ H.T + jnp.eye(2), y - H @ m
        K = jnp.linalg.solve(S, H @ P).T
        total += jax.scipy.stats.multivariate_normal.logpdf(e, jnp.zeros(2), S)
        return (m + K @ e, P - K @ S @ K.T, total), None

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4), real(0)), ys)[0][2]


def hmm(logits, means, ys):
    def step(carry, y):
        a, total = carry
        a = (a @ A) * jnp.exp(-0.5 * (y - means) ** 2)
        return (a / a.sum(), total + jnp.log(a.sum())), None

    A = jax.nn.softmax(logits)
    return lax.scan(step, (jnp.full(8, 0.125), real(0)), ys)[0][1]


def thomas(lower, diagonal, upper, b):
    def down(last, row):
        lo, d, up, r = row
        w = d - lo * last[0]
        return ((up / w, (r - lo * last[1]) / w),) * 2

    _, rows = lax.scan(down, (real(0), real(0)), (lower, diagonal, upper, b))
    return lax.scan(lambda x, row: (row[1] - row[0] * x,) * 2, real(0), rows, reverse=True)[1]


def arm(angles, links):
    R, tip = jnp.eye(3), jnp.zeros(3)
    for t, link in zip(angles, links):
        s, c = jnp.sin(t), jnp.cos(t)
        R = R @ jnp.array([[c, 0, s], [s, 0, -c], [0, 1, 0]])
        tip += R @ link
    return tip


def soft_dtw(x, y):
    def row(above, xi):
        def cell(left, near):
            corner, up, yj = near
            here = (xi - yj) ** 2 - jax.nn.logsumexp(-jnp.stack([left, corner, up]))
            return here, here

        _, new = lax.scan(cell, real(1e9), (above[:-1], above[1:], y))
        return jnp.concatenate([jnp.full(1, 1e9), new]), None

    return lax.scan(row, jnp.full(len(y) + 1, 1e9).at[0].set(0), x)[0][-1]


def small_solve(M, b):
    return jnp.linalg.solve(M @ M.T + jnp.eye(3), b)


def asian_option(p, key):
    def step(carry, key):
        s, total = carry
        s *= jnp.exp((p[0] - p[1] ** 2 / 2) / 252 + p[1] * jax.random.normal(key) / 252**0.5)
        return (s, total + s), None

    total = lax.scan(step, (real(1), real(0)), jax.random.split(key, 252))[0][1]
    return jnp.maximum(total / 252 - 1, 0)


def falling(drag, v):
    """The range of a throw. Each item takes its own number of steps."""

    def step(s):
        x, v = s
        return x + 0.01 * v, v + 0.01 * (jnp.array([0, -9.81]) - drag * jnp.linalg.norm(v) * v)

    x, v = lax.while_loop(lambda s: s[0][1] >= 0, step, (jnp.zeros(2), v))
    return x[0] - x[1] * v[0] / v[1]


# Rows: long arrays, with reductions or a recurrence along them.


def gated_norm(x, gate, w):
    h = x * jax.nn.silu(gate)
    return h * lax.rsqrt(jnp.mean(h * h) + 1e-6) * w


def rotary_norm(q, w, cos, sin):
    q = q * lax.rsqrt(jnp.mean(q * q, -1, keepdims=True) + 1e-6) * w
    a, b = jnp.split(q, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def distillation(student, teacher):
    log_p = jax.nn.log_softmax(teacher / 2)
    return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(student / 2)))


def selective_scan(u, dt, A, B, C):
    """Few items, each large: the independent channels must feed the lanes and threads."""

    def step(h, now):
        u, dt, B, C = now
        h = jnp.exp(dt[:, None] * A) * h + (dt * u)[:, None] * B
        return h, h @ C

    return lax.scan(step, jnp.zeros(A.shape), (u, jax.nn.softplus(dt), B, C))[1]


def tiled(n: int, *values: float) -> np.ndarray:
    return np.tile(np.float32(values), (n, 1))


LOOPS = dict(
    garch=Workload(garch, lambda n: (tiled(n, 0.1, 0.1, 0.8), normal(n, 1000)), 0, 256),
    lorenz=Workload(lorenz, lambda n: (tiled(n, 10, 28, 8 / 3), normal(n, 3)), 0, 1024),
    kalman=Workload(
        kalman,
        lambda n: (
            np.eye(4, dtype="f") * 0.8 + 0.03 * normal(n, 4, 4),
            normal(n, 2, 4),
            normal(n, 500, 2),
        ),
        0,
        64,
    ),
    hmm=Workload(hmm, lambda n: (normal(8, 8), normal(8), normal(n, 1000)), (None, None, 0), 256),
    thomas=Workload(
        thomas,
        lambda n: (
            0.3 * normal(n, 256),
            4 + 0.1 * normal(n, 256),
            0.3 * normal(n, 256),
            normal(n, 256),
        ),
        0,
        2048,
    ),
    arm=Workload(arm, lambda n: (normal(n, 7), normal(7, 3)), (0, None), 16384),
    soft_dtw=Workload(soft_dtw, lambda n: (normal(n, 64), normal(n, 64)), 0, 128),
    small_solve=Workload(small_solve, lambda n: (normal(n, 3, 3), normal(n, 3)), 0, 65536),
    asian_option=Workload(
        asian_option,
        lambda n: (np.float32([0.03, 0.2]), jax.random.split(jax.random.key(0), n)),
        (None, 0),
        4096,
    ),
    falling=Workload(
        falling, lambda n: (np.float32(0.02), 5 + 10 * abs(normal(n, 2))), (None, 0), 4096
    ),
)
ROWS = dict(
    gated_norm=Workload(
        gated_norm, lambda n: (normal(n, 1024), normal(n, 1024), normal(1024)), (0, 0, None), 4096
    ),
    rotary_norm=Workload(
        rotary_norm,
        lambda n: (normal(n, 12, 64), normal(64), normal(n, 32), normal(n, 32)),
        (0, None, 0, 0),
        4096,
    ),
    distillation=Workload(distillation, lambda n: (normal(n, 32000), normal(n, 32000)), 0, 128),
    selective_scan=Workload(
        selective_scan,
        lambda n: (
            normal(n, 512, 512),
            normal(n, 512, 512),
            -abs(normal(512, 16)),
            normal(n, 512, 16),
            normal(n, 512, 16),
        ),
        (0, 0, None, 0, 0),
        2,
    ),
)
