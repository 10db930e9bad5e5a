"""Finds the op libraries that ship with the package."""

from contextlib import suppress

from jax_ops._base.errors import LoadError
from jax_ops._native.library import BUILTIN_FOLDER, Library, load

NAMES = ("products", "rows", "sparse")


def load_builtin(name: str) -> Library:
    """Loads what xla_ffi/kernels/<name> builds."""
    return load(BUILTIN_FOLDER / f"lib{name}.so")


def open_all() -> None:
    """Lets exported programs find the built-in ops, whose libraries no user can name."""
    for name in NAMES:
        # A library's first use reports the fault, and the rest of the package works without it.
        with suppress(LoadError, OSError, ValueError):
            load_builtin(name)
