"""Fused kernels for neural networks. docs/nn.md describes them."""

from jax_ops.nn._gelu import gelu
from jax_ops.nn._norms import layer_norm, rms_norm
from jax_ops.nn._softmax import log_softmax, softmax, softmax_cross_entropy

__all__ = [
    "gelu",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "softmax",
    "softmax_cross_entropy",
]
