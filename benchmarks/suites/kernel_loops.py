"""jo.kernel on batches of loops and small arrays

The functions are those of `benchmarks/kernels/workloads.py`. Each is timed as
`jax.vmap(jo.kernel(f))`, against plain `jax.vmap(f)` and `lax.map`, all jitted, after a check that
their results agree. The gradient is that of the sum of the squared results, for every float
argument. JAX has no reverse mode for the while loop of `falling`, so there it uses forward mode.

Operations are counted in plain JAX's jaxpr for one item, so what a backward kernel computes again
earns nothing. A division or an `exp` counts as one, random bits as none, and a float64 operation as
two. A while loop has no count. The bandwidth counts each argument and result once.
"""

from collections.abc import Iterator

import jax

from benchmarks.harness import Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS

MEANS = {("float32", "value"): 10, ("float32", "with gradient"): 20}


def measure(name: str, dtype: str, mode: str) -> Row:
    work, gradient = LOOPS[name], races.MODES[mode]
    args, what = work.arguments(dtype), f"{name}, {work.items:,} items, {dtype}, {mode}"
    racers = races.contenders(races.batch_forms(work), args, gradient)
    row = Row(what, races.checked_race(what, racers, dtype), 3)
    return races.with_shares(row, work, args, gradient)


def run() -> Iterator[Row]:
    for dtype in ("float32", "float64"):
        jax.config.update("jax_enable_x64", dtype == "float64")
        for mode in races.MODES:
            rows = []
            for name in LOOPS:
                rows.append(measure(name, dtype, mode))
                yield rows[-1]
            yield races.geometric_mean(f"{dtype}, {mode}", rows, MEANS.get((dtype, mode)))
