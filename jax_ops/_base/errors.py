"""The exceptions that jax_ops adds to Python's own."""


class BuildError(RuntimeError):
    """Sources could not be compiled or linked. The message holds the compiler's own words."""

    __module__ = "jax_ops"


class LoadError(RuntimeError):
    """A shared library could not be opened as an op library."""

    __module__ = "jax_ops"


class SchemaError(ValueError):
    """A schema is malformed, or disagrees with its kernels or rules."""

    __module__ = "jax_ops"
