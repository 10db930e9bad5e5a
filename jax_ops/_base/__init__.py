"""Errors, dtypes, and all that is private to JAX or differs by its version."""
