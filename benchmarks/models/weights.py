"""Builds Flax layers from the weights of a PyTorch module."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx


def _layer(kind: Any, *sizes: int, arrays: Mapping[str, Any], **options: Any) -> Any:
    layer = nnx.eval_shape(lambda: kind(*sizes, rngs=nnx.Rngs(0), **options))
    for name, tensor in arrays.items():
        setattr(layer, name, nnx.Param(jnp.array(tensor.detach().contiguous().numpy())))
    return layer


def linear(module: Any, transposed: bool = True) -> nnx.Linear:
    kernel = module.weight.T if transposed else module.weight
    return _layer(nnx.Linear, *kernel.shape, arrays={"kernel": kernel, "bias": module.bias})


def layer_norm(module: Any) -> nnx.LayerNorm:
    arrays = {"scale": module.weight, "bias": module.bias}
    return _layer(nnx.LayerNorm, len(module.weight), arrays=arrays, epsilon=module.eps)


def embed(module: Any) -> nnx.Embed:
    return _layer(nnx.Embed, *module.weight.shape, arrays={"embedding": module.weight})
