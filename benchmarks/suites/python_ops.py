"""Python ops

The same NumPy function, `x + 1` on float32, runs in a jitted program as a Python op and through
`jax.pure_callback`. Times include dispatch and the wait for the result. A Python op reads XLA's
own buffer, so at 64 MB it pays for the addition and for one copy of the result.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

import jax_ops as jo
from benchmarks.harness import OURS, Row, jitted, race


def add_one(x: np.ndarray) -> np.ndarray:
    return np.asarray(x) + 1


def callback(x: jax.Array) -> jax.Array:
    return jax.pure_callback(add_one, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def chain(function: Callable, length: int) -> Callable:
    def chained(x: jax.Array) -> jax.Array:
        for _ in range(length):
            x = function(x)
        return x

    return chained


def run() -> Iterator[Row]:
    op = jo.op("add_one(x: T[n]) -> T[n]")(add_one)
    for work, size, length, target in [
        ("one call, 8 elements", 8, 1, 2.0),
        ("20 calls in one program, 8 elements", 8, 20, 2.0),
        ("one call, 64 MB", 16 << 20, 1, None),
    ]:
        x = np.ones(size, np.float32)
        contenders = {OURS: op, "pure_callback": callback}
        times = race({name: jitted(chain(f, length), x) for name, f in contenders.items()})
        yield Row(work, times, target)
