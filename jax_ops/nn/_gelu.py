"""The Gaussian error linear unit."""

import jax
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _rows


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
    """`jax.nn.gelu`: x times the normal distribution function of x, or its tanh approximation."""
    return _gelu(_rows.array("gelu", "x", x), bool(approximate))


@jax.jit(static_argnums=1, inline=True)
def _gelu(x: jax.Array, approximate: bool) -> jax.Array:
    x = _rows.floating(x)
    if _rows.is_tiny(x) or x.dtype not in (*_dtypes.HALVES, _dtypes.FLOAT32):
        return jax.nn.gelu(x.astype(_dtypes.compute(x.dtype)), approximate).astype(x.dtype)
    return _rows.library()["gelu_tanh" if approximate else "gelu_erf"](x)
