"""The ops `attention` and `attention_plus` in plain JAX. It holds every score."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._base import _dtypes

# The score that jax.nn gives a key that its query does not see.
_HIDDEN = -0.7 * float(jnp.finfo(jnp.float32).max)


def attend(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    shared_bias: Array | None = None,
    mask: Array | None = None,
    shared_mask: Array | None = None,
    q_length: Array | None = None,
    kv_length: Array | None = None,
    keep: Array | None = None,
    shared_keep: Array | None = None,
    *,
    scale: float,
    before: int,
    after: int,
    cap: float = 0,
    boost: float = 1,
) -> tuple[Array, Array]:
    """The result, and each query's largest score and sum of weights. Leading axes broadcast."""
    wide = _dtypes.compute(q.dtype)
    scores = jnp.einsum("...thgd,...shd->...hgts", q, k, preferred_element_type=wide) * scale
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    if bias is not None:
        scores += bias
    if shared_bias is not None:
        scores += shared_bias[..., None, None, :, :]
    grid = (1,) * (scores.ndim - 2) + scores.shape[-2:]
    position, key = (jax.lax.broadcasted_iota(jnp.int32, grid, len(grid) - n) for n in (2, 1))
    seen = (position - key <= before) & (key - position <= after)
    if mask is not None:
        seen &= mask
    if shared_mask is not None:
        seen &= shared_mask[..., None, None, :, :]
    for index, length in ((position, q_length), (key, kv_length)):
        if length is not None:
            seen &= index < length[..., None, None, None, None]
    scores = jnp.where(seen, scores, _HIDDEN)

    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    is_void = top == -jnp.inf
    weights = jnp.exp(jnp.where(is_void, 0, scores - top))
    total = weights.sum(-1, keepdims=True)
    weights /= total
    if shared_keep is not None:
        keep = shared_keep[..., None, None, :, :]
    if keep is not None:
        weights *= keep.astype(wide) * boost
    out = jnp.einsum("...hgts,...shd->...thgd", weights.astype(v.dtype), v)
    if q_length is not None:
        is_real = position < q_length[..., None, None, None, None]
        out = jnp.where(jnp.moveaxis(is_real.any(-1, keepdims=True), -2, -4), out, 0)
    normalizer = jnp.concatenate([top, jnp.where(is_void, 0, total)], -1)
    return out, jax.lax.stop_gradient(jnp.moveaxis(normalizer, -2, -4))


def log_sum_exp(normalizer: Array) -> Array:
    top, total = jnp.unstack(jax.lax.stop_gradient(normalizer), axis=-1)
    return top + jnp.log(total)
