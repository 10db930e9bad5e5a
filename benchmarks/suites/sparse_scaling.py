"""How the memory of a sparse gradient, and the time of an embedding update, grow with size.

Memory is the peak resident size of a new process that takes the gradient of a CSR matrix times a
vector, for its values and for the vector. For the growth, it is counted from just before the matrix
is made, after a small run has loaded JAX's compiler.

An update applies a gradient of 1,000 random rows, new ones at each call, to a donated float32 table
of 32 columns. "Near" rows are among the first 10 thousand at either size, so only the size of the
table differs. "Scattered" rows lie anywhere, so each one of the large table costs a walk of the
page tables and a read of main memory, while the small table stays in cache.

The peers are not other libraries but the limit, or the same work at the small size. A target of 0.7
stands for "about the same".
"""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Row, race
from jax_ops.sparse import RowSparse, adam_update, sgd_update

_GRADIENT = """
import re, sys, jax, numpy as np
from jax_ops.sparse import CSR

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def run(rows, entries):
    rng = np.random.default_rng(0)
    indptr = np.arange(rows + 1, dtype=np.int32) * (entries // rows)
    indices = rng.integers(0, rows, entries, np.int32)
    a = CSR(rng.random(entries, np.float32), indices, indptr, (rows, rows))
    grad = jax.jit(jax.grad(lambda d, x, a: ((a.with_data(d) @ x) ** 2).sum(), (0, 1)))
    jax.block_until_ready(grad(a.data, np.ones(rows, np.float32), a))

run(10, 100)
before = resident("VmRSS")
run(*map(int, sys.argv[1:]))
print(resident("VmHWM"), resident("VmHWM") - before)
"""


def _memory(rows: int, entries: int) -> list[int]:
    """The whole process's peak, and its growth."""
    command = [sys.executable, "-c", _GRADIENT, str(rows), str(entries)]
    return list(map(int, subprocess.check_output(command).split()))


def _updater(update: Callable[..., Any], state: list[jax.Array], span: int) -> Callable[[], Any]:
    rng, shape = np.random.default_rng(0), state[0].shape
    data = jnp.asarray(rng.random((1000, 32), np.float32))
    grads = itertools.cycle(
        [RowSparse(data, rng.integers(0, min(span, shape[0]), 1000), shape) for _ in range(300)]
    )
    step = jax.jit(update, donate_argnums=0)

    def call() -> None:
        state[:] = jax.block_until_ready(step(state, next(grads)))

    return call


def run() -> Iterator[Row]:
    peak, _ = _memory(10**6, 10**6)
    yield Row("process, 1M rows and 1M entries", {OURS: peak, "limit": 1e9}, 1, "bytes")
    small, large = (_memory(entries // 10, entries)[1] for entries in (10**6, 10**7))
    yield Row("growth, 10M entries", {OURS: large, "10 times 1M entries": 10 * small}, 0.7, "bytes")
    updates = {
        "SGD": (lambda state, grad: [sgd_update(*state, grad, 0.1)], 1),
        "Adam": (lambda state, grad: adam_update(*state, grad, 5, 0.1), 3),
    }
    for name, (update, tables) in updates.items():
        sizes = {OURS: 10**7, "10 thousand rows": 10**4}
        states = {who: [jnp.ones((m, 32)) for _ in range(tables)] for who, m in sizes.items()}
        for which, span in (("near", 10**4), ("scattered", 10**7)):
            updaters = {who: _updater(update, state, span) for who, state in states.items()}
            yield Row(f"{name} update of {which} rows, 10M rows", race(updaters, 5), 0.7)
