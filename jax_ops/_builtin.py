"""Finds the op libraries that ship with the package."""

from pathlib import Path

from jax_ops import _bridge
from jax_ops._library import Library, load


def load_builtin(name: str) -> Library:
    """Loads what xla_ffi/kernels/<name> builds. An editable install keeps it beside the bridge."""
    return load(Path(_bridge.__file__).parent / "_kernels" / f"lib{name}.so")
