"""Compares a model under optimize_for with the same under jax.jit, and with PyTorch."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import harness, machine
from benchmarks.harness import OURS, Row


def gemm_rate() -> float:
    """The operations a second of the fastest of three libraries, on one large product."""
    import torch

    x, w = np.ones((1024, 768), np.float32), np.ones((768, 3072), np.float32)
    left, right = torch.tensor(x), torch.tensor(w)
    contenders = {
        "XLA": harness.jitted(jnp.dot, x, w),
        OURS: harness.jitted(jo.nn.linear, x, w),
        "PyTorch": lambda: left @ right,
    }
    return 2 * len(x) * w.size / min(harness.race(contenders, turns=5).values())


def partitioning_row(seconds: float, compile_seconds: float) -> Row:
    """XLA's compile is different work, so it gives a scale and no ratio."""
    return Row(f"partitioning, beside {compile_seconds:.1f} s of XLA's compile", {OURS: seconds})


def compare(
    model: Any,
    inputs: Sequence[np.ndarray],
    in_torch: Callable[[], Any],
    *,
    target: float,
    flops: float,
    turns: int,
) -> Iterator[Row]:
    import torch

    torch.set_num_threads(machine.cores())
    in_torch = torch.inference_mode()(in_torch)
    arrays = jax.device_put(inputs)
    lowered = jax.jit(lambda model, *xs: model(*xs)).lower(model, *arrays)
    # Neither opening the kernels' libraries nor a collection of PyTorch's heap is partitioning.
    jax.eval_shape(lambda x: jo.nn.linear(jo.nn.rms_norm(x), x), np.ones((512, 512), np.float32))
    gc.freeze()
    start = time.perf_counter()
    plain = lowered.compile()
    compile_seconds = time.perf_counter() - start
    fast = jo.optimize_for(model)
    partitioning = fast.explain(*arrays).seconds
    gc.unfreeze()

    contenders = {
        OURS: lambda: jax.block_until_ready(fast(*arrays)),
        "jax.jit": lambda: jax.block_until_ready(plain(model, *arrays)),
        "PyTorch": in_torch,
    }
    expected = in_torch().numpy()
    error = np.abs(contenders[OURS]() - expected).max() / np.abs(expected).max()
    if not error < 1e-4:
        raise AssertionError(f"the result is {error:.1e} of its range off that of transformers")
    print(f"The result is within {error:.1e} of its range of that of transformers.")

    seconds = harness.race(contenders, turns)
    rate = gemm_rate()
    for peer, least in (("jax.jit", target), ("PyTorch", 1)):
        figures = {name: seconds[name] for name in (OURS, peer)}
        yield Row(f"forward, against {peer}", figures, least, flops=flops)
    ideal = {OURS: seconds[OURS], "products alone": flops / rate}
    yield Row(f"forward, as a share of the gemm rate of {rate / 1e9:.0f} GFLOP/s", ideal)
    yield partitioning_row(partitioning, compile_seconds)
