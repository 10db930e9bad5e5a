"""Ops whose kernel is a Python function on NumPy arrays."""

from jax_ops._frontends.python.decorator import op

__all__ = ["op"]
