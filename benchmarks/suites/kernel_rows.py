"""jo.kernel on long rows and large items

The `ROWS` of `benchmarks/kernels/workloads.py`, timed and counted as on
[the page of loops](kernel_loops.md). `torch.compile` is a peer only where PyTorch is installed, and
the table then has a column for it. It has no `selective_scan`, whose 512 steps it would unroll.
Results in bfloat16 are checked against JAX's in float32. PyTorch's may stray three times as far
as JAX's own do.

The last rows compile the `jax.numpy` formulas of [the row ops](rows.md), and race them against the
hand-written kernels of `jo.nn`, forward and backward. A ratio near 1 there means that the generated
kernel matches the hand-written one.
"""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import machine
from benchmarks.harness import OURS, Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import ROWS, normal
from benchmarks.suites import rows as built_in

DTYPES = ("float32", "bfloat16")
MEANS = {"value": 1.5, "with gradient": 2.5}
HAND_WRITTEN = ("rms_norm", "layer_norm", "softmax", "softmax_cross_entropy")


def in_torch(name: str, args: list[jax.Array], gradient: bool) -> Callable[[], Any] | None:
    if not find_spec("torch") or machine.on_gpu():
        return None
    from benchmarks.kernels import in_torch

    return in_torch.contender(name, args, gradient)


def measure(name: str, dtype: str, mode: str) -> Row:
    work, gradient = ROWS[name], races.MODES[mode]
    args, what = work.arguments(dtype), f"{name}, {work.items:,} items, {dtype}, {mode}"
    forms = races.batch_forms(work)
    racers = dict(races.contenders(forms, args, gradient))
    wide = [x.astype(jnp.float32) for x in args]
    exact = races.contenders({"float32": forms["vmap"]}, wide, gradient)
    results = races.first_results({**racers, **exact})
    allowed = 3 * races.difference(results["vmap"], results["float32"])
    races.check(what, results[OURS], results["float32"], dtype)
    if peer := in_torch(name, args, gradient):
        racers["torch.compile"] = peer
        theirs = jax.tree.map(lambda x: x.detach().float().numpy(), peer())
        races.check(f"{what}, by PyTorch", theirs, results["float32"], dtype, allowed)
    return races.with_shares(Row(what, races.race(racers), 1), work, args, gradient)


def against_hand_written(case: built_in.Case, dtype: str) -> Row:
    (rows, length), kind = case.shape, jnp.dtype(dtype)
    floats = [normal(*shape).astype(kind) for shape in [case.shape, *[(length,)] * case.weights]]
    labels = [np.random.default_rng(0).integers(length, size=rows, dtype=np.int32)] * case.labelled
    dy = (normal(rows) if case.labelled else normal(rows, length)).astype(kind)
    in_axes = (0, *[None] * case.weights, *[0] * case.labelled)
    forms = {OURS: jax.vmap(jo.kernel(case.plain, strict=True), in_axes), "jo.nn": case.ours}
    racers = {name: built_in.in_jax(form, floats, labels, dy) for name, form in forms.items()}
    what = f"{case.name}, {rows:,} x {length:,}, {dtype}, with gradient"
    moved = floats[0].nbytes * (3 if case.labelled else 5)
    return Row(what, races.checked_race(what, racers, dtype), 0.83, bytes_moved=moved)


def run() -> Iterator[Row]:
    for dtype in DTYPES:
        for mode, target in MEANS.items():
            rows = []
            for name in ROWS:
                rows.append(measure(name, dtype, mode))
                yield rows[-1]
            yield races.geometric_mean(f"{dtype}, {mode}", rows, target)
    for case in built_in.CASES:
        if case.name in HAND_WRITTEN:
            yield from (against_hand_written(case, dtype) for dtype in DTYPES)
