"""The memory of a gradient through jo.kernel

The gradient of the Lorenz system of [the page of loops](kernel_loops.md), in float32. Our figure is
how far a new process's resident memory rises during the first run, less the results, so it includes
the kernel's code and the threads' stacks. That of plain `jax.vmap` is the temporary memory that XLA
plans; it is not run. `lax.map` holds one item's steps at a time, and so does not grow with the
batch either. The limit for the larger batch is twice the smaller's figure. It needs Linux and
glibc.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax

from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS, lorenz


def measure(items: int, steps: int) -> dict[str, float]:
    work = replace(LOOPS["lorenz"], function=partial(lorenz, steps=steps))
    args = jax.block_until_ready(work.arguments(items=items))
    plain = harness.temporary_bytes(races.with_gradient(jax.vmap(work.function), args), *args)
    ours = jax.jit(races.with_gradient(races.compiled(work), args)).lower(*args).compile()
    return {OURS: harness.risen_bytes(lambda: jax.block_until_ready(ours(*args))), "vmap": plain}


def row(items: int, steps: int, limit: float | None = None) -> Row:
    figures = harness.in_new_process(measure, items, steps)
    what = f"{items:,} items, {steps:,} steps"
    if limit is None:
        return Row(what, figures, unit="bytes")
    return Row(what, {**figures, "limit": limit}, 1, unit="bytes")


def run() -> Iterator[Row]:
    yield (small := row(4096, 1000))
    yield row(65_536, 1000, 2 * small.figures[OURS])
    yield row(128, 1_000_000, 100e6)
