"""The built-in kernels, which take the parts of matrices as dense arrays, and their derivatives.

The three products are each linear in both float arguments, and their transposes are again these
three, so they have derivatives of any order.
"""

from functools import cache

import jax
import jax.numpy as jnp

from jax_ops._core.definition import Arrays
from jax_ops._native.builtin import load_builtin
from jax_ops._native.library import Library
from jax_ops.sparse import _in_xla


@cache
def ops() -> Library:
    lib = load_builtin("sparse")
    _link_products(lib)
    _link_transpose(lib)
    lib.merge_rows.def_reference(merge_rows)
    lib.sgd_update.def_reference(_sgd)
    lib.adam_update.def_reference(_adam)
    _in_xla.serve_cuda(lib, _adam)
    return lib


def _link_products(lib: Library) -> None:
    times, times_transposed = lib.csr_matmul, lib.csr_matmul_transposed
    sampled = lib.csr_sampled_matmul
    # In each rule `at` holds the op's arguments, of which at[1:3] are indices and indptr.
    times.def_transpose(lambda at, dy: sampled(dy, *at[1:]), "data")
    times.def_transpose(lambda at, dy: times_transposed(*at[:3], dy, n=at[3].shape[-2]), "x")
    times_transposed.def_transpose(lambda at, dy, n: sampled(at[3], *at[1:3], dy), "data")
    times_transposed.def_transpose(lambda at, dy, n: times(*at[:3], dy), "x")
    sampled.def_transpose(lambda at, dy: times(dy, *at[1:]), "u")
    sampled.def_transpose(
        lambda at, dy: times_transposed(dy, *at[1:3], at[0], n=at[3].shape[-2]), "v"
    )


def _link_transpose(lib: Library) -> None:
    @lib.csr_transpose.def_transpose
    def scatter_back(inputs: Arrays, cotangents: Arrays, *, n: int) -> jax.Array:
        _, indices, indptr = inputs
        entries = jnp.arange(indices.shape[-1], dtype=indices.dtype)
        origins = lib.csr_transpose(entries, indices, indptr, n=n)[0]
        origins = jnp.where(entries < indptr[..., -1:], origins, entries.size)

        def scatter(values: jax.Array, places: jax.Array) -> jax.Array:
            return jnp.zeros_like(values).at[places].add(values, mode="drop")

        return jnp.vectorize(scatter, signature="(c),(c)->(c)")(cotangents[0], origins)

    # This serves CUDA, where XLA has a radix sort.
    @lib.csr_transpose.def_reference
    def by_sorting(data: jax.Array, indices: jax.Array, indptr: jax.Array, *, n: int) -> Arrays:
        rows = lib.csr_rows(indices, indptr, n=n)
        live = rows < indptr.size - 1
        entries = jnp.arange(indices.size, dtype=indices.dtype)
        columns, order = jax.lax.sort_key_val(jnp.where(live, indices, n), entries)
        starts = jnp.searchsorted(columns, jnp.arange(n + 1, dtype=indices.dtype))
        moved = (jnp.where(live, x[order], 0) for x in (data, rows))
        return *moved, starts.astype(indptr.dtype)


def merge_rows(data: jax.Array, rows: jax.Array, *, m: int) -> tuple[jax.Array, jax.Array]:
    """What the kernel of this name does. It also serves CUDA, and values that are not floats."""
    rows = jnp.where((rows >= 0) & (rows < m), rows, m)
    distinct, slots = jnp.unique(rows, return_inverse=True, size=rows.size, fill_value=m)
    slots = jnp.where(rows < m, slots, rows.size)
    return jnp.zeros_like(data).at[slots].add(data, mode="drop"), distinct


# The updates' indices are distinct, and past the table's end in the padding.
def _sgd(table: jax.Array, rows: jax.Array, indices: jax.Array, rate: jax.Array) -> jax.Array:
    return _with_rows(table, indices, _rows_of(table, indices, rows) - rate * rows)


def _adam(
    table: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    rows: jax.Array,
    indices: jax.Array,
    settings: jax.Array,
) -> Arrays:
    rate, b1, b2, eps, first_scale, second_scale = settings
    first = b1 * _rows_of(mu, indices, rows) + (1 - b1) * rows
    second = b2 * _rows_of(nu, indices, rows) + (1 - b2) * rows * rows
    # The root has no derivative at 0. But there `first` is 0 too, and the step has one without it.
    root = jnp.where(second == 0, 0, jnp.sqrt(jnp.where(second == 0, 1, second) * second_scale))
    step = rate * first * first_scale / (root + eps)
    values = _rows_of(table, indices, rows) - step, first, second
    return tuple(_with_rows(x, indices, new) for x, new in zip((table, mu, nu), values))


def _rows_of(table: jax.Array, indices: jax.Array, like: jax.Array) -> jax.Array:
    # Ones in the padding keep Adam's quotient finite, even without eps.
    return table.at[indices].get(mode="fill", fill_value=1).astype(like.dtype)


def _with_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[indices].set(rows.astype(table.dtype), mode="drop")
