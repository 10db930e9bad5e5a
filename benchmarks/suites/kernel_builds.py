"""How long jo.kernel takes to build

A first call is timed whole: tracing, generating C++, the C++ compiler, XLA and the run. Each
function of [the page of loops](kernel_loops.md) starts with an empty build cache. Its value is
called and then its gradient, and the second figure is the two calls together. A second process then
makes the same calls on those caches. The last rows build a chain of arithmetic at two lengths; the
limit for the longer is ten times the shorter's time.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

import jax_ops as jo
from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.kernels import races
from benchmarks.kernels.workloads import LOOPS, normal

LIMIT_SECONDS = 5
EQUATIONS = 600


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_calls(caches: Path) -> dict[str, tuple[float, float]]:
    found = {}
    for name, work in LOOPS.items():
        os.environ["JAX_OPS_CACHE_DIR"] = str(caches / name)
        args, function = work.arguments(), races.compiled(work)
        value = seconds(harness.jitted(function, *args))
        gradient = seconds(harness.jitted(races.with_gradient(function, args), *args))
        found[name] = value, value + gradient
    return found


def build_chain(cache: Path, equations: int) -> float:
    def chain(x: jax.Array, y: jax.Array) -> jax.Array:
        for k in range(equations // 4):
            x, y = y, x * (1 - 1 / (k + 2)) - y / (y + k)
        return y

    os.environ["JAX_OPS_CACHE_DIR"] = str(cache)
    return seconds(harness.jitted(jax.vmap(jo.kernel(chain, strict=True)), *normal(2, 1024)))


def libraries(caches: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_ino) for path in caches.rglob("*.so")}


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        caches = Path(folder)
        for name, times in harness.in_new_process(first_calls, caches).items():
            for mode, taken in zip(races.MODES, times):
                yield Row(f"{name}, {mode}", {OURS: taken, "limit": LIMIT_SECONDS}, 1)

        built = libraries(caches)
        again = harness.in_new_process(first_calls, caches)
        yield Row("a second process, the slowest", {OURS: max(t for _, t in again.values())})
        figures = {OURS: len(libraries(caches) - built), "limit": 0}
        yield Row(f"a second process, of {len(built)} kernels", figures, 1, unit="builds")

        short = harness.in_new_process(build_chain, caches / "short", EQUATIONS)
        yield Row(f"{EQUATIONS:,} equations", {OURS: short})
        long = harness.in_new_process(build_chain, caches / "long", 10 * EQUATIONS)
        yield Row(f"{10 * EQUATIONS:,} equations", {OURS: long, "limit": 10 * short}, 1)
