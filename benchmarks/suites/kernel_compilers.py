"""Generated kernels built by Clang, against the same built by GCC

Clang is that of the `compiler` extra, and GCC is the `g++` on `PATH`. The work is that of the pages
of [loops](kernel_loops.md) and [rows](kernel_rows.md) in float32, and some whole
[programs](programs.md) under `jo.optimize_for`. A figure is the least CPU time that a call took, so
run this on one core. `PROGRAMS` in the environment may name some of the work, with spaces between.
"""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import jax

import jax_ops as jo
from benchmarks import programs
from benchmarks.harness import OURS, Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS, ROWS
from benchmarks.suites.programs import share_apart
from jax_ops._build import zig

PROGRAMS = ("mjx_hopper", "diffrax_robertson", "pgx_connect_four", "lennard_jones", "gaussians_20d")
TARGET = 1 / 1.2


def least_seconds(racers: races.Contenders) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in racers}
    for _ in range(5):
        for name, racer in racers.items():
            end = time.process_time() + 0.03
            while (start := time.process_time()) < end:
                racer()
                samples[name].append(time.process_time() - start)
    return {name: min(seconds) for name, seconds in samples.items()}


def measure(what: str, make: Callable[[], races.Function], args: Sequence[Any]) -> Row:
    racers, builds, arrays = {}, set[frozenset[str]](), jax.device_put(args)
    for name, compiler in ((OURS, shlex.join(zig.find())), ("GCC", "g++")):
        jax.clear_caches()  # Or the second would get the kernels of the first.
        with mock.patch.dict(os.environ, CXX=compiler):
            lowered = jax.jit(make()).lower(*args)
        builds.add(frozenset(re.findall(r'hash = "(\w+)', lowered.as_text())))
        racers[name] = partial(lambda f: jax.block_until_ready(f(*arrays)), lowered.compile())
    if len(builds) < 2 or frozenset.intersection(*builds):
        raise AssertionError(f"{what}: the compilers did not each build its kernels")
    if apart := share_apart(racers[OURS](), racers["GCC"]()):
        raise AssertionError(f"{what}: {apart:.1%} of the results differ")
    return Row(what, least_seconds(racers), TARGET)


def workload(name: str, mode: str) -> Row:
    work = (LOOPS | ROWS)[name]
    args = work.arguments("float32")

    def make() -> races.Function:
        batch = races.compiled(work)
        return races.with_gradient(batch, args) if races.MODES[mode] else batch

    return measure(f"{name}, {mode}", make, args)


def whole(name: str) -> Row:
    program = programs.load(*programs.MODULES)[name]
    with jax.enable_x64(program.x64):
        f, args, axes = program.make()
        job = f if axes is None else jax.vmap(f, axes)
        return measure(name, partial(jo.optimize_for, job), args)


def run() -> Iterator[Row]:
    rows = []
    for name in os.environ.get("PROGRAMS", "").split() or [*LOOPS, *ROWS, *PROGRAMS]:
        is_workload = name in LOOPS | ROWS
        found = [workload(name, mode) for mode in races.MODES] if is_workload else [whole(name)]
        yield from found
        rows += found
    yield races.geometric_mean("all", rows, TARGET)
