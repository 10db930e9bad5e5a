"""Three of the loops in Dr.Jit, on its LLVM back end, with an item in each SIMD lane.

It is given its own layout for free: each argument is transposed, so that the items are adjacent.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path

import drjit as dr
import numpy as np
from drjit.llvm import Array3f, Float, UInt32

from benchmarks import machine


def columns(x: Float, item: UInt32) -> Array3f:
    return Array3f(*(dr.gather(Float, x, item + k * len(item)) for k in range(3)))


def garch(item: UInt32, p: Float, returns: Float) -> Float:
    p, n, steps = columns(p, item), len(item), len(returns) // len(item)

    def step(t: UInt32, v: Float, total: Float) -> tuple[UInt32, Float, Float]:
        square = dr.square(dr.gather(Float, returns, t * n + item))
        return t + 1, p.x + p.y * square + p.z * v, total - 0.5 * (dr.log(v) + square / v)

    start = dr.zeros(UInt32, n), dr.ones(Float, n), dr.zeros(Float, n)
    return dr.while_loop(start, lambda t, *_: t < steps, step)[2]


def lorenz(item: UInt32, p: Float, u: Float) -> Float:
    p, h = columns(p, item), 0.002

    def f(u: Array3f) -> Array3f:
        return Array3f(
            p.x * (u.y - u.x), dr.fma(u.x, p.y - u.z, -u.y), dr.fma(u.x, u.y, -p.z * u.z)
        )

    def step(t: UInt32, u: Array3f) -> tuple[UInt32, Array3f]:
        a = f(u)
        b = f(dr.fma(a, h / 2, u))
        c = f(dr.fma(b, h / 2, u))
        return t + 1, dr.fma(dr.fma(b + c, 2, a) + f(dr.fma(c, h, u)), h / 6, u)

    start = dr.zeros(UInt32, len(item)), columns(u, item)
    return dr.sum(dr.while_loop(start, lambda t, _: t < 1000, step)[1])


def thomas(item: UInt32, *rows: Float) -> Float:
    n, steps = len(item), len(rows[0]) // len(item)
    ups, out = dr.empty(Float, n * steps), dr.empty(Float, n * steps)

    def down(t: UInt32, up: Float, r: Float) -> tuple[UInt32, Float, Float]:
        at = t * n + item
        lower, diagonal, upper, b = (dr.gather(Float, x, at) for x in rows)
        w = dr.rcp(diagonal - lower * up)
        up, r = upper * w, (b - lower * r) * w
        dr.scatter(ups, up, at)
        dr.scatter(out, r, at)
        return t + 1, up, r

    def back(t: UInt32, x: Float) -> tuple[UInt32, Float]:
        at = (steps - 1 - t) * n + item
        x = dr.gather(Float, out, at) - dr.gather(Float, ups, at) * x
        dr.scatter(result, x, at)
        return t + 1, x

    def zero() -> Float:
        return dr.zeros(Float, n)

    result = dr.empty(Float, n * steps)
    dr.while_loop((dr.zeros(UInt32, n), zero(), zero()), lambda t, *_: t < steps, down)
    dr.eval(ups, out)
    dr.while_loop((dr.zeros(UInt32, n), zero()), lambda t, _: t < steps, back)
    return result


def is_usable() -> bool:
    return dr.has_backend(dr.JitBackend.LLVM)


def use_every_core(items: int) -> None:
    """A thread's task is 16,384 items unless told otherwise, and only its C++ API can tell it."""
    dr.set_thread_count(machine.cores())
    core = ctypes.CDLL(str(next(Path(dr.__file__).parent.glob("libdrjit-core.*"))))
    power_of_two = 1 << (max(items // machine.cores(), 16).bit_length() - 1)
    core["_Z23jit_llvm_set_block_sizej"](power_of_two)


def contender(name: str, args: list[np.ndarray]) -> Callable[[], np.ndarray]:
    """The function is frozen, so a call traces nothing."""
    items, function = len(args[0]), {f.__name__: f for f in (garch, lorenz, thomas)}[name]
    use_every_core(items)
    frozen = dr.freeze(function)
    arrays = [UInt32(np.arange(items, dtype=np.uint32)), *(Float(x.T.ravel()) for x in args)]

    def run() -> np.ndarray:
        return frozen(*arrays).numpy().reshape(-1, items).T

    return run
