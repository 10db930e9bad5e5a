"""What the machine is, and what it can do at best: the yardsticks of every suite."""

import functools
import os
import platform
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops as jo

_PEERS = {
    "torch": "PyTorch",
    "flax": "Flax",
    "scipy": "SciPy",
    "numba": "Numba",
    "drjit": "Dr.Jit",
    "onnxruntime": "ONNX Runtime",
}


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def hardware() -> str:
    if on_gpu():
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    vectors = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    widest = [name for flag, name in vectors.items() if flag in flags][:1]
    model = fields.get("model name") or platform.processor() or platform.machine()
    return ", ".join([model, f"{cores()} cores", *widest])


def versions() -> str:
    found = [f"Python {platform.python_version()}", f"JAX {jax.__version__}"]
    for distribution, name in _PEERS.items():
        try:
            found.append(f"{name} {metadata.version(distribution)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)


@functools.cache
def bandwidth() -> float:
    """Bytes read plus bytes written a second, while XLA updates an array that no cache holds.

    The update is in place, so that no page is faulted in and no line is read only to be replaced.
    """
    update = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jnp.zeros(1 << (28 if on_gpu() else 26), jnp.float32)

    def run() -> jax.Array:
        nonlocal x
        x = update(x)
        return x

    return 2 * x.nbytes / _best_seconds(run)


@functools.cache
def peak_flops() -> float:
    """Float32 operations a second: of an FMA loop on every core, or of a GPU's matrix product."""
    if on_gpu():
        a = jnp.ones((8192, 8192), jnp.float32)
        product = jax.jit(functools.partial(jnp.dot, precision="highest"))
        return 2 * len(a) ** 3 / _best_seconds(lambda: product(a, a))
    multiply_add = jo.load(Path(__file__).with_suffix(".cc")).multiply_add
    run = functools.partial(multiply_add, jnp.full(64 * cores(), 0.5, jnp.float32), steps=100_000)
    return float(run().flops.sum()) / _best_seconds(run)


def _best_seconds(function: Callable[[], Any], repeats: int = 10) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - start

    return min(seconds() for _ in range(repeats))
