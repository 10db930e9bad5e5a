"""Matrices in compressed sparse row format."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core import scipy_matrices
from jax_ops.sparse import _indices, _kernels
from jax_ops.sparse._matrix import (
    Dense,
    Matrix,
    as_dense,
    as_size,
    compiled,
    fit,
    follows_structure,
    registered,
    summed_as,
)

Bounds = tuple[jax.Array, jax.Array]


@registered
class CSR(Matrix):
    """Row `i` holds the entries `indptr[i]:indptr[i + 1]`, and entry `e` is in column `indices[e]`.

    Columns may come in any order, and entries in one place add up. Whatever lies past `indptr[-1]`
    is padding. The structure is checked by each operation that follows it.

        a = CSR([1.0, 2.0], [2, 0], [0, 1, 2], shape=(2, 3))
    """

    __module__ = "jax_ops.sparse"
    _storage = "csr"
    _fields = ("data", "indices", "indptr")
    _ranks = (1, 1, 1)

    indptr: jax.Array

    def __init__(self, data: Dense, indices: Dense, indptr: Dense, shape: Sequence[int]) -> None:
        self._assign(data, indices, indptr, shape)

    def _core_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.capacity,), (self.capacity,), (self.shape[0] + 1,)

    @property
    def count(self) -> jax.Array:
        """How many entries are in use."""
        return self.indptr[..., -1]

    @classmethod
    def from_dense(cls, array: ArrayLike, capacity: int | None = None) -> Self:
        """Stores the elements that are not zero. Under jit it needs a capacity."""
        owner = "CSR.from_dense"
        array = as_dense(owner, "the array", array, 2)
        m, n = array.shape[-2:]
        dtype = _indices.dtype_for(owner, m, n, m * n if capacity is None else 0)
        count, capacity = fit(owner, (array != 0).sum((-2, -1), dtype), capacity)
        return cls.tree_unflatten((m, n), _compress(array, count, capacity))

    @classmethod
    def from_scipy(cls, matrix: Any, capacity: int | None = None) -> Self:
        """From a scipy.sparse array or matrix of any format."""
        capacity = None if capacity is None else as_size("CSR.from_scipy", "capacity", capacity)
        data, indices, indptr = scipy_matrices.to_csr(
            "CSR.from_scipy: the matrix", matrix, capacity
        )
        return cls(data, indices, indptr, matrix.shape)

    @classmethod
    def _from_csr(cls, matrix: "CSR", capacity: int | None) -> Self:
        kept = matrix if capacity is None else matrix.with_capacity(capacity)
        return cls.tree_unflatten(kept.shape, kept._leaves)

    def with_capacity(self, capacity: int) -> Self:
        """The same matrix with more or less padding. It is an error if the entries do not fit."""
        count, capacity = fit("CSR.with_capacity", _checked_count(self), capacity)
        data, indices, indptr = _resized(self, count, capacity)
        return type(self)(data, indices, indptr, self.shape)

    def to_csr(self) -> "CSR":
        return self

    def to_scipy(self, format: str = "csr") -> Any:
        data, indices, indptr = self._on_host()
        return scipy_matrices.from_csr("CSR.to_scipy", data, indices, indptr, self.shape).asformat(
            format
        )

    @follows_structure
    def _without_padding(self) -> Self:
        """A BCSR may have padding within its rows."""
        m, n = self.shape
        # This checks indptr alone. A negative index is kept, and the first use reports it.
        rows = _kernels.ops().csr_rows(jnp.zeros_like(self.indices), self.indptr, n=1)
        kept = (rows < m) & (self.indices < n)
        order = jnp.flatnonzero(kept, size=self.capacity, fill_value=self.capacity)
        before = jnp.cumulative_sum(kept, dtype=self.indptr.dtype, include_initial=True)
        parts = take(self.data, order), take(self.indices, order), before[self.indptr]
        return self.tree_unflatten(self.shape, parts)

    def _places(self) -> tuple[jax.Array, jax.Array]:
        """Each entry's row and column, checked. For padding they are the matrix's shape."""
        rows = _kernels.ops().csr_rows(self.indices, self.indptr, n=self.shape[1])
        return rows, jnp.where(rows < self.shape[0], self.indices, self.shape[1])

    @follows_structure
    def to_dense(self) -> jax.Array:
        def scatter(data: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
            return add_at(self.shape, (rows, columns), data)

        return jnp.vectorize(scatter, signature="(c),(c),(c)->(m,n)")(self.data, *self._places())

    @property
    def T(self) -> "CSR":
        """The transpose, whose rows are sorted."""
        return _transpose(self)

    @follows_structure
    def sum_duplicates(self) -> Self:
        m, n = self.shape
        # Two transposes sort in linear time, but the first has a row for each column.
        presorted = n <= 16 * (self.capacity + m)
        matrix = self.T.T if presorted else self

        def merge(
            data: jax.Array, rows: jax.Array, columns: jax.Array, indptr: jax.Array
        ) -> tuple[jax.Array, ...]:
            if not presorted:
                rows, columns, data = jax.lax.sort((rows, columns, data), num_keys=2)
            live = rows < m
            repeats = (rows == jnp.roll(rows, 1)) & (columns == jnp.roll(columns, 1))
            opens = live & (~repeats | (jnp.arange(rows.size) == 0))
            opened = jnp.cumulative_sum(opens, dtype=rows.dtype, include_initial=True)
            slots = jnp.where(live, opened[1:] - 1, rows.size)
            merged = add_at(data.shape, slots, data)
            return merged, jnp.zeros_like(rows).at[slots].set(columns, mode="drop"), opened[indptr]

        merge_all = jnp.vectorize(merge, signature="(c),(c),(c),(p)->(c),(c),(p)")
        parts = merge_all(matrix.data, *matrix._places(), matrix.indptr)
        return self.tree_unflatten(self.shape, parts)

    def _times(self, x: jax.Array, transpose: bool) -> jax.Array:
        if x.dtype not in _dtypes.FLOATS:
            return self._times_by_scatter(x, transpose)
        if transpose:
            return _kernels.ops().csr_matmul_transposed(*self._leaves, x, n=self.shape[1])
        return _kernels.ops().csr_matmul(*self._leaves, x)

    def _times_by_scatter(self, x: jax.Array, transpose: bool) -> jax.Array:
        def item(
            data: jax.Array, targets: jax.Array, sources: jax.Array, x: jax.Array
        ) -> jax.Array:
            terms = data[:, None] * take(x, sources)
            return add_at((self.shape[transpose], x.shape[1]), targets, terms)

        places = self._places()[:: -1 if transpose else 1]
        each = jnp.vectorize(item, signature="(c),(c),(c),(n,k)->(m,k)")
        return each(self._used_data(), *places, x)

    def _sample(self, other: Matrix | jax.Array) -> jax.Array:
        if not isinstance(other, Matrix):
            places = map(broadcast_index, self._places(), self.shape, other.shape[-2:])
            return jnp.vectorize(take, signature="(m,n),(c),(c)->(c)")(other, *places)
        return other.to_csr()._at(*self._places())

    @follows_structure
    def _at(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        each = jnp.vectorize(_look_up, signature="(d),(d),(p),(c),(c)->(c)")
        return each(*self.sum_duplicates()._leaves, rows, columns)


def take(array: jax.Array, *indices: jax.Array, fill: float = 0) -> jax.Array:
    """`array[indices]`, with `fill` for indices past the end."""
    if 0 in array.shape[: len(indices)]:
        return jnp.full((*indices[0].shape, *array.shape[len(indices) :]), fill, array.dtype)
    # Not by a fill value: JAX's caches take 0j for 0.0, and then reuse a gather of the other dtype.
    values = array.at[indices].get(mode="clip")
    inside = reduce(operator.and_, (index < size for index, size in zip(indices, array.shape)))
    inside = inside.reshape(inside.shape + (1,) * (values.ndim - inside.ndim))
    return jnp.where(inside, values, jnp.full((), fill, array.dtype))


def broadcast_index(index: jax.Array, size: int, actual: int) -> jax.Array:
    """For an axis that broadcasts from its `actual` size. What was past the end stays so."""
    return index if actual == size else (index >= size).astype(index.dtype)


def add_at(
    shape: tuple[int, ...], places: tuple[jax.Array, ...] | jax.Array, values: jax.Array
) -> jax.Array:
    """The sums of the values at their places. Those past the end are left out."""
    sums = jnp.zeros(shape, summed_as(values.dtype))
    return sums.at[places].add(values.astype(sums.dtype), mode="drop").astype(values.dtype)


@follows_structure
def _checked_count(a: CSR) -> jax.Array:
    return (a._places()[0] < a.shape[0]).sum(-1, a.indptr.dtype)


@partial(compiled, static_argnums=2)
def _resized(a: CSR, count: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
    live = jnp.arange(capacity, dtype=count.dtype) < count[..., None]

    def resized(x: jax.Array) -> jax.Array:
        room = [(0, 0)] * (x.ndim - 1) + [(0, max(capacity - a.capacity, 0))]
        return jnp.where(live, jnp.pad(x[..., :capacity], room), jnp.zeros((), x.dtype))

    # Each array depends on the count, so that its check runs whichever of them is used.
    return resized(a.data), resized(a.indices), jnp.minimum(a.indptr, count[..., None])


@partial(compiled, static_argnums=2)
def _compress(array: jax.Array, count: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
    def item(x: jax.Array, count: jax.Array) -> tuple[jax.Array, ...]:
        rows, columns = jnp.nonzero(x, size=capacity)
        live = jnp.arange(capacity) < count
        ends = jnp.cumulative_sum((x != 0).sum(1), dtype=count.dtype, include_initial=True)
        data = take(x, jnp.where(live, rows, x.shape[0]), columns)
        # Each array depends on the count, so that its check runs whichever of them is used.
        return data, jnp.where(live, columns, 0).astype(count.dtype), jnp.minimum(ends, count)

    return jnp.vectorize(item, signature="(m,n),()->(c),(c),(p)")(array, count)


@follows_structure
def _transpose(a: CSR) -> CSR:
    transpose = partial(_kernels.ops().csr_transpose, n=a.shape[1])
    if a.dtype in (np.float32, np.float64):
        return CSR.tree_unflatten(a.shape[::-1], transpose(*a._leaves))
    entries = jnp.arange(a.capacity, dtype=a.indices.dtype)
    order, indices, indptr = transpose(entries, a.indices, a.indptr)
    order = jnp.where(a._in_use(), order, a.capacity)
    data = jnp.vectorize(take, signature="(c),(c)->(c)")(a.data, order)
    return CSR.tree_unflatten(a.shape[::-1], (data, indices, indptr))


def _look_up(
    data: jax.Array, indices: jax.Array, indptr: jax.Array, rows: jax.Array, columns: jax.Array
) -> jax.Array:
    """The elements at some places of a matrix whose indices are sorted and distinct."""

    def halve(_: int, bounds: Bounds) -> Bounds:
        low, high = bounds
        middle = low + (high - low) // 2
        below = (low < high) & (take(indices, middle) < columns)
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    start, end = take(indptr, rows), take(indptr, rows + 1)
    at, _ = jax.lax.fori_loop(0, indices.size.bit_length(), halve, (start, end))
    return take(data, jnp.where((at < end) & (take(indices, at) == columns), at, data.size))


def sampled_matmul(a: CSR, u: ArrayLike, v: ArrayLike) -> CSR:
    """`a * (u @ v.T)`, computed only where `a` has entries. It has the structure of `a`.

    Example:
        scores = jo.sparse.sampled_matmul(edges, queries, keys)
    """
    if not isinstance(a, CSR):
        raise TypeError(f"sampled_matmul: a must be a CSR, not {type(a).__name__}")
    u, v = as_dense("sampled_matmul", "u", u, 2), as_dense("sampled_matmul", "v", v, 2)
    if (u.shape[-2], v.shape[-2]) != a.shape or u.shape[-1] != v.shape[-1]:
        raise ValueError(
            f"sampled_matmul: u has shape {u.shape} and v has {v.shape}, but a of shape {a.shape} "
            f"needs ({a.shape[0]}, k) and ({a.shape[1]}, k)"
        )
    return a._with(_sampled_values(a, u, v))


@compiled
def _sampled_values(a: CSR, u: jax.Array, v: jax.Array) -> jax.Array:
    dtype = jnp.result_type(a.data, u, v)
    wide = summed_as(dtype)
    u, v = u.astype(wide), v.astype(wide)
    if dtype in _dtypes.FLOATS:
        dots = _kernels.ops().csr_sampled_matmul(u, a.indices, a.indptr, v)
    else:
        rows_of = jnp.vectorize(take, signature="(m,k),(c)->(c,k)")
        rows, columns = a._places()
        dots = (rows_of(u, rows) * rows_of(v, columns)).sum(-1)
    return (a._used_data().astype(wide) * dots).astype(dtype)
