"""Checks that an op keeps the promises of its schema."""

from jax_ops.testing._opcheck import OpCheckError, Report, opcheck

__all__ = ["OpCheckError", "Report", "opcheck"]
