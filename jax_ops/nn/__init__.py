"""Fused kernels for neural networks. docs/nn.md describes them."""

from jax_ops.nn._attention import dot_product_attention
from jax_ops.nn._gelu import gelu
from jax_ops.nn._int8 import Int8Weight
from jax_ops.nn._linear import linear, pack_weight
from jax_ops.nn._linear_cross_entropy import linear_cross_entropy
from jax_ops.nn._norms import layer_norm, rms_norm
from jax_ops.nn._softmax import log_softmax, softmax, softmax_cross_entropy

__all__ = [
    "Int8Weight",
    "dot_product_attention",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "pack_weight",
    "rms_norm",
    "softmax",
    "softmax_cross_entropy",
]
