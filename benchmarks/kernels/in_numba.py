"""Three of the loops in Numba, each in two forms.

The plain form gives `prange` one item at a time. The other gives it a block of items, which is the
innermost loop, so that LLVM can put one in each SIMD lane. Batches are multiples of the block.
"""

import numba
import numpy as np
from numba import float32, prange

BLOCK = 32
Array = np.ndarray
Point = tuple[float, float, float]

parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
inline = numba.njit(inline="always", fastmath=True, error_model="numpy")


@inline
def garch_step(p: Point, v: float, total: float, r: float) -> tuple[float, float]:
    return p[0] + p[1] * r * r + p[2] * v, total - float32(0.5) * (np.log(v) + r * r / v)


@parallel
def garch(p: Array, returns: Array) -> Array:
    out = np.empty(len(p), float32)
    for i in prange(len(p)):
        own, v, total = (p[i, 0], p[i, 1], p[i, 2]), float32(1), float32(0)
        for r in returns[i]:
            v, total = garch_step(own, v, total, r)
        out[i] = total
    return out


@parallel
def garch_blocks(p: Array, returns: Array) -> Array:
    out = np.empty(len(p), float32)
    for block in prange(len(p) // BLOCK):
        at = slice(block * BLOCK, (block + 1) * BLOCK)
        q, rs = p[at].T.copy(), returns[at].T.copy()
        v, total = np.ones(BLOCK, float32), np.zeros(BLOCK, float32)
        for t in range(len(rs)):
            for k in range(len(v)):
                v[k], total[k] = garch_step((q[0, k], q[1, k], q[2, k]), v[k], total[k], rs[t, k])
        out[at] = total
    return out


@inline
def slope(p: Point, u: Point) -> Point:
    return p[0] * (u[1] - u[0]), u[0] * (p[1] - u[2]) - u[1], u[0] * u[1] - p[2] * u[2]


@inline
def moved(u: Point, h: float, d: Point) -> Point:
    return u[0] + float32(h) * d[0], u[1] + float32(h) * d[1], u[2] + float32(h) * d[2]


@inline
def lorenz_step(p: Point, u: Point) -> Point:
    a = slope(p, u)
    b = slope(p, moved(u, 0.001, a))
    c = slope(p, moved(u, 0.001, b))
    d = slope(p, moved(u, 0.002, c))
    return moved(u, 0.002 / 6, moved(moved(moved(a, 2, b), 2, c), 1, d))


@parallel
def lorenz(p: Array, start: Array) -> Array:
    out = np.empty(len(p), float32)
    for i in prange(len(p)):
        own, u = (p[i, 0], p[i, 1], p[i, 2]), (start[i, 0], start[i, 1], start[i, 2])
        for _ in range(1000):
            u = lorenz_step(own, u)
        out[i] = u[0] + u[1] + u[2]
    return out


@inline
def lorenz_lanes(q: Array, x: Array, y: Array, z: Array) -> None:
    for k in range(len(x)):
        x[k], y[k], z[k] = lorenz_step((q[0, k], q[1, k], q[2, k]), (x[k], y[k], z[k]))


@parallel
def lorenz_blocks(p: Array, start: Array) -> Array:
    out, size = np.empty(len(p), float32), 4 * BLOCK
    for block in prange(len(p) // size):
        at = slice(block * size, (block + 1) * size)
        q, x, y, z = p[at].T.copy(), start[at, 0].copy(), start[at, 1].copy(), start[at, 2].copy()
        for _ in range(1000):
            lorenz_lanes(q, x, y, z)
        out[at] = x + y + z
    return out


@parallel
def thomas(lower: Array, diagonal: Array, upper: Array, b: Array) -> Array:
    out, n = np.empty_like(b), b.shape[1]
    for i in prange(len(b)):
        ups, up, r, x = np.empty(n, float32), float32(0), float32(0), float32(0)
        for t in range(n):
            w = float32(1) / (diagonal[i, t] - lower[i, t] * up)
            up, r = upper[i, t] * w, (b[i, t] - lower[i, t] * r) * w
            ups[t], out[i, t] = up, r
        for t in range(n - 1, -1, -1):
            out[i, t] = x = out[i, t] - ups[t] * x
    return out


@parallel
def thomas_blocks(lower: Array, diagonal: Array, upper: Array, b: Array) -> Array:
    """Few items to a block, since their rows are 1 kB apart and share sets of the cache."""
    out, n, size = np.empty_like(b), b.shape[1], 4
    for block in prange(len(b) // size):
        ups, rs = np.empty((n + 1, size), float32), np.empty((n + 2, size), float32)
        for k in range(size):
            ups[0, k] = rs[0, k] = rs[n + 1, k] = 0
        for t in range(n):
            for k in range(size):
                i = block * size + k
                w = float32(1) / (diagonal[i, t] - lower[i, t] * ups[t, k])
                ups[t + 1, k], rs[t + 1, k] = (
                    upper[i, t] * w,
                    (b[i, t] - lower[i, t] * rs[t, k]) * w,
                )
        for t in range(n, 0, -1):
            for k in range(size):
                out[block * size + k, t - 1] = rs[t, k] = rs[t, k] - ups[t, k] * rs[t + 1, k]
    return out


FORMS = {
    "garch": (garch, garch_blocks),
    "lorenz": (lorenz, lorenz_blocks),
    "thomas": (thomas, thomas_blocks),
}
