"""Attention

Causal attention over one sequence with 12 heads of 64. JAX is `jax.nn.dot_product_attention`,
jitted. PyTorch is its fused `scaled_dot_product_attention`, with heads before positions, which is
its faster layout. Operations count the unmasked half of the scores: two products forward, and five
backward. Memory is what XLA reserves beyond arguments and results. The kernel's own buffers add
four copies of one head's keys for each thread.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Row, jitted, race, temporary_bytes
from benchmarks.suites.linear import torch_contender, with_backward
from jax_ops.nn._attention import dot_product_attention

HEADS, WIDTH = 12, 64
FUNCTIONS = {
    OURS: partial(dot_product_attention, is_causal=True),
    "JAX": partial(jax.nn.dot_product_attention, is_causal=True),
}


def torch_attention(torch: Any, *arrays: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True)


def compare(length: int, dtype: Any, backward: bool) -> Row:
    dout, *arrays = np.random.default_rng(0).normal(size=(4, 1, length, HEADS, WIDTH)).astype(dtype)
    contenders: dict[str, Callable[[], Any]] = {
        name: jitted(with_backward(f), dout, *arrays) if backward else jitted(f, *arrays)
        for name, f in FUNCTIONS.items()
    }
    dout, *arrays = (array.swapaxes(1, 2) for array in (dout, *arrays))
    contenders |= torch_contender(torch_attention, arrays, dout if backward else None)
    passes = "forward + backward" if backward else "forward"
    return Row(
        f"causal attention, length {length:,}, {dtype.dtype}, {passes}",
        race(contenders, turns=3 if length > 1024 and backward else 11),
        target=1.3,
        flops=(7 if backward else 2) * HEADS * WIDTH * length**2,
    )


def run() -> Iterator[Row]:
    for dtype in (jnp.float32, jnp.bfloat16):
        for length in (256, 2048):
            for backward in (False, True):
                yield compare(length, dtype, backward)
    for length in (2048, 8192):
        arrays = [jax.ShapeDtypeStruct((1, length, HEADS, WIDTH), jnp.float32)] * 4
        figures = {
            name: temporary_bytes(with_backward(f), *arrays) for name, f in FUNCTIONS.items()
        }
        yield Row(f"temporary memory, length {length:,}, forward + backward", figures, unit="bytes")
