"""Compile JAX functions, C++ and CUDA into fast kernels that are real JAX primitives."""

import importlib
import sys
from types import FunctionType, ModuleType

from jax_ops import _installed, graph, nn, sparse, testing  # noqa: F401
from jax_ops._base.errors import BuildError, LoadError, SchemaError
from jax_ops._build import cmake_dir, include_dir
from jax_ops._core.op import Op
from jax_ops._frontends import renamed as _renamed
from jax_ops._frontends.export import export
from jax_ops._frontends.ffi import from_ffi
from jax_ops._frontends.files import load, load_inline
from jax_ops._frontends.kernel import kernel
from jax_ops._frontends.python import op
from jax_ops._frontends.strings import cuda_kernel, elementwise
from jax_ops._native.library import Library
from jax_ops.graph import optimize_for
from jax_ops.graph._default import DEFAULT as _DEFAULT
from jax_ops.graph._with_kernels import WithKernels as _WithKernels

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
    "kernel",
    "load",
    "load_inline",
    "nn",
    "op",
    "optimize_for",
    "sparse",
    "testing",
]

graph.register_backend(_WithKernels(_DEFAULT))

# Pickles name functions by their public paths. Those of the first release have private ones.
for _module in (nn, sparse, graph, testing, sys.modules[__name__]):
    for _value in map(vars(_module).get, _module.__all__):
        if isinstance(_value, FunctionType):
            _value.__module__ = _module.__name__
_renamed.install()


def __getattr__(name: str) -> ModuleType:
    # Flax is optional, and slow to import.
    if name == "flax":
        return importlib.import_module("jax_ops.flax")
    raise AttributeError(f"module 'jax_ops' has no attribute {name!r}")
