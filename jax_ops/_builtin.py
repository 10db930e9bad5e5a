"""Finds the op libraries that ship with the package."""

from jax_ops._library import BUILTIN_FOLDER, Library, load


def load_builtin(name: str) -> Library:
    """Loads what xla_ffi/kernels/<name> builds."""
    return load(BUILTIN_FOLDER / f"lib{name}.so")
