"""Chooses the dtype of indices, and converts them without letting a bad one wrap into range."""

import jax
import jax.numpy as jnp
import numpy as np

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _largest(sizes: tuple[int, ...]) -> int:
    return max((size for size in sizes if not jax.export.is_symbolic_dim(size)), default=0)


def fits(dtype: np.dtype, *sizes: int) -> bool:
    return _largest(sizes) <= np.iinfo(dtype).max


def dtype_for(owner: str, *sizes: int, wide: bool = False) -> np.dtype:
    """int32, unless the sizes need int64, or it is preferred and JAX allows it."""
    allowed = jax.dtypes.canonicalize_dtype(INT64) == INT64
    if fits(INT32, *sizes):
        return INT64 if wide and allowed else INT32
    if not allowed:
        raise ValueError(
            f"{owner}: a size of {_largest(sizes)} needs int64 indices, and they need "
            "jax.config.update('jax_enable_x64', True)"
        )
    return INT64


def as_integers(owner: str, name: str, value: object) -> jax.Array | np.ndarray:
    """A JAX or NumPy array. JAX would wrap a NumPy array's 64-bit values."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.size == 0 and not hasattr(value, "dtype"):
        return array.astype(INT32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{owner}: {name} must be integers, not {array.dtype}")
    return array


def is_wide(*values: object) -> bool:
    return any(getattr(value, "dtype", INT32).itemsize == 8 for value in values)


def convert(array: jax.Array | np.ndarray, dtype: np.dtype) -> jax.Array:
    """What does not fit saturates, and so stays out of range."""
    have, want = np.iinfo(array.dtype), np.iinfo(dtype)
    if have.max > want.max:
        low, high = (array.dtype.type(x) for x in (max(have.min, want.min), want.max))
        array = array.clip(low, high)
    return jnp.asarray(array.astype(dtype))
