"""Flax's layers on the kernels of jax_ops.nn. docs/nn.md describes them."""

from importlib.util import find_spec

if find_spec("flax") is None:
    raise ImportError('jax_ops.flax needs Flax. Install it with: pip install "jax-ops[flax]"')

from jax_ops.flax import linen, nnx
from jax_ops.flax._attention import attention_fn

__all__ = ["attention_fn", "linen", "nnx"]
