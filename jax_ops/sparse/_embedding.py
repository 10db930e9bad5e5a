"""Embedding tables: a lookup, its row-sparse gradient, and updates that touch only those rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.sparse import _in_xla, _indices, _kernels
from jax_ops.sparse._csr import take
from jax_ops.sparse._matrix import as_dense, compiled
from jax_ops.sparse._rows import RowSparse

Table = jax.Array | jax.Ref


def _shape_of(owner: str, table: Table) -> tuple[int, int]:
    shape = getattr(table, "shape", None)
    if shape is None or len(shape) != 2:
        given = type(table).__name__ if shape is None else f"of shape {shape}"
        raise ValueError(f"{owner}: the table must be an array of two dimensions, not {given}")
    return shape


def _as_ids(owner: str, ids: ArrayLike, rows: int) -> jax.Array:
    array = _indices.as_integers(owner, "ids", ids)
    if rows == 0 and array.size != 0:
        raise ValueError(f"{owner}: the table has no rows, so each id is out of range")
    return _indices.convert(array, _indices.dtype_for(owner, rows, array.size))


def embedding(table: Table, ids: ArrayLike) -> jax.Array:
    """`table[ids]`, where an id that is negative or past the end is an error, also under jit.

        rows = jo.sparse.embedding(table, jnp.array([7, 2, 7]))

    On a GPU, where an error would make every call wait, such an id gives a row of NaN if the table
    has floats.

    A gradient from jax.grad is dense, as the table is. `embedding_grad` gives a sparse one.
    """
    rows, _ = _shape_of("embedding", table)
    return _look_up(table, _as_ids("embedding", ids, rows))


@compiled
def _look_up(table: Table, ids: jax.Array) -> jax.Array:
    check, fill = _kernels.ops().embedding, 0.0
    if table.dtype in _dtypes.FLOATS:
        check, fill = _in_xla.marking_bad_ids(check), np.nan
    rows = check(ids.ravel(), jnp.full(1, ids.size, ids.dtype), m=table.shape[0])
    array = table[...] if isinstance(table, jax.Ref) else table
    return take(array, rows.reshape(ids.shape), fill=fill)


def embedding_grad(table: Table, ids: ArrayLike, cotangent: ArrayLike) -> RowSparse:
    """The gradient for the table, given the one for `embedding(table, ids)`.

        grad = jo.sparse.embedding_grad(table, ids, jax.grad(loss)(rows))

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


def _distinct_rows(owner: str, table: Table, grad: RowSparse) -> tuple[jax.Array, jax.Array]:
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


def _scalars(owner: str, grad: RowSparse, dtype: np.dtype, **values: ArrayLike) -> list[jax.Array]:
    for name, value in values.items():
        if callable(value) or np.ndim(value):
            given = "a function" if callable(value) else f"of shape {np.shape(value)}"
            raise TypeError(f"{owner}: {name} must be a scalar, not {given}")
    return grad._after_check([jnp.asarray(value, dtype) for value in values.values()])


def sgd_update(table: Table, grad: RowSparse, learning_rate: ArrayLike) -> jax.Array | None:
    """`table - learning_rate * grad`, in place if the table is donated.

        table = jo.sparse.sgd_update(table, grad, 0.1)

    A jax.Ref is updated in place, and the result is then None.
    """
    rows, indices = _distinct_rows("sgd_update", table, grad)
    (rate,) = _scalars("sgd_update", grad, rows.dtype, learning_rate=learning_rate)
    return _kernels.ops().sgd_update(table, rows, indices, rate)


def adam_update(
    table: Table,
    mu: Table,
    nu: Table,
    grad: RowSparse,
    step: ArrayLike,
    learning_rate: ArrayLike,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
) -> tuple[jax.Array | None, ...]:
    """A step of Adam on the rows that `grad` stores. Returns the new table, mu and nu.

        table, mu, nu = jo.sparse.adam_update(table, mu, nu, grad, step, 1e-3)

    Other rows, and their moments, stay as they are. `step` counts from 1. The moments of a float16
    or bfloat16 table are float32. It is in place for arrays that are donated, and for a jax.Ref,
    whose new value is None.
    """
    rows, indices = _distinct_rows("adam_update", table, grad)
    for name, moment in (("mu", mu), ("nu", nu)):
        if getattr(moment, "dtype", None) in _dtypes.HALVES:
            raise TypeError(
                f"adam_update: {name} is {moment.dtype}, in which small gradients are lost. Make "
                f"it with jnp.zeros(table.shape, jnp.{rows.dtype})"
            )
    if isinstance(step, int | float) and step < 1:
        raise ValueError(f"adam_update: step counts from 1, but is {step}")
    named = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, step=step)
    rate, first, second, floor, count = _scalars("adam_update", grad, rows.dtype, **named)
    # The kernel refuses a scale of 0.
    scales = (
        jnp.where((count >= 1) & (b >= 0) & (b < 1), 1 / (1 - b**count), 0) for b in (first, second)
    )
    settings = jnp.stack([rate, first, second, floor, *scales])
    return tuple(_kernels.ops().adam_update(table, mu, nu, rows, indices, settings))
