"""jo.kernel against Numba and Dr.Jit

Three functions of [the page of loops](kernel_loops.md), in float32, written again for each peer in
`benchmarks/kernels` and checked for equal results. Only values are raced: Numba has no derivatives.

Numba has `prange` and `fastmath`, and the faster of two forms: an item at a time, or blocks of
items arranged by hand for SIMD. Dr.Jit runs frozen functions on its LLVM back end, and gets its
arguments already transposed to suit it. It needs the system's libLLVM, and has no column without
one.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.kernels import in_drjit, in_numba, races
from benchmarks.kernels.workloads import LOOPS


def measure(name: str) -> Row:
    work = LOOPS[name]
    args = work.arguments()
    arrays, what = [np.array(x) for x in args], f"{name}, {work.items:,} items"
    racers = {form.__name__: partial(form, *arrays) for form in in_numba.FORMS[name]}
    racers[OURS] = harness.jitted(races.compiled(work), *args)
    if in_drjit.is_usable():
        racers["Dr.Jit"] = in_drjit.contender(name, arrays)
    for peer, racer in racers.items():
        racer()  # A frozen function records on its first call, and replays on the rest.
        races.check(f"{what}, against {peer}", racers[OURS](), racer(), "float32")
    figures = harness.race(racers, turns=5)
    figures["Numba"] = min(figures.pop(form.__name__) for form in in_numba.FORMS[name])
    return races.with_shares(Row(what, figures, 1), work, args, gradient=False)


def run() -> Iterator[Row]:
    rows = []
    for name in in_numba.FORMS:
        rows.append(measure(name))
        yield rows[-1]
    yield races.geometric_mean("value", rows, 1)
