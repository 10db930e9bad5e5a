"""Norms, softmax, GELU and cross entropy

Each figure is one forward and one backward pass, which give the result and the gradients of all
floating-point arguments for a given cotangent. JAX is the jitted `jax.numpy` formula, `jax.nn`
function or Optax loss. PyTorch is its fused CPU op, with as many threads, and `torch.compile` is
that compiled. The bandwidth counts each array once in each pass that needs it. The last rows have a
shape that is no round number.

On a GPU the peer is XLA's fusions, the arrays have 16 times the rows, so that they outgrow the L2
cache and the launch, and the target is 85% of the measured bandwidth.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import harness, machine, report
from jax_ops import nn

EPS = 1e-6


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPS)).astype(
        x.dtype
    ) * scale


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=EPS).astype(x.dtype) * scale + bias


@dataclass
class Case:
    name: str
    shape: tuple[int, int]
    target: float | None
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    torch: Callable[..., Any]  # Takes torch.nn.functional first.
    weights: int = 0
    labelled: bool = False


WIDE, MILLION, VOCABULARY = (4096, 768), (1024, 1024), (512, 32_000)
CASES = [
    Case(
        "rms_norm",
        WIDE,
        4,
        nn.rms_norm,
        rms_norm,
        lambda f, x, scale: f.rms_norm(x, scale.shape, scale, EPS),
        weights=1,
    ),
    Case(
        "layer_norm",
        WIDE,
        1.5,
        nn.layer_norm,
        layer_norm,
        lambda f, x, scale, bias: f.layer_norm(x, scale.shape, scale, bias, EPS),
        weights=2,
    ),
    Case("softmax", WIDE, 1.5, nn.softmax, jax.nn.softmax, lambda f, x: f.softmax(x, -1)),
    Case(
        "log_softmax",
        WIDE,
        None,
        nn.log_softmax,
        jax.nn.log_softmax,
        lambda f, x: f.log_softmax(x, -1),
    ),
    Case(
        "gelu (tanh)",
        MILLION,
        1.5,
        nn.gelu,
        jax.nn.gelu,
        lambda f, x: f.gelu(x, approximate="tanh"),
    ),
    Case(
        "gelu (erf)",
        MILLION,
        1.5,
        partial(nn.gelu, approximate=False),
        partial(jax.nn.gelu, approximate=False),
        lambda f, x: f.gelu(x),
    ),
    Case(
        "softmax_cross_entropy",
        VOCABULARY,
        2,
        nn.softmax_cross_entropy,
        optax.softmax_cross_entropy_with_integer_labels,
        lambda f, x, labels: f.cross_entropy(x, labels, reduction="none"),
        labelled=True,
    ),
]
RAGGED = [replace(case, shape=(3001, 1000)) for case in CASES if case.weights]


def in_jax(function: Callable[..., Any], floats: Any, labels: Any, dy: Any) -> Callable[[], Any]:
    def both(floats: Any, labels: Any, dy: jax.Array) -> Any:
        y, pull = jax.vjp(lambda *xs: function(*xs, *labels), *floats)
        return y, pull(dy.astype(y.dtype))

    return harness.jitted(both, floats, labels, dy)


def in_torch(
    function: Callable[..., Any], floats: Any, labels: Any, dy: Any, compiled: bool
) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(machine.cores())

    def tensor(x: np.ndarray) -> Any:
        return torch.tensor(x.astype(np.float32), dtype=getattr(torch, x.dtype.name))

    inputs, cotangent = [tensor(x).requires_grad_() for x in floats], tensor(dy)
    classes = [torch.tensor(x, dtype=torch.int64) for x in labels]

    forward = partial(function, torch.nn.functional)
    if compiled:
        torch.compiler.reset()  # It gives up on a function that it has compiled too often.
        forward = torch.compile(forward, dynamic=False)

    def both() -> Any:
        y = forward(*inputs, *classes)
        return y, torch.autograd.grad(y, inputs, cotangent)

    return both


def measure(case: Case, dtype: np.dtype) -> harness.Row:
    rows, length = case.shape
    rows *= 16 if machine.on_gpu() else 1
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(dtype)

    floats = [normal(rows, length), *(normal(length) for _ in range(case.weights))]
    labels = [rng.integers(length, size=rows, dtype=np.int32)] * case.labelled
    arrays = floats, labels, normal(rows) if case.labelled else normal(rows, length)
    contenders = {harness.OURS: in_jax(case.ours, *arrays), "JAX": in_jax(case.plain, *arrays)}
    if not machine.on_gpu():
        contenders["PyTorch"] = in_torch(case.torch, *arrays, compiled=False)
        contenders["torch.compile"] = in_torch(case.torch, *arrays, compiled=True)
    work = f"{case.name}, {rows:,} x {length:,}, {dtype}"
    figures = harness.race(contenders, turns=5)
    moved = floats[0].nbytes * (3 if case.labelled else 5)
    if machine.on_gpu():
        return report.ShareRow(work, figures, bytes_moved=moved)
    return harness.Row(work, figures, case.target, bytes_moved=moved)


def run() -> Iterator[harness.Row]:
    for case in (*CASES, *RAGGED):
        for dtype in (jnp.float32, jnp.bfloat16):
            yield measure(case, jnp.dtype(dtype))
