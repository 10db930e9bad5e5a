"""A dense layer's weights in 8 bits."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops.nn import _rows

# The layout that xla_ffi/kernels/products/int8.h describes. With the scales inside it, a layer is
# one argument of the program, and one run of memory.
_PANEL, _SCALE_ROWS = 64, 4
_WIDENED_AT_ONCE = 1 << 21  # Elements, where no kernel reads the weight.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Int8Weight:
    """A matrix of shape (k, n) as integers from -127 to 127, times a float32 scale for each column.

    `jo.nn.linear` takes it as its `w`. It is a pytree of one int8 array, `panels`, whose layout is
    the same on every machine. `width` is n.

    Example:
        w = jo.nn.Int8Weight.quantize(jnp.ones((512, 256)))
        y = jo.nn.linear(jnp.ones((4, 512)), w)
    """

    __module__ = "jax_ops.nn"

    panels: Array
    width: int = field(metadata={"static": True})

    @classmethod
    def quantize(cls, w: ArrayLike) -> "Int8Weight":
        """Rounds each element by at most 1/254 of the largest magnitude in its column."""
        w = jnp.asarray(_rows.array("Int8Weight.quantize", "w", w))
        if w.dtype not in _dtypes.FLOATS:
            raise TypeError(f"Int8Weight.quantize: w is {w.dtype}, but must be of real floats")
        if w.ndim != 2:
            raise ValueError(f"Int8Weight.quantize: w has shape {w.shape}, but must be (k, n)")
        return cls(_quantize(w), w.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        found = jax.typeof(self.panels)
        depth = found.shape[1] - _SCALE_ROWS if found.ndim == 3 else -1
        due = _count_panels(self.width), depth + _SCALE_ROWS, _PANEL
        if min(depth, self.width) < 0 or (found.dtype, found.shape) != (jnp.int8, due):
            raise ValueError(
                f"Int8Weight: panels is {found.str_short()}, which Int8Weight.quantize does not "
                f"make of one matrix of width {self.width}. For a stack of weights, use jax.vmap"
            )
        return depth, self.width

    def columns(self, indices: ArrayLike) -> Array:
        """`w.T[indices]` in float32: the lookup in a tied embedding. NaN for what is no column."""
        depth, width = self.shape
        at = jnp.asarray(_rows.array("Int8Weight.columns", "indices", indices))
        if not jnp.issubdtype(at.dtype, jnp.integer):
            raise TypeError(f"Int8Weight.columns: indices is {at.dtype}, but must be integers")
        at = at.astype(jnp.int32) if at.dtype.itemsize < 4 else at
        at = jnp.where(at < 0, at + width, at)
        panels, panel, lane = jnp.asarray(self.panels), at // _PANEL, at % _PANEL
        places = jnp.stack([4 * lane + byte for byte in range(4)], -1)
        scale_bytes = panels[panel[..., None], depth + places // _PANEL, places % _PANEL]
        scales = lax.bitcast_convert_type(scale_bytes, jnp.float32)
        scales = jnp.where((at >= 0) & (at < width), scales, jnp.nan)
        return panels[panel, :, lane][..., :depth].astype(jnp.float32) * scales[..., None]


def multiply(x: Array, w: Int8Weight) -> Array:
    """`x @ w` in plain JAX. It widens a block at a time, and under `grad` keeps none of them."""
    depth, width = w.shape

    @jax.checkpoint
    def by_panel(panel: Array) -> Array:
        scales = lax.bitcast_convert_type(panel[depth:].reshape(_PANEL, 4), jnp.float32)
        return x @ (panel[:depth].astype(x.dtype) * scales[None].astype(x.dtype))

    block = max(_WIDENED_AT_ONCE // max(depth * _PANEL, 1), 1)
    z = jnp.moveaxis(lax.map(by_panel, w.panels, batch_size=block), 0, -2)
    return z.reshape(*x.shape[:-1], len(w.panels) * _PANEL)[..., :width]


def _count_panels(width: int) -> int:
    return -(-width // _PANEL)


@jax.jit
def _quantize(w: Array) -> Array:
    depth, count = len(w), _count_panels(w.shape[1])
    w = jnp.pad(w.astype(jnp.float32), ((0, 0), (0, count * _PANEL - w.shape[1])))
    # XLA's maximum on a CPU may pass over NaN.
    scales = jnp.where(jnp.isfinite(w).all(0), jnp.abs(w).max(0, initial=0) / 127, jnp.nan)
    integers = jnp.round(w / jnp.where(scales > 0, scales, 1)[None]).astype(jnp.int8)
    scale_bytes = lax.bitcast_convert_type(scales, jnp.int8).reshape(count, _SCALE_ROWS, _PANEL)
    return jnp.concatenate([integers.reshape(depth, count, _PANEL).swapaxes(0, 1), scale_bytes], 1)
