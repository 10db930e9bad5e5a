"""The built-in kernels in XLA's own operations, for a GPU that has none that it can run.

Each function takes one item. XLA cannot raise an error, so the checks of a matrix end in a small
kernel that NVRTC compiles, or else in a call to the host, and the results wait for that.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._build import nvrtc
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Definition, UserFunction
from jax_ops._core.derivatives.references import Reference
from jax_ops._core.op import Op
from jax_ops._core.primitive import warn_of_obstacle
from jax_ops._frontends.strings import cuda_kernel
from jax_ops._native.library import Library

_MALFORMED = "indptr must start at 0, never decrease, and end within the capacity"
_MISCOUNTED = "count must lie between 0 and the capacity"
_OUT_OF_RANGE = "an index is out of range. A run on the CPU says which"
_TOO_SMALL = "the sparse result needs a capacity that it lacks. A run on the CPU says how much"
_BAD_SETTINGS = "step counts from 1, and b1 and b2 must be at least 0 and below 1"


def serve_cuda(lib: Library, adam: UserFunction) -> None:
    """Gives a CUDA kernel to each op that needs one, and has none that can run here."""
    functions: dict[str, UserFunction] = {
        "csr_matmul": _matmul,
        "csr_matmul_transposed": _matmul_transposed,
        "csr_sampled_matmul": _sampled_matmul,
        "csr_rows": partial(_entry_rows, "csr_rows"),
        "row_sparse": partial(_counted_rows, "row_sparse"),
        "embedding": partial(_counted_rows, "embedding"),
        "sparse_capacity": _capacity,
        "adam_update": partial(_checked_adam, adam),
    }
    for name, function in functions.items():
        op = lib[name]._definition
        if reason := op.obstacle("cuda"):
            warn_of_obstacle("jo.sparse", "cuda", reason)
            del op.obstacles["cuda"]
        for dtypes in op.served:
            if reason or ("cuda", dtypes) not in op.kernels:
                op.kernels["cuda", dtypes] = partial(_run, function)


@cache
def marking_bad_ids(embedding: Op) -> Op:
    """The op, but on a GPU it gives the number of rows for a bad id, where an error would wait."""
    checking = embedding._definition
    on_gpu = {("cuda", dtypes): partial(_run, _marked_ids) for dtypes in checking.served}
    return Op(Definition(checking.schema, checking.kernels | on_gpu))


def _marked_ids(indices: jax.Array, count: jax.Array, *, m: int) -> jax.Array:
    return jnp.where((indices >= 0) & (indices < m), indices, m)


def _run(function: UserFunction, call: Call, operands: Arrays, _tile_axes: int) -> Arrays:
    return [y for y in Reference(function).evaluate(call, operands) if y is not None]


@cache
def _checker(name: str, problem: str) -> Callable[[jax.Array], jax.Array]:
    source = f"""__global__ void check(const bool* sound, int* out) {{
      *out = 0;
      JO_CHECK(*sound, "{problem}");
    }}"""
    return cuda_kernel(f"{name}(sound: bool) -> int32", source, grid=1, block=1)


def _check_on_host(message: str, sound: jax.Array) -> jax.Array:
    def check(sound: jax.Array) -> np.ndarray:
        if not np.asarray(sound).all():
            raise ValueError(message)
        return np.zeros(sound.shape, np.int32)

    zero = jax.ShapeDtypeStruct((), np.int32)
    return jax.pure_callback(check, zero, sound, vmap_method="expand_dims")


def _checked(value: jax.Array, sound: jax.Array, name: str, problem: str) -> jax.Array:
    if nvrtc.obstacle():
        zero = _check_on_host(f"{name}: {problem}", sound.all())
    else:
        zero = _checker(name, problem)(sound.all())
    return value + zero.astype(value.dtype)


def _in_range(
    name: str, rows: jax.Array, indices: jax.Array, count: jax.Array, n: int
) -> jax.Array:
    is_padding = jnp.arange(indices.size) >= count
    return _checked(rows, is_padding | (indices >= 0) & (indices < n), name, _OUT_OF_RANGE)


def _entry_rows(name: str, indices: jax.Array, indptr: jax.Array, *, n: int) -> jax.Array:
    """The row of each entry, and for padding the number of rows."""
    sound = (indptr[0] == 0) & (indptr[1:] >= indptr[:-1]).all() & (indptr[-1] <= indices.size)
    count = _checked(indptr[-1], sound, name, _MALFORMED)
    starts = jnp.zeros_like(indices).at[indptr[1:]].add(1, mode="drop")
    return _in_range(name, jnp.cumsum(starts, dtype=indices.dtype), indices, count, n)


def _counted_rows(name: str, indices: jax.Array, count: jax.Array, *, m: int) -> jax.Array:
    used = _checked(count[0], (count >= 0) & (count <= indices.size), name, _MISCOUNTED)
    rows = jnp.where(jnp.arange(indices.size) < used, indices, m)
    return _in_range(name, rows, indices, used, m)


def _capacity(needed: jax.Array, *, capacity: int) -> jax.Array:
    return _checked(needed, (needed >= 0) & (needed <= capacity), "sparse_capacity", _TOO_SMALL)


def _checked_adam(adam: UserFunction, *arrays: jax.Array) -> object:
    *others, settings = arrays
    return adam(*others, _checked(settings, settings[4:] > 0, "adam_update", _BAD_SETTINGS))


def _take(x: jax.Array, at: jax.Array) -> jax.Array:
    if len(x) == 0:
        return jnp.zeros((at.size, *x.shape[1:]), x.dtype)
    return x.at[at].get(mode="clip")


def _add_into(size: int, at: jax.Array, terms: jax.Array) -> jax.Array:
    return jnp.zeros((size, *terms.shape[1:]), terms.dtype).at[at].add(terms, mode="drop")


def _matmul(data: jax.Array, indices: jax.Array, indptr: jax.Array, x: jax.Array) -> jax.Array:
    rows = _entry_rows("csr_matmul", indices, indptr, n=len(x))
    return _add_into(indptr.size - 1, rows, data[:, None] * _take(x, indices))


def _matmul_transposed(
    data: jax.Array, indices: jax.Array, indptr: jax.Array, x: jax.Array, *, n: int
) -> jax.Array:
    rows = _entry_rows("csr_matmul_transposed", indices, indptr, n=n)
    return _add_into(n, jnp.where(rows < len(x), indices, n), data[:, None] * _take(x, rows))


def _sampled_matmul(u: jax.Array, indices: jax.Array, indptr: jax.Array, v: jax.Array) -> jax.Array:
    rows = _entry_rows("csr_sampled_matmul", indices, indptr, n=len(v))
    return jnp.where(rows < len(u), (_take(u, rows) * _take(v, indices)).sum(-1), 0)
