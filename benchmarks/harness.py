"""Times contenders fairly: they take turns, and no idle pool spins while another works."""

import ctypes
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax

T = TypeVar("T")

OURS = "jax_ops"
# Longer than the time for which OpenMP's and XLA's idle threads spin before they sleep.
_SETTLE_SECONDS = 0.03


@dataclass
class Row:
    """One comparison. `figures` has an entry for OURS and for each peer; smaller is better."""

    work: str
    figures: Mapping[str, float]
    target: float | None = None  # The least that the best peer's figure over ours should be.
    unit: str = "s"  # Or "bytes".
    bytes_moved: float | None = None  # The least traffic that the work needs,
    flops: float | None = None  # or its arithmetic: for the share of the machine's peak.

    @property
    def ratio(self) -> float:
        return min(v for name, v in self.figures.items() if name != OURS) / self.figures[OURS]


def jitted(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    """A contender that runs a jitted function on device arrays, and waits for it."""
    compiled, arrays = jax.jit(function, **options), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*arrays))


def race(
    contenders: Mapping[str, Callable[[], Any]], turns: int = 7, turn_seconds: float = 0.06
) -> dict[str, float]:
    """The seconds that a call of each takes: the median over turns of each turn's median."""
    for contender in contenders.values():
        contender()
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            samples: list[float] = []
            end = time.perf_counter() + turn_seconds
            while (start := time.perf_counter()) < end or not samples:
                contender()
                samples.append(time.perf_counter() - start)
            medians[name].append(statistics.median(samples))
    return {name: statistics.median(values) for name, values in medians.items()}


def temporary_bytes(function: Callable[..., Any], *args: Any, **options: Any) -> int:
    """What XLA reserves for a function beyond its arguments and results."""
    compiled = jax.jit(function, **options).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def risen_bytes(contender: Callable[[], Any]) -> int:
    """How far resident memory rises during a call, less its results. It needs Linux and glibc."""
    # What compiling freed would be used again unseen, and its peak would hide the run's.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_bytes()
    results = contender()
    return max(_peak_bytes() - before - sum(x.nbytes for x in jax.tree.leaves(results)), 0)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
