"""Subclasses of flax.linen's layers. An option that no kernel serves runs Flax's own code.

They keep Flax's class names, from which Linen makes the names in a checkpoint.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from jax_ops import nn
from jax_ops.flax import _options

__all__ = ["Dense", "LayerNorm", "RMSNorm"]


def _weight(layer: linen.Module, name: str, size: int) -> jax.Array | None:
    if not getattr(layer, f"use_{name}"):
        return None
    return layer.param(name, getattr(layer, f"{name}_init"), (size,), layer.param_dtype)


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm` on `jax_ops.nn.layer_norm`.

    Example:
        y, params = jo.flax.linen.LayerNorm().init_with_output(jax.random.key(0), jnp.ones((8, 64)))
    """

    @linen.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not _options.is_row_norm(self, x, mask):
            return super().__call__(x, mask=mask)
        weights = [_weight(self, name, x.shape[-1]) for name in ("scale", "bias")]
        return _options.normalise(nn.layer_norm, self, x, *weights)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm` on `jax_ops.nn.rms_norm`.

    Example:
        y, params = jo.flax.linen.RMSNorm().init_with_output(jax.random.key(0), jnp.ones((8, 64)))
    """

    @linen.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not _options.is_row_norm(self, x, mask):
            return super().__call__(x, mask=mask)
        return _options.normalise(nn.rms_norm, self, x, _weight(self, "scale", x.shape[-1]))


class Dense(linen.Dense):
    """`flax.linen.Dense` on `jax_ops.nn.linear`, whose `activation` it also takes.

    Example:
        layer = jo.flax.linen.Dense(256, activation="gelu")
        y, params = layer.init_with_output(jax.random.key(0), jnp.ones((8, 64)))
    """

    activation: str | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        activate = _options.activation(self.activation)
        special = self.precision, self.dot_general, self.dot_general_cls
        is_float = _options.are_floats(inputs, self.dtype, self.param_dtype)
        if any(option is not None for option in special) or not is_float:
            return activate(super().__call__(inputs))
        shape = jnp.shape(inputs)[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = _weight(self, "bias", self.features)
        arrays: Any = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        return nn.linear(*arrays, activation=self.activation)
