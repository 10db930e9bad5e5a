"""jo.kernel on one item alone

The functions of [the batched page](kernel_loops.md), in float32 and with no batch, against the same
function under `jax.jit`. One item has nothing to fill SIMD lanes or threads with, and the shortest
calls measure little but JAX's dispatch.
"""

from collections.abc import Iterator

import jax_ops as jo
from benchmarks.harness import OURS, Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS


def measure(name: str, mode: str) -> Row:
    work, what = LOOPS[name], f"{name}, {mode}"
    forms = {OURS: jo.kernel(work.function, strict=True), "JAX": races.in_plain_jax(work)}
    racers = races.contenders(forms, work.first_item(work.arguments(items=1)), races.MODES[mode])
    target = 10 if (name, mode) == ("kalman", "with gradient") else 0.9
    return Row(what, races.checked_race(what, racers, "float32"), target)


def run() -> Iterator[Row]:
    return (measure(name, mode) for mode in races.MODES for name in LOOPS)
