"""Linear cross entropy

The mean loss of 2,048 rows of 768 over 32,000 classes, with both gradients. JAX is optax's loss on
`x @ w`, jitted, and PyTorch is `cross_entropy` on `linear`. It is left out in bfloat16, where its
products take many times as long (see [dense layers](linear.md)).

The peers make three products, as `reduction="mean"` does. Taking the mean of the rows' losses makes
four; operations count three. JAX's memory is what XLA reserves beyond arguments and results. Ours
is how far a fresh process grows beyond them, which includes the kernel's own buffers.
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
from jax_ops.nn import linear_cross_entropy

ROWS, WIDTH, CLASSES = 2048, 768, 32000


def plain(x: Any, w: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()


def fused(x: Any, w: Any, labels: Any) -> Any:
    return linear_cross_entropy(x, w, labels, reduction="mean")


def by_rows(x: Any, w: Any, labels: Any) -> Any:
    return linear_cross_entropy(x, w, labels).mean()


FORMS = {'reduction="mean"': fused, "mean of the rows": by_rows}


def step(loss: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(loss, (0, 1))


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
    compiled = jax.jit(step(fused)).lower(*arrays).compile()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    results = jax.block_until_ready(compiled(*arrays))
    return resident("VmHWM") - before - sum(y.nbytes for y in jax.tree.leaves(results))


def compare(dtype: Any) -> Iterator[Row]:
    x, w, labels = arrays = inputs(dtype)
    contenders = {name: jitted(step(f), *arrays) for name, f in {**FORMS, "JAX": plain}.items()}

    def in_torch(torch: Any, *tensors: Any) -> Any:
        logits = torch.nn.functional.linear(*tensors)
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels).long())[None]

    if dtype == jnp.float32:
        contenders |= torch_contender(in_torch, (x, w.T), np.ones(1, dtype))
    times = race(contenders, turns=3)
    peers = {name: seconds for name, seconds in times.items() if name not in FORMS}
    for name in FORMS:
        figures = {OURS: times[name], **peers}
        yield Row(f"{name}, {dtype.dtype}", figures, target=1.0, flops=6 * ROWS * w.size)

    if jax.default_backend() == "cpu" and Path("/proc/self/clear_refs").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ours = pool.submit(growth, dtype.dtype.name).result()
        figures = {OURS: ours, "JAX": temporary_bytes(step(plain), *arrays)}
        yield Row(f"temporary memory, {dtype.dtype}", figures, target=4.0, unit="bytes")


def run() -> Iterator[Row]:
    for dtype in (jnp.float32, jnp.bfloat16):
        yield from compare(dtype)
