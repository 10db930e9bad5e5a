"""Embedding tables: a lookup, its row-sparse gradient, and updates that touch only those rows."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import _dtypes
from jax_ops.sparse import _indices, _kernels
from jax_ops.sparse._csr import take
from jax_ops.sparse._matrix import as_dense, compiled
from jax_ops.sparse._rows import RowSparse


def _shape_of(owner: str, table: Any) -> tuple[int, int]:
    shape = getattr(table, "shape", None)
    if shape is None or len(shape) != 2:
        given = type(table).__name__ if shape is None else f"of shape {shape}"
        raise ValueError(f"{owner}: the table must be an array of two dimensions, not {given}")
    return shape


def _as_ids(owner: str, ids: Any, rows: int) -> jax.Array:
    array = _indices.as_integers(owner, "ids", ids)
    return _indices.convert(array, _indices.dtype_for(owner, rows, array.size))


def embedding(table: Any, ids: Any) -> jax.Array:
    """`table[ids]`, where an id that is negative or past the end is an error, also under jit.

    A gradient from jax.grad is dense, as the table is. `embedding_grad` gives a sparse one.
    """
    rows, _ = _shape_of("embedding", table)
    return _look_up(table, _as_ids("embedding", ids, rows))


@compiled
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    count = jnp.full(1, ids.size, ids.dtype)
    checked = _kernels.ops().embedding(ids.ravel(), count, m=table.shape[0])
    return take(table, checked.reshape(ids.shape))


def embedding_grad(table: Any, ids: Any, cotangent: Any) -> RowSparse:
    """The gradient for the table, given the one for `embedding(table, ids)`.

    It reads only the shape of the table, and has a stored row for each id.
    """
    rows, width = _shape_of("embedding_grad", table)
    ids = _as_ids("embedding_grad", ids, rows)
    cotangent = as_dense("embedding_grad", "the cotangent", cotangent, 1)
    if cotangent.shape != (*ids.shape, width):
        raise ValueError(
            f"embedding_grad: the cotangent has shape {cotangent.shape}, but the lookup has "
            f"{(*ids.shape, width)}"
        )
    return RowSparse(cotangent.reshape(ids.size, width), ids.ravel(), (rows, width))


def _distinct_rows(owner: str, table: Any, grad: RowSparse) -> tuple[jax.Array, jax.Array]:
    shape = _shape_of(owner, table)
    if not isinstance(grad, RowSparse):
        raise TypeError(f"{owner}: grad must be a RowSparse, not {type(grad).__name__}")
    if grad.shape != shape:
        raise ValueError(f"{owner}: grad has shape {grad.shape}, but the table has {shape}")
    if table.dtype not in _dtypes.FLOATS or grad.dtype not in _dtypes.FLOATS:
        raise TypeError(f"{owner}: the table is {table.dtype} and grad {grad.dtype}. Use floats")
    if not _indices.fits(_indices.INT32, shape[0]):
        raise ValueError(f"{owner}: the table has {shape[0]} rows. Split it below 2**31")
    rows, indices = grad._merged()
    return rows.astype(_dtypes.compute(table.dtype)), indices.astype(_indices.INT32)


def sgd_update(table: Any, grad: RowSparse, learning_rate: Any) -> jax.Array:
    """`table - learning_rate * grad`. It is in place if the table is donated, or is a jax.Ref."""
    rows, indices = _distinct_rows("sgd_update", table, grad)
    return _kernels.ops().sgd_update(table, rows, indices, jnp.asarray(learning_rate, rows.dtype))


def adam_update(
    table: Any,
    mu: Any,
    nu: Any,
    grad: RowSparse,
    step: Any,
    learning_rate: Any,
    *,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A step of Adam on the rows that `grad` stores. Returns the new table, mu and nu.

    Other rows, and their moments, stay as they are. `step` counts from 1. It is in place for arrays
    that are donated, or are a jax.Ref.
    """
    rows, indices = _distinct_rows("adam_update", table, grad)
    if isinstance(step, int | float) and step < 1:
        raise ValueError(f"adam_update: step counts from 1, but is {step}")
    rate, b1, b2, eps, step = (
        jnp.asarray(x, rows.dtype) for x in (learning_rate, b1, b2, eps, step)
    )
    settings = jnp.stack([rate, b1, b2, eps, 1 / (1 - b1**step), 1 / (1 - b2**step)])
    return tuple(_kernels.ops().adam_update(table, mu, nu, rows, indices, settings))
