"""Ops whose source is a Python string, compiled when they are defined."""

from jax_ops._frontends.strings.body import elementwise
from jax_ops._frontends.strings.function import cuda_kernel

__all__ = ["cuda_kernel", "elementwise"]
