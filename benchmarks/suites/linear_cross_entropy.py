"""Linear cross entropy

The mean loss of 2,048 rows of 768 over 32,000 classes in float32, with both gradients. JAX is
optax's loss on `x @ w`, jitted, and PyTorch is `cross_entropy` on `linear`. They make three
products. `linear_cross_entropy` makes four, since backward computes the logits again; operations
count three. JAX's memory is what XLA reserves beyond arguments and results. Ours is how far a fresh
process grows beyond them, which includes the kernel's own buffers.
"""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import OURS, Row, jitted, race, temporary_bytes
from benchmarks.suites.linear import torch_contender
from jax_ops.nn._linear import linear_cross_entropy

ROWS, WIDTH, CLASSES = 2048, 768, 32000


def plain(x: Any, w: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)


def step(loss: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), (0, 1))


def inputs(dtype: Any) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, WIDTH), np.float32)
    w = rng.standard_normal((WIDTH, CLASSES), np.float32) / WIDTH**0.5
    return x.astype(dtype), w.astype(dtype), rng.integers(CLASSES, size=ROWS, dtype=np.int32)


def growth(dtype: str) -> int:
    def resident(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    arrays = jax.block_until_ready(jax.device_put(inputs(dtype)))
    compiled = jax.jit(step(linear_cross_entropy)).lower(*arrays).compile()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    results = jax.block_until_ready(compiled(*arrays))
    return resident("VmHWM") - before - sum(y.nbytes for y in jax.tree.leaves(results))


def compare(dtype: Any, with_torch: bool) -> Iterator[Row]:
    x, w, labels = arrays = inputs(dtype)
    contenders = {
        OURS: jitted(step(linear_cross_entropy), *arrays),
        "JAX": jitted(step(plain), *arrays),
    }

    def in_torch(torch: Any, *tensors: Any) -> Any:
        logits = torch.nn.functional.linear(*tensors)
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels).long())[None]

    if with_torch:
        contenders |= torch_contender(in_torch, (x, w.T), np.ones(1, dtype))
    work = f"linear_cross_entropy, {ROWS:,} x {WIDTH} by {CLASSES:,}, {dtype.dtype}"
    times = race(contenders, turns=2 if with_torch else 3)
    yield Row(f"{work}, forward + backward", times, target=1.0, flops=6 * ROWS * w.size)

    if jax.default_backend() == "cpu" and Path("/proc/self/clear_refs").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ours = pool.submit(growth, dtype.dtype.name).result()
        figures = {OURS: ours, "JAX": temporary_bytes(step(plain), *arrays)}
        yield Row(f"{work}, temporary memory", figures, target=4.0, unit="bytes")


def run() -> Iterator[Row]:
    return compare(jnp.float32, with_torch=True)
