"""Compiles C++ and CUDA sources into cached shared libraries. Nothing here imports JAX."""

from jax_ops._build.builder import build
from jax_ops._build.cpu import best_variant, cpu_features
from jax_ops._build.cuda import find_nvcc
from jax_ops._build.folders import cache_dir, cmake_dir, include_dir, stage
from jax_ops._build.process import BuildTimeoutError, NoCompilerError

__all__ = [
    "BuildTimeoutError",
    "NoCompilerError",
    "best_variant",
    "build",
    "cache_dir",
    "cmake_dir",
    "cpu_features",
    "find_nvcc",
    "include_dir",
    "stage",
]
