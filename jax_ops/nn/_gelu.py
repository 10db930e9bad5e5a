"""The Gaussian error linear unit."""

import jax
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _row_references, _rows


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
    """`jax.nn.gelu`: x times the normal distribution function of x, or its tanh approximation.

    Example:
        y = jo.nn.gelu(jnp.linspace(-3, 3, 1000), approximate=False)
    """
    return _gelu(_rows.array("gelu", "x", x), bool(approximate))


@jax.jit(static_argnums=1, inline=True)
def _gelu(x: jax.Array, approximate: bool) -> jax.Array:
    x = _rows.floating(x)
    op = "gelu_tanh" if approximate else "gelu_erf"
    if _rows.is_tiny(x) or x.dtype not in (*_dtypes.HALVES, _dtypes.FLOAT32):
        return _row_references.BY_OP[op](x)
    return _rows.library()[op](x)
