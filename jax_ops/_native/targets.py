"""The custom-call targets under which XLA knows the bridge's handlers."""

import os

import jax

from jax_ops import _bridge
from jax_ops._base import _jax
from jax_ops._native.abi import PLATFORMS, Trait


def name(tiled: bool, in_graph: bool = False) -> str:
    """XLA reads both of these from a target, and not from a call, so each has its own targets."""
    return "jax_ops" + ("_tiled" if tiled else "") + ("_graph" if in_graph else "")


ALL = {
    name(tiled, in_graph): (tiled, in_graph)
    for tiled in (False, True)
    for in_graph in (False, True)
}

for _target, (_tiled, _in_graph) in ALL.items():
    if not _in_graph:
        jax.ffi.register_ffi_target(_target, _bridge.handlers(1), platform="cpu")
    jax.ffi.register_ffi_target(_target, _bridge.handlers(2, _in_graph), platform="CUDA")
    if _tiled:
        jax.ffi.register_ffi_target_as_batch_partitionable(_target)


def choose(kernel: _bridge.Kernel, tiled: bool) -> str:
    if PLATFORMS[kernel.platform] == "cpu":
        return name(tiled)
    setting = os.environ.get("JAX_OPS_CUDA_GRAPHS", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAX_OPS_CUDA_GRAPHS is {setting!r}, but must be 0, 1 or unset")
    target = name(tiled, setting == "1" and Trait.ONLY_LAUNCHES in Trait(kernel.traits))
    return f"{target}_simulated" if _jax.simulating_cuda.value else target
