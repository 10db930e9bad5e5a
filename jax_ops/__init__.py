"""Declare a C++ or CUDA kernel once, and get a real JAX primitive."""

import importlib
from types import ModuleType

from jax_ops import graph, nn, sparse, testing
from jax_ops._base.errors import BuildError, LoadError, SchemaError
from jax_ops._build import cmake_dir, include_dir
from jax_ops._core.op import Op
from jax_ops._frontends import renamed as _renamed
from jax_ops._frontends.export import export
from jax_ops._frontends.ffi import from_ffi
from jax_ops._frontends.files import load, load_inline
from jax_ops._frontends.python import op
from jax_ops._frontends.strings import cuda_kernel, elementwise
from jax_ops._native.library import Library
from jax_ops.graph import optimize_for
from jax_ops.graph._default import DEFAULT as _DEFAULT

__all__ = [
    "BuildError",
    "Library",
    "LoadError",
    "Op",
    "SchemaError",
    "cmake_dir",
    "cuda_kernel",
    "elementwise",
    "export",
    "from_ffi",
    "graph",
    "include_dir",
    "load",
    "load_inline",
    "nn",
    "op",
    "optimize_for",
    "sparse",
    "testing",
]

graph.register_backend(_DEFAULT)

# Pickles name these by their public paths, and those of the first release by private ones.
for _function in (cuda_kernel, elementwise, export, from_ffi, load, load_inline, op):
    _function.__module__ = __name__
sparse.overloaded.__module__ = sparse.__name__
_renamed.install()


def __getattr__(name: str) -> ModuleType:
    # Flax is optional, and slow to import.
    if name == "flax":
        return importlib.import_module("jax_ops.flax")
    raise AttributeError(f"module 'jax_ops' has no attribute {name!r}")
