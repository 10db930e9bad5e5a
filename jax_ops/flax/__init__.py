"""Flax's layers on the kernels of jax_ops.nn. docs/nn.md describes them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if find_spec("flax") is None:
    raise ImportError('jax_ops.flax needs Flax. Install it with: pip install "jax-ops[flax]"')

from jax_ops.flax import linen
from jax_ops.flax._attention import attention_fn

if TYPE_CHECKING:
    from jax_ops.flax import nnx

__all__ = ["attention_fn", "linen", "nnx"]


def __getattr__(name: str) -> ModuleType:
    # flax.nnx reads private names of JAX. Where a new JAX breaks it, Linen still works.
    if name == "nnx":
        return import_module(f"{__name__}.nnx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
