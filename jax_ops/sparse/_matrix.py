"""What CSR and RowSparse share."""

import json
import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core import storage
from jax_ops.sparse import _experimental, _indices, _kernels

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

    from jax_ops.sparse._csr import CSR

Dense = ArrayLike | Sequence[Any]  # What jnp.asarray takes.

# An eager call then costs one dispatch.
compiled = partial(jax.jit, inline=True)


def follows_structure(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles a function that reads the entries of its first argument, a matrix."""

    @wraps(function)
    def checked(matrix: "Matrix", *args: object) -> Any:
        return matrix._after_check(function(matrix, *args))

    return compiled(checked, **options)


class Matrix(ABC):
    """A matrix whose arrays have room for `capacity` entries, of which the first `count` are used.

    Its arrays may have leading dimensions, which broadcast and make it a batch of matrices.
    """

    _storage: ClassVar[str]  # Its word in a schema.
    _fields: ClassVar[tuple[str, str, str]]
    _ranks: ClassVar[tuple[int, int, int]]  # Of those arrays, for one matrix.
    __array_ufunc__ = None  # So that NumPy leaves `array @ matrix` to us.

    data: jax.Array
    indices: jax.Array
    shape: tuple[int, int]

    def _assign(self, data: Dense, indices: Dense, third: Dense, shape: Sequence[int]) -> None:
        """Checks all that does not depend on values."""
        owner = type(self).__name__
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise ValueError(f"{owner}: shape must be (rows, columns), not {shape!r}")
        rows, columns = (as_size(owner, "shape", size) for size in shape)
        self.shape, self.data = (rows, columns), jnp.asarray(data)
        wide = _indices.is_wide(indices, third)
        arrays = [_indices.as_integers(owner, *p) for p in zip(self._fields[1:], (indices, third))]
        if arrays[0].ndim == 0:
            raise ValueError(f"{owner}: indices is a scalar, but must have one index an entry")
        dtype = _indices.dtype_for(owner, rows, columns, arrays[0].shape[-1], wide=wide)
        for name, array in zip(self._fields[1:], arrays):
            setattr(self, name, _indices.convert(array, dtype))
        self._check_shapes()

    def _check_shapes(self) -> None:
        owner = type(self).__name__
        for name, array, due in zip(self._fields, self._leaves, self._core_shapes()):
            if array.ndim < len(due) or array.shape[array.ndim - len(due) :] != due:
                raise ValueError(
                    f"{owner}: {name} has shape {array.shape}, but must end in {due} for a matrix "
                    f"of shape {self.shape} with {self.capacity} indices"
                )
        try:
            self._batch_shape()
        except ValueError:
            shapes = ", ".join(f"{n} {x.shape}" for n, x in zip(self._fields, self._leaves))
            raise ValueError(f"{owner}: leading dimensions do not broadcast: {shapes}") from None

    @property
    def _leaves(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._fields)

    def _batch_shape(self) -> tuple[int, ...]:
        pairs = zip(self._leaves, self._ranks)
        return jnp.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return list(zip(map(jax.tree_util.GetAttrKey, self._fields), self._leaves)), self.shape

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._leaves, self.shape

    @classmethod
    def tree_unflatten(cls, shape: Sequence[int], leaves: Sequence[object]) -> Self:
        # JAX puts any objects in place of the arrays, so nothing is checked.
        matrix = object.__new__(cls)
        vars(matrix).update(zip(cls._fields, leaves), shape=shape)
        return matrix

    def _with(self, data: jax.Array) -> Self:
        return self.tree_unflatten(self.shape, (data, *self._leaves[1:]))

    def _fits(self, dtype: np.dtype) -> bool:
        return _indices.fits(dtype, *self.shape, self.capacity)

    def _narrowed(self) -> Self:
        structure = (_indices.convert(x, _indices.INT32) for x in self._leaves[1:])
        return self.tree_unflatten(self.shape, (self.data, *structure))

    def with_data(self, data: Dense) -> Self:
        """The matrix of this structure with other values. Use it to take gradients, or to vmap."""
        matrix = self._with(jnp.asarray(data))
        matrix._check_shapes()
        return matrix

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def capacity(self) -> int:
        return self.indices.shape[-1]

    def __repr__(self) -> str:
        name = type(self).__name__
        if not all(hasattr(leaf, "dtype") and hasattr(leaf, "shape") for leaf in self._leaves):
            return f"{name}({', '.join(map(repr, self._leaves))}, shape={self.shape})"
        return f"{name}({self.dtype}{list(self.shape)}, capacity={self.capacity})"

    @classmethod
    def from_bcoo(cls, matrix: "BCOO", capacity: int | None = None) -> Self:
        """From a two-dimensional BCOO of jax.experimental.sparse."""
        return cls._from_csr(_new_csr(_experimental.from_bcoo(cls.__name__, matrix)), capacity)

    @classmethod
    def from_bcsr(cls, matrix: "BCSR", capacity: int | None = None) -> Self:
        """From a two-dimensional BCSR of jax.experimental.sparse."""
        padded = _new_csr(_experimental.from_bcsr(cls.__name__, matrix))
        return cls._from_csr(padded._without_padding(), capacity)

    def to_bcoo(self) -> "BCOO":
        a = self._single("to_bcoo").to_csr()
        parts = a._used_data(), jnp.stack(a._places(), axis=-1)
        return _experimental.module().BCOO(parts, shape=a.shape)

    def to_bcsr(self) -> "BCSR":
        a = self._single("to_bcsr").to_csr()
        parts = a._used_data(), a._places()[1], a.indptr
        return _experimental.module().BCSR(parts, shape=a.shape)

    def _single(self, method: str) -> Self:
        if batch := self._batch_shape():
            raise ValueError(
                f"{type(self).__name__}.{method} takes one matrix, but this is a batch of shape "
                f"{batch}. Index its arrays, or use jax.vmap"
            )
        return self

    def _on_host(self) -> list[np.ndarray]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._leaves):
            raise TypeError(
                f"{type(self).__name__}.to_scipy needs values, but the matrix is traced. To run "
                "SciPy under jit, write an op with jax_ops.op"
            )
        return [np.asarray(leaf) for leaf in self._single("to_scipy")._leaves]

    def _after_check(self, result: Any) -> Any:
        """Makes a result wait for the check of a matrix that has no room.

        Elsewhere the check yields each entry's row. Here there are none, so XLA would drop it, and
        with it the error of whatever failed to fit into this matrix.
        """
        if self.capacity != 0:
            return result
        zero = _kernels.ops().sparse_capacity(abs(self._leaves[2]).max(initial=0), capacity=0)
        return jax.tree.map(lambda x: x + zero.astype(x.dtype), result)

    def _in_use(self) -> jax.Array:
        """A mask of the entries, which broadcasts against `data`."""
        count = jnp.expand_dims(self.count, -1)  # type: ignore[attr-defined]
        live = jnp.arange(self.capacity, dtype=count.dtype) < count
        return live if self._ranks[0] == 1 else live[..., None]

    def _used_data(self) -> jax.Array:
        """The values, with zeros for whatever the padding holds."""
        return jnp.where(self._in_use(), self.data, jnp.zeros((), self.dtype))

    def __matmul__(self, other: Dense) -> jax.Array:
        return matmul(self, other)

    def __rmatmul__(self, other: Dense) -> jax.Array:
        return matmul(other, self)

    def __neg__(self) -> Self:
        return self._with(-self.data)

    def __mul__(self, other: Any) -> Self:
        """The elementwise product with a matrix of its shape, or an array that broadcasts to it."""
        if not isinstance(other, _FACTORS):
            return NotImplemented
        if isinstance(other, Matrix):
            shape, fits = other.shape, other.shape == self.shape
        else:
            shape = np.shape(other)[-2:]
            fits = all(n in (1, due) for n, due in zip(shape[::-1], self.shape[::-1]))
            other = jnp.atleast_2d(other) if shape else other
        if not fits:
            m, n = self.shape
            raise ValueError(
                f"{type(self).__name__}: * takes a scalar or a matrix of shape {self.shape}, "
                f"not {shape}. A dense factor for each row has shape ({m}, 1), and one for each "
                f"column ({n},)"
            )
        return self._with(self._used_data() * (self._sample(other) if shape else other))

    __rmul__ = __mul__

    def __pow__(self, power: float) -> Self:
        """The elementwise power, after entries in one place have been added up."""
        if not isinstance(power, int | float) or not power > 0:
            name = type(self).__name__
            raise ValueError(f"{name}: ** takes a Python number above 0, which keeps zeros zero")
        merged = self.sum_duplicates()
        return merged._with(merged.data**power)

    @abstractmethod
    def sum_duplicates(self) -> Self:
        """The same matrix and capacity, with sorted and distinct indices, and zeros as padding."""

    @abstractmethod
    def to_csr(self) -> "CSR": ...

    @abstractmethod
    def to_dense(self) -> jax.Array: ...

    @classmethod
    @abstractmethod
    def _from_csr(cls, matrix: "CSR", capacity: int | None) -> Self: ...

    @abstractmethod
    def _core_shapes(self) -> tuple[tuple[int, ...], ...]: ...

    @abstractmethod
    def _times(self, x: jax.Array, transpose: bool) -> jax.Array:
        """The product with a dense matrix whose size fits. Both have one dtype of `summed_as`."""

    @abstractmethod
    def _sample(self, other: "Matrix | jax.Array") -> jax.Array:
        """The elements of another matrix at the places of `data`. A dense one broadcasts."""


_FACTORS: Any = (Matrix, jax.Array, np.ndarray, np.generic, numbers.Number)


Kind = TypeVar("Kind", bound=type[Matrix])


def registered(kind: Kind) -> Kind:
    """Makes it a storage of ops, and a pytree, also in exported programs."""
    storage.TYPES[kind._storage] = kind
    jax.tree_util.register_pytree_with_keys_class(kind)
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jax_ops.sparse.{kind.__name__}",
        serialize_auxdata=lambda shape: json.dumps(shape).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
    return kind


def _new_csr(parts: _experimental.Parts) -> "CSR":
    return cast(type["CSR"], storage.TYPES["csr"])(*parts)


def as_size(owner: str, name: str, value: Any) -> Any:
    if jax.export.is_symbolic_dim(value):
        return value
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{owner}: {name} must be static and an integer, not {value!r}") from None
    if size < 0:
        raise ValueError(f"{owner}: {name} must not be negative, but has {size}")
    return size


def as_dense(owner: str, name: str, value: object, rank: int) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | list | tuple):
        raise TypeError(f"{owner}: {name} must be a dense array, not {type(value).__name__}")
    array = jnp.asarray(value)
    if array.ndim < rank:
        raise ValueError(f"{owner}: {name} has shape {array.shape}, but needs {rank} dimensions")
    return array


def summed_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which entries add up. Bools are counted, so their sum is an `or` as in SciPy."""
    return _indices.INT32 if dtype.kind == "b" else _dtypes.compute(dtype)


def fit(owner: str, needed: jax.Array, capacity: int | None) -> tuple[jax.Array, int]:
    """Returns the counts and a capacity for them. Only the returned counts have been checked."""
    traced = isinstance(needed, jax.core.Tracer)
    if capacity is None and traced:
        raise TypeError(f"{owner}: under jit or vmap the count is not known yet. Give capacity=")
    if capacity is not None:
        capacity = as_size(owner, "capacity", capacity)
    if traced:
        return _kernels.ops().sparse_capacity(needed, capacity=capacity), capacity or 0
    most = int(np.asarray(needed).max(initial=0))
    if capacity is not None and most > capacity:
        raise ValueError(f"{owner}: the result needs a capacity of {most}, but has {capacity}")
    return needed, most if capacity is None else capacity


def matmul(a: Matrix | Dense, b: Matrix | Dense, *, transpose: bool = False) -> jax.Array:
    """The dense `a @ b`, where one is sparse and the other a dense vector or matrix.

        y = jo.sparse.matmul(a, x, transpose=True)

    With `transpose` the sparse one is read transposed, which is faster than taking its `.T`.
    """
    on_left = isinstance(a, Matrix)
    if on_left == isinstance(b, Matrix):
        kinds = f"{type(a).__name__} and {type(b).__name__}"
        raise TypeError(f"matmul: one operand must be sparse and one dense, but they are {kinds}")
    matrix = cast(Matrix, a if on_left else b)
    dense = as_dense("matmul", "b", b, 1) if on_left else as_dense("matmul", "a", a, 1)
    shape = matrix.shape[::-1] if transpose else matrix.shape
    if dense.shape[-2 if on_left and dense.ndim > 1 else -1] != shape[on_left]:
        left, right = (shape, dense.shape) if on_left else (dense.shape, shape)
        raise ValueError(f"matmul: a has shape {left} and b has {right}; the inner sizes differ")
    return _matmul(matrix, dense, on_left, on_left == bool(transpose))


@partial(follows_structure, static_argnums=(2, 3))
def _matmul(matrix: Matrix, dense: jax.Array, on_left: bool, transpose: bool) -> jax.Array:
    dtype = jnp.result_type(matrix.data, dense)
    summed = summed_as(dtype)
    matrix, dense = matrix._with(matrix.data.astype(summed)), dense.astype(summed)
    if dense.ndim == 1:
        return matrix._times(dense[:, None], transpose).squeeze(-1).astype(dtype)
    y = matrix._times(dense if on_left else dense.mT, transpose).astype(dtype)
    return y if on_left else y.mT
