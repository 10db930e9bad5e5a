"""What the NNX and the Linen layers share: which of Flax's options the kernels serve."""

import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from flax.typing import Axes
from jax.typing import DTypeLike

from jax_ops import nn
from jax_ops._base import _dtypes

_ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": nn.gelu,
    "gelu_exact": partial(nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


class Norm(Protocol):
    epsilon: float
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    reduction_axes: Axes
    feature_axes: Axes
    axis_name: str | None


def activation(name: str | None) -> Callable[[jax.Array], jax.Array]:
    if not isinstance(name, str | None) or name not in _ACTIVATIONS:
        raise ValueError(f"activation is {name!r}, but must be one of {list(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def are_floats(*arrays: jax.Array | DTypeLike | None) -> bool:
    """Takes arrays and dtypes, and passes over None."""
    return all(jnp.result_type(x) in _dtypes.FLOATS for x in arrays if x is not None)


def is_row_norm(layer: Norm, x: jax.Array, mask: jax.Array | None) -> bool:
    """Whether a norm layer's statistics and weights both lie along the last axis alone."""

    def is_last(axes: Axes) -> bool:
        return (list(axes) if isinstance(axes, Iterable) else [axes]) in ([-1], [jnp.ndim(x) - 1])

    return (
        mask is None
        and layer.axis_name is None
        and isinstance(layer.epsilon, numbers.Real)
        and is_last(layer.reduction_axes)
        and is_last(layer.feature_axes)
        and are_floats(x, layer.dtype, layer.param_dtype)
    )


def normalise(
    norm: Callable[..., jax.Array], layer: Norm, x: jax.Array, *weights: jax.Array | None
) -> jax.Array:
    """Returns the dtype that Flax does, and rounds only to that."""
    given = [w for w in weights if w is not None]
    dtype = jnp.result_type(x, *given) if layer.dtype is None else layer.dtype
    wide = jnp.asarray(x, jnp.promote_types(jnp.result_type(x), dtype))
    return norm(wide, *weights, eps=layer.epsilon).astype(dtype)
