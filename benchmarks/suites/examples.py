"""The example ops

Each op of examples/ against the same formula in jitted JAX and in PyTorch, in float32. A backward
pass takes a given cotangent and returns the value too, so that no contender can skip either half.
The allocator is told to keep freed memory, or page faults would triple a peer's time in some runs.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import jax_ops as jo
from benchmarks.harness import OURS, Row, jitted, race, temporary_bytes

EXAMPLES = Path(__file__).parents[2] / "examples"
MILLION = 1 << 20


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _both_ways(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(cotangent: jax.Array, *args: jax.Array) -> Any:
        value, pullback = jax.vjp(function, *args)
        return value, pullback(cotangent)

    return run


def _torch_both_ways(function: Callable[..., Any], cotangent: np.ndarray, *args: np.ndarray) -> Any:
    given, tensors = torch.tensor(cotangent), [torch.tensor(x, requires_grad=True) for x in args]
    return lambda: torch.autograd.grad(function(*tensors), tensors, given)


def _activations() -> Iterator[Row]:
    swish, relu = jo.load(EXAMPLES / "swish.cc").swish, jo.load(EXAMPLES / "relu.cc").relu
    x, dy = _normal(MILLION), _normal(MILLION) + 1
    tensor = torch.tensor(x)
    contenders = {
        OURS: jitted(swish, x),
        "JAX": jitted(jax.nn.silu, x),
        "PyTorch": lambda: F.silu(tensor),
    }
    yield Row("swish, 1M", race(contenders, turns=21), 1.4, bytes_moved=2 * x.nbytes)
    contenders = {
        OURS: jitted(_both_ways(swish), dy, x),
        "JAX": jitted(_both_ways(jax.nn.silu), dy, x),
        "PyTorch": _torch_both_ways(F.silu, dy, x),
    }
    yield Row(
        "swish, 1M, forward + backward", race(contenders, turns=21), 1.1, bytes_moved=4 * x.nbytes
    )
    contenders = {OURS: jitted(relu, x), "JAX": jitted(jax.nn.relu, x)}
    yield Row("relu, 1M", race(contenders, turns=21), 1.0, bytes_moved=2 * x.nbytes)


def _rms_norm() -> Iterator[Row]:
    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w

    args = _normal(4096, 768) + 1, _normal(4096, 768), _normal(768)
    functions = {
        OURS: _both_ways(jo.load(EXAMPLES / "rms_norm.cc").rms_norm),
        "JAX": _both_ways(plain),
    }
    contenders = {name: jitted(function, *args) for name, function in functions.items()}
    contenders["PyTorch"] = _torch_both_ways(lambda x, w: F.rms_norm(x, (768,), w, 1e-6), *args)
    work = "rms_norm, 4096 x 768, forward + backward"
    yield Row(work, race(contenders, turns=21), 3.0, bytes_moved=4 * args[0].nbytes)
    memory = {name: temporary_bytes(function, *args) for name, function in functions.items()}
    yield Row(f"{work}, temporary memory", memory, unit="bytes")


def _noise() -> Iterator[Row]:
    ops, x = jo.load(EXAMPLES / "noise.cc"), _normal(MILLION)
    tensor, key = torch.tensor(x), jax.random.key(0)

    def noisy_relu(x: jax.Array, key: jax.Array) -> jax.Array:
        return jax.nn.relu(x + jax.random.normal(key, x.shape))

    def dropout(x: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)

    for op, plain, eager in (
        (ops.noisy_relu, noisy_relu, lambda: torch.randn_like(tensor).add_(tensor).relu_()),
        (ops.dropout, dropout, lambda: F.dropout(tensor)),
    ):
        contenders = {
            OURS: jitted(op, x, key),
            "JAX": jitted(plain, x, key),
            "JAX, rbg keys": jitted(plain, x, jax.random.key(0, impl="rbg")),
            "PyTorch": eager,
        }
        yield Row(f"{op.name}, 1M", race(contenders, turns=21), 3.0, bytes_moved=2 * x.nbytes)


def _adam() -> Iterator[Row]:
    import optax

    from examples import adam

    values = _normal(10_000_000)
    grads, optimizer = jnp.array(values), optax.adam(1e-3)

    @jax.jit(donate_argnums=(0, 1))
    def plain(params: jax.Array, state: Any, grads: jax.Array, _: float) -> Any:
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    def stepping(step: Callable[..., Any], init: Callable[..., Any]) -> Callable[[], None]:
        carry = [jnp.array(values), init(grads)]

        def run() -> None:
            carry[:] = jax.block_until_ready(step(*carry, grads, 1e-3))

        return run

    parameter = torch.tensor(values, requires_grad=True)
    parameter.grad = torch.tensor(values)
    contenders = {
        OURS: stepping(adam.step, adam.init),
        "JAX": stepping(plain, optimizer.init),
        "PyTorch": torch.optim.Adam([parameter], fused=True).step,
    }
    yield Row(
        "Adam step, 10M, donated", race(contenders, turns=21), 1.0, bytes_moved=7 * values.nbytes
    )
    ours = temporary_bytes(adam.step, grads, adam.init(grads), grads, 1e-3, donate_argnums=(0, 1))
    memory = {OURS: ours, "one parameter array": values.nbytes}
    yield Row("Adam step, temporary memory", memory, unit="bytes")


def run() -> Iterator[Row]:
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in (
            (trim_threshold, 1 << 30),
            (top_pad, 64 << 20),
            (mmap_threshold, 32 << 20),
        ):
            ctypes.CDLL(None).mallopt(option, size)
    for part in (_activations, _rms_norm, _noise, _adam):
        yield from part()
