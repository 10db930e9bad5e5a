"""Tells the compiler what the machine has, and whether anything can be built for it."""

import os
from dataclasses import replace

import jax

from jax_ops import _build, _compiler
from jax_ops._base import _jax
from jax_ops._build import nvrtc
from jax_ops._build.host import find_compiler
from jax_ops._compiler import Target, Unsupported
from jax_ops._native import library

# The names of the kernels that this process has built, and not loaded from a library.
built: set[str] = set()


def default_platform() -> str:
    return "cuda" if _jax.simulating_cuda.value or jax.default_backend() != "cpu" else "cpu"


def target_of(platform: str, registers: _build.Registers | None = None) -> Target:
    """`registers` are those of another CPU than this."""
    target = _compiler.GPU
    if platform == "cpu":
        sizes = _build.cpu_sizes()
        width, count = registers or sizes.registers
        target = _compiler.cpu(width, count, _build.usable_cores(), (sizes.l1, sizes.l2, sizes.l3))
    size = os.environ.get("JAX_OPS_KERNEL_SIZE") or str(target.largest_kernel)
    if not size.isdecimal():
        raise ValueError(
            f"JAX_OPS_KERNEL_SIZE is {size!r}. Set it to a number of statements, or unset it"
        )
    return replace(target, largest_kernel=int(size))


def require_compiler(platform: str) -> None:
    """Raises Unsupported if no kernel can be had."""
    if platform != "cpu":
        if reason := nvrtc.obstacle():
            raise Unsupported(reason)
    elif not library.GENERATED.keys() - built:
        try:
            find_compiler()
        except _build.NoCompilerError as error:
            raise Unsupported(str(error)) from None
