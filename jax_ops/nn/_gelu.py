"""The Gaussian error linear unit."""

import jax
from jax.typing import ArrayLike

from jax_ops.nn import _rows


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
    """`jax.nn.gelu`: x times the normal distribution function of x, or its tanh approximation."""
    return _gelu(_rows.array("gelu", "x", x), bool(approximate))


@jax.jit(static_argnums=1, inline=True)
def _gelu(x: jax.Array, approximate: bool) -> jax.Array:
    x = _rows.floating(x)
    if not _rows.has_kernel(x):
        return jax.nn.gelu(x, approximate)
    return _rows.library()["gelu_tanh" if approximate else "gelu_erf"](x)
