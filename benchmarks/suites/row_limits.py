"""Row ops at the edges of their shapes

Float32, against jitted JAX. The lengths are the shortest that gets a kernel, the longest single
row, and one past each length at which an op changes from several rows at once to one at a time.
Beyond these shapes an op is plain JAX. There is no target but to be no trap.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks import harness
from benchmarks.suites.rows import CASES, in_jax
from jax_ops.nn import _rows


def run() -> Iterator[harness.Row]:
    rng = np.random.default_rng(0)
    for case in CASES:
        if "gelu" in case.name:
            continue
        lengths = _rows._SHORTEST, 33, 65, 129
        for rows, length in (*(((1 << 18) // n, n) for n in lengths), (1, _rows._LONGEST)):
            shapes = [(rows, length), *[(length,)] * case.weights]
            floats = [rng.standard_normal(shape, np.float32) for shape in shapes]
            labels = [rng.integers(length, size=rows, dtype=np.int32)] * case.labelled
            dy = rng.standard_normal(rows if case.labelled else (rows, length), np.float32)
            functions = {harness.OURS: case.ours, "JAX": case.plain}
            passes = {
                "forward": {k: harness.jitted(f, *floats, *labels) for k, f in functions.items()},
                "both passes": {k: in_jax(f, floats, labels, dy) for k, f in functions.items()},
            }
            for name, contenders in passes.items():
                figures = harness.race(contenders, turns=15, turn_seconds=0.02)
                yield harness.Row(f"{case.name}, {rows:,} x {length:,}, {name}", figures)
