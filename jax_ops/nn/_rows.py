"""The library of row kernels, and the checks that the functions over it share."""

import functools
import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import _dtypes
from jax_ops._builtin import load_builtin
from jax_ops._library import Library
from jax_ops.nn import _row_references

# XLA vectorises across rows, which wins on shorter ones than these.
_SHORTEST = {
    "rms_norm": 16,
    "layer_norm": 32,
    "softmax": 32,
    "log_softmax": 128,
    "softmax_cross_entropy": 32,
}
# A kernel gives a row to one thread or block, so a few rows of this length leave the others idle.
_LONGEST = 1 << 16

_loading = threading.Lock()


def library() -> Library:
    """Loads at the first call, so that importing the package opens no kernel."""
    with _loading:
        return _load()


@functools.cache
def _load() -> Library:
    ops = load_builtin("rows")
    for name, reference in _row_references.BY_OP.items():
        ops[name].def_reference(reference)
    return ops


def has_kernel(x: jax.Array) -> bool:
    return x.dtype in _dtypes.FLOATS


def prefers_xla(op: str, shape: tuple[Any, ...]) -> bool:
    """Whether plain JAX is as fast on rows of this shape. Sizes are symbolic under jax.export."""
    rows, length = math.prod(shape[:-1]), shape[-1]
    if not isinstance(length, int):
        return False
    return length < _SHORTEST[op] or (isinstance(rows, int) and length > _LONGEST * rows)


def array(op: str, name: str, value: Any) -> Any:
    """Checks the type here, since jit would take a list for a tree and name no argument."""
    if isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        return value
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    raise TypeError(
        f"{op}: {name} is a {type(value).__name__}, not an array. Convert it with jnp.asarray"
    )


def floating(x: jax.Array) -> jax.Array:
    """Integers become floats, as in jax.nn."""
    if _dtypes.is_inexact(x.dtype):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def real_rows(op: str, name: str, x: jax.Array) -> jax.Array:
    x = floating(x)
    if not has_kernel(x):
        known = ", ".join(map(str, _dtypes.FLOATS))
        raise TypeError(f"{op}: {name} is {x.dtype}. Convert it with .astype to one of: {known}")
    if x.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar, but needs a last axis to work along")
    return x


def broadcast(op: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{op}: these shapes must broadcast, and do not: {given}") from None
