"""Compares a model under optimize_for with the same under jax.jit, and with other runtimes."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import harness, machine
from benchmarks.harness import OURS, Row

RUNTIMES = "ONNX Runtime", "torch.compile", "PyTorch"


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


def check(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error < 1e-4:
        raise AssertionError(f"{name} is {error:.1e} of the result's range off transformers")
    print(f"{name} is within {error:.1e} of the result's range of transformers.")


def torch_compiled(function: Callable[..., Any], *inputs: np.ndarray) -> Callable[[], Any]:
    """With frozen weights, which lets it pack them and merge products."""
    import torch
    import torch._inductor.config

    torch.set_num_threads(machine.cores())
    torch._inductor.config.freezing = True
    compiled, tensors = torch.compile(function), [torch.tensor(array) for array in inputs]
    return torch.no_grad()(lambda: compiled(*tensors))


def against_peers(
    work: str, seconds: Mapping[str, float], *, jit_target: float, **amounts: float
) -> Iterator[Row]:
    """`amounts` are a Row's `flops` or `bytes_moved`."""
    yield Row(f"{work}, against jax.jit", {n: seconds[n] for n in (OURS, "jax.jit")}, jit_target)
    figures = {name: seconds[name] for name in (OURS, *RUNTIMES) if name in seconds}
    yield Row(f"{work}, against other runtimes", figures, 1.1, **amounts)


def compare(
    model: Any,
    inputs: Sequence[np.ndarray],
    in_torch: Callable[..., Any],
    in_onnx: Callable[[], np.ndarray],
    *,
    target: float,
    flops: float,
    turns: int,
) -> Iterator[Row]:
    import torch

    torch.set_num_threads(machine.cores())
    tensors = [torch.tensor(array) for array in inputs]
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
        "ONNX Runtime": in_onnx,
        "torch.compile": torch_compiled(in_torch, *inputs),
        "PyTorch": torch.inference_mode()(lambda: in_torch(*tensors)),
    }
    expected = contenders["PyTorch"]().numpy()
    for name in (OURS, "ONNX Runtime", "torch.compile"):
        check(name, np.asarray(contenders[name]()), expected)

    seconds = harness.race(contenders, turns)
    rate = gemm_rate()
    yield from against_peers("forward", seconds, jit_target=target, flops=flops)
    ideal = {OURS: seconds[OURS], "products alone": flops / rate}
    yield Row(f"forward, as a share of the gemm rate of {rate / 1e9:.0f} GFLOP/s", ideal)
    yield partitioning_row(partitioning, compile_seconds)
