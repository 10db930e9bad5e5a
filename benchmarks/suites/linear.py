"""Dense layers

`linear` with a bias, from 768 to 3,072 features. Backward gives the gradients of the input, the
weights and the bias. JAX is the same formula, jitted. PyTorch is `functional.linear`, with the
weights in its own layout. Its bfloat16 backward pass is left out above one row: without the
instructions for it, a call takes seconds.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Row, jitted, race
from jax_ops.nn._linear import linear

INPUTS, OUTPUTS = 768, 3072


def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(cotangent: Any, *arrays: Any) -> Any:
        result, pull = jax.vjp(function, *arrays)
        return result, pull(cotangent)

    return run


def torch_contender(
    function: Callable[..., Any], arrays: Sequence[Any], cotangent: Any = None
) -> dict[str, Callable[[], Any]]:
    """Runs `function(torch, *tensors)`, and its backward pass given a cotangent."""
    if jax.default_backend() != "cpu" or not importlib.util.find_spec("torch"):
        return {}
    import torch

    def tensor(array: Any) -> Any:
        values = torch.from_numpy(np.ascontiguousarray(array, np.float32))
        return values.to(getattr(torch, array.dtype.name))

    tensors = [tensor(array).requires_grad_(cotangent is not None) for array in arrays]
    if cotangent is None:
        return {"PyTorch": lambda: function(torch, *tensors)}
    pulled = tensor(cotangent)
    return {"PyTorch": lambda: torch.autograd.grad(function(torch, *tensors), tensors, pulled)}


def compare(rows: int, dtype: Any, backward: bool, activation: str | None = None) -> Row:
    def plain(x: Any, w: Any, b: Any) -> Any:
        return jax.nn.gelu(x @ w + b) if activation else x @ w + b

    def in_torch(torch: Any, *tensors: Any) -> Any:
        z = torch.nn.functional.linear(*tensors)
        return torch.nn.functional.gelu(z, approximate="tanh") if activation else z

    rng = np.random.default_rng(0)
    shapes = (rows, OUTPUTS), (rows, INPUTS), (INPUTS, OUTPUTS), (OUTPUTS,)
    dy, x, w, b = (rng.normal(0, 0.2, shape).astype(dtype) for shape in shapes)
    contenders = {
        name: jitted(with_backward(f), dy, x, w, b) if backward else jitted(f, x, w, b)
        for name, f in {OURS: partial(linear, activation=activation), "JAX": plain}.items()
    }
    if dtype == jnp.float32 or rows == 1 or not backward:
        contenders |= torch_contender(in_torch, (x, w.T, b), dy if backward else None)
    name = f"linear + {activation}" if activation else "linear"
    passes = "forward + backward" if backward else "forward"
    products = 3 if backward else 1
    return Row(
        f"{name}, {rows:,} x {INPUTS} by {OUTPUTS:,}, {dtype.dtype}, {passes}",
        race(contenders, turns=11 if dtype == jnp.float32 else 5),
        target=1.0,
        bytes_moved=products * w.nbytes if rows == 1 else None,
        flops=None if rows == 1 else products * 2 * rows * w.size,
    )


def run() -> Iterator[Row]:
    for dtype in (jnp.float32, jnp.bfloat16):
        for rows in (1, 128, 1024):
            for backward in (False, True):
                yield compare(rows, dtype, backward)
        yield compare(1024, dtype, True, "gelu")
