"""Differentiation of ops. Importing this gives the primitive its JVP and transpose rules."""

from jax_ops._core.derivatives import ladder as ladder
