"""Ops whose kernel is a Python function on NumPy arrays."""

from jax_ops._python.decorator import op

__all__ = ["op"]
