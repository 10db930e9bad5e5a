"""The primitives of jax.random, by way of JAX's own generators, so that the bits are the same."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._base import _jax
from jax_ops._compiler.flatten.compounds import over_leading
from jax_ops._compiler.tensor.flow import Shape

_FEATURE = "Compiling jax.random.gamma or poisson"
_gamma = _jax.private(
    [f"jax._src.random.core._gamma_impl{end}" for end in ("_local", "")], _FEATURE
)
_poisson = _jax.private("jax._src.random.core._poisson_impl_local", _FEATURE)


def _each_key(method: str, keys: Array, arrays: Sequence[Array], *options: object) -> Any:
    """Applies a function of the keys' generator to the data of each."""
    function = getattr(keys.dtype._impl, method)  # type: ignore[attr-defined]
    apply = over_leading(lambda key, *items: function(key, *items, *options), keys.ndim)
    return apply(jax.random.key_data(keys), *arrays)


def _as_keys(data: Array, like: Array) -> Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))


def fold_in(keys: Array, data: Array) -> Array:
    keys, data = jnp.broadcast_arrays(keys, data)
    return _as_keys(_each_key("fold_in", keys, [data]), keys)


def seed(seeds: Array, *, impl: Any) -> Array:
    return jax.random.wrap_key_data(over_leading(impl.seed, seeds.ndim)(seeds), impl=impl)


def split(keys: Array, *, shape: Shape, **_: object) -> Array:
    return _as_keys(_each_key("split", keys, [], shape), keys)


def raw_bits(keys: Array, *, shape: Shape) -> Array:
    return _each_key("raw_bits", keys, [], shape)


def gamma(key: Array, a: Array, *, log_space: bool, **_: object) -> Array:
    return _gamma(key, a, log_space=log_space)


def poisson(key: Array, rate: Array, *, dtype: np.dtype, **_: object) -> Array:
    return _poisson(key, rate, dtype=dtype)


def bits(keys: Array, *, bit_width: int, shape: Shape, **_: object) -> Array:
    return _each_key("random_bits", keys, [], bit_width, shape)


def counters(*, shape: Shape, **_: object) -> list[Array]:
    """The high and low words of each element's place. An item has fewer than 2**32."""
    return [jnp.zeros(shape, np.uint32), lax.iota(np.uint32, prod(shape)).reshape(shape)]
