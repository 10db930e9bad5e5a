"""Declare a C++ or CUDA kernel once, and get a real JAX primitive."""

from jax_ops._build import cmake_dir, include_dir
from jax_ops._errors import BuildError, LoadError, SchemaError
from jax_ops._library import Library, load, load_inline
from jax_ops._op import Op

__all__ = [
    "BuildError",
    "Library",
    "LoadError",
    "Op",
    "SchemaError",
    "cmake_dir",
    "include_dir",
    "load",
    "load_inline",
]
