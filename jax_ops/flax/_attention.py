"""Attention for the `attention_fn` of Flax's layers, NNX and Linen alike."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import PrecisionLike
from jax.typing import DTypeLike

from jax_ops import nn
from jax_ops.flax import _options

if TYPE_CHECKING:
    from flax import nnx


# Linen passes only the options that it finds in the signature, so each is spelled out.
def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: "linen.Module | nnx.Module | None" = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """Flax's `dot_product_attention` on `jax_ops.nn.dot_product_attention`.

    Dropout draws the bits that Flax does.

    Sown weights, a precision or einsums of your own, values of another width than the
    keys, and a mask or bias with a larger batch than the queries run Flax's own code, which holds
    the whole score matrix.

    Example:
        layer = flax.linen.MultiHeadAttention(num_heads=4, attention_fn=jo.flax.attention_fn)
    """
    has_einsums = qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None
    rate = 0.0 if deterministic else dropout_rate
    if (
        (rate == 0 or (0 < rate < 1 and dropout_rng is not None))
        and module is None
        and precision is None
        and not has_einsums
        and key.shape == value.shape
        and query.shape[:-3] == key.shape[:-3]
        and all(_fits(x, query.shape[:-3]) for x in (bias, mask))
        and _options.are_floats(query, key, value, dtype)
    ):
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        query, key, value = (x.astype(dtype) for x in (query, key, value))
        keep = None
        if rate and dropout_rng is not None:
            lead = (*query.shape[:-3], query.shape[-2])
            shape = (
                *((1,) * len(lead) if broadcast_dropout else lead),
                query.shape[-3],
                key.shape[-3],
            )
            keep = jax.random.bernoulli(dropout_rng, 1.0 - rate, shape)
        mask = None if mask is None else mask != 0
        out = _fused(query, key, value, bias, mask, keep, rate, is_causal)
        return out.astype(jnp.promote_types(dtype, jnp.float32)) if force_fp32_for_softmax else out

    if is_causal:
        earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = earlier if mask is None else jnp.logical_and(mask, earlier)
    dropout = broadcast_dropout, dropout_rng, dropout_rate, deterministic
    args = query, key, value, bias, mask, *dropout, dtype, precision
    # Only NNX's function groups heads, and only Linen's takes the options below.
    if not isinstance(module, linen.Module | None) or query.shape[-2] != key.shape[-2]:
        from flax import nnx

        return nnx.dot_product_attention(*args, cast("nnx.Module | None", module))
    return linen.dot_product_attention(
        *args,
        module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )


def _fits(grid: jax.Array | None, batch: tuple[int, ...]) -> bool:
    """Whether a mask or a bias, or None, broadcasts to this batch without enlarging it."""
    own = () if grid is None else jnp.shape(grid)[:-3]
    return len(own) <= len(batch) and all(n in (1, due) for n, due in zip(own[::-1], batch[::-1]))


def _fused(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    keep: jax.Array | None,
    rate: float,
    is_causal: bool,
) -> jax.Array:
    batch = query.shape[:-3]

    def with_one_batch_axis(x: jax.Array) -> jax.Array:
        if len(batch) < 2 or jnp.ndim(x) <= 3:
            return x
        if math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, batch + x.shape[-3:])
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    *arrays, keep = jax.tree.map(with_one_batch_axis, (query, key, value, bias, mask, keep))
    out = nn.dot_product_attention(
        *arrays, is_causal=is_causal, dropout_mask=keep, dropout_rate=rate
    )
    return out.reshape(query.shape)
