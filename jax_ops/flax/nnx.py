"""Subclasses of flax.nnx's layers. An option that no kernel serves runs Flax's own code."""

from typing import Any

import jax
from flax import nnx

from jax_ops import nn
from jax_ops.flax import _options

__all__ = ["LayerNorm", "Linear", "RMSNorm"]


def _promoted(layer: Any, x: jax.Array, *params: Any) -> Any:
    values = (None if param is None else param[...] for param in params)
    return layer.promote_dtype((x, *values), dtype=layer.dtype)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `jax_ops.nn.layer_norm`.

    Example:
        y = jo.flax.nnx.LayerNorm(64, rngs=flax.nnx.Rngs(0))(jnp.ones((8, 64)))
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not _options.is_row_norm(self, x, mask):
            return super().__call__(x, mask=mask)
        return _options.normalise(nn.layer_norm, self, *_promoted(self, x, self.scale, self.bias))


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `jax_ops.nn.rms_norm`.

    Example:
        y = jo.flax.nnx.RMSNorm(64, rngs=flax.nnx.Rngs(0))(jnp.ones((8, 64)))
    """

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if not _options.is_row_norm(self, x, mask):
            return super().__call__(x, mask=mask)
        return _options.normalise(nn.rms_norm, self, *_promoted(self, x, self.scale))


class Linear(nnx.Linear):
    """`flax.nnx.Linear` on `jax_ops.nn.linear`, whose `activation` it also takes.

    Example:
        layer = jo.flax.nnx.Linear(64, 256, activation="gelu", rngs=flax.nnx.Rngs(0))
        y = layer(jnp.ones((8, 64)))
    """

    def __init__(
        self, in_features: int, out_features: int, *, activation: str | None = None, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, **options)
        _options.activation(activation)
        self.activation = activation

    def __call__(
        self, inputs: jax.Array, out_sharding: jax.NamedSharding | jax.P | None = None
    ) -> jax.Array:
        special = self.precision, self.preferred_element_type, out_sharding
        if all(option is None for option in special) and self.dot_general is jax.lax.dot_general:
            arrays = _promoted(self, inputs, self.kernel, self.bias)
            if _options.are_floats(*arrays):
                return nn.linear(*arrays, activation=self.activation)
        return _options.activation(self.activation)(super().__call__(inputs, out_sharding))
