"""Compiles C++ and CUDA sources into cached shared libraries. Nothing here imports JAX."""

from jax_ops._build.builder import build
from jax_ops._build.capacity import REGISTERS, CpuSizes, Registers, cpu_sizes, usable_cores
from jax_ops._build.cpu import best_variant, cpu_features
from jax_ops._build.cuda import find_nvcc
from jax_ops._build.folders import cache_dir, cmake_dir, include_dir, recall, remember, stage
from jax_ops._build.notices import progress
from jax_ops._build.process import BuildTimeoutError, NoCompilerError, SourceError

__all__ = [
    "REGISTERS",
    "BuildTimeoutError",
    "CpuSizes",
    "NoCompilerError",
    "Registers",
    "SourceError",
    "best_variant",
    "build",
    "cache_dir",
    "cmake_dir",
    "cpu_features",
    "cpu_sizes",
    "find_nvcc",
    "include_dir",
    "progress",
    "recall",
    "remember",
    "stage",
    "usable_cores",
]
