"""The dtypes that ops may use."""

import jax.numpy as jnp
import numpy as np

# In the order of JoDType in abi.h, which starts at 1.
_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
BY_NAME: dict[str, np.dtype] = {name: jnp.dtype(name) for name in _NAMES.split()}
BY_CODE: dict[int, np.dtype] = dict(enumerate(BY_NAME.values(), start=1))
CODES: dict[np.dtype, int] = {dtype: code for code, dtype in BY_CODE.items()}

FLOAT32 = BY_NAME["float32"]
HALVES = (BY_NAME["float16"], BY_NAME["bfloat16"])
FLOATS = (*HALVES, FLOAT32, BY_NAME["float64"])


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def compute(dtype: np.dtype) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_(dtype: np.dtype) -> np.dtype:
    return BY_NAME["complex128" if real(dtype) == np.float64 else "complex64"]


TIES = {"real": real, "complex": complex_, "compute": compute}
