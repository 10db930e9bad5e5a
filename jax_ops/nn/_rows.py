"""The library of row kernels, and the checks that the functions over it share."""

import functools
import math
import threading
from typing import Protocol, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core.definition import Arrays
from jax_ops._native.builtin import load_builtin
from jax_ops._native.library import Library
from jax_ops.nn import _row_references

# The shortest rows that get a softmax's kernel. The CPU's take short rows several at once, but only
# if those share their mask.
_SHORTEST, _SHORTEST_ALONE = 4, 16
# A kernel gives a row to one thread or block, so a few rows of this length leave the others idle.
_LONGEST = 1 << 16
# XLA is through with fewer elements than this before a custom call has begun.
_FEWEST = 256

_loading = threading.Lock()


class _Normalised(Protocol):
    moments: Array


def library() -> Library:
    """The ops with their rules, made at the first call."""
    with _loading:
        return _load()


@functools.cache
def _load() -> Library:
    ops = load_builtin("rows")
    for name, reference in _row_references.BY_OP.items():
        ops[name].def_reference(reference)

    @ops.layer_norm.def_vjp
    def _(inputs: Arrays, outputs: _Normalised, dy: Array, *, eps: float) -> Arrays:
        # The kernel sums both weights' gradients side by side, so they need one shape.
        x, scale, bias = inputs
        scale, _ = jnp.broadcast_arrays(scale, bias)
        return tuple(ops.layer_norm_grad(x, scale, outputs.moments, dy))

    return ops


def is_tiny(x: Array) -> bool:
    """Sizes are symbolic under jax.export, and then count as large."""
    return isinstance(x.size, int) and x.size < _FEWEST


def needs_xla(x: Array, axes: int = 1) -> bool:
    """Whether kernels cannot take, or share out, the rows that are the last `axes` axes of x."""
    if x.dtype not in _dtypes.FLOATS or x.size == 0 or _row_references.is_split(x, axes):
        return True
    rows, length = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
    return isinstance(rows, int) and isinstance(length, int) and length > _LONGEST * rows


def prefers_xla(x: Array, where: Array | None = None, axes: int = 1) -> bool:
    """Whether plain JAX is the better for a softmax over those rows."""
    length = math.prod(x.shape[-axes:])
    is_shared = where is None or math.prod(where.shape[:-axes]) == 1
    is_short = isinstance(length, int) and length < (_SHORTEST if is_shared else _SHORTEST_ALONE)
    return is_short or is_tiny(x) or needs_xla(x, axes)


def array(op: str, name: str, value: object) -> ArrayLike:
    """Checks the type here, since jit would take a list for a tree and name no argument."""
    if isinstance(value, Array | np.ndarray | np.generic | int | float | complex):
        return cast(ArrayLike, value)
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    raise TypeError(
        f"{op}: {name} is a {type(value).__name__}, not an array. Convert it with jnp.asarray"
    )


def floating(x: Array) -> Array:
    """Integers become floats, as in jax.nn."""
    if _dtypes.is_inexact(x.dtype):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def real_rows(op: str, name: str, x: Array) -> Array:
    x = floating(x)
    if x.dtype not in _dtypes.FLOATS:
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
