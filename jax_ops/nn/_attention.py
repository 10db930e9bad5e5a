"""Attention that never holds its scores, with the signature of jax.nn's."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops._base import _dtypes, _jax
from jax_ops.nn import _attention_reference, _cudnn, _products

_NAME = "dot_product_attention"
_QKV = ("query", "key", "value")
# A window that hides nothing. Adding a position to it does not overflow int32.
_UNLIMITED = 2**30
# With no more multiplications than these in a head's scores, XLA is through before the kernel has
# set the head up.
_LEAST_WORK = 128


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    soft_cap: float | None = None,
    dropout_mask: ArrayLike | None = None,
    dropout_rate: float = 0.0,
) -> Any:
    """`jax.nn.dot_product_attention`, in memory that is linear in the length.

    `query` has shape (batch, length, heads, width), and `key` and `value` have (batch, key length,
    key heads, width). The batch axis may be left out. `bias` and `mask` broadcast to (batch, heads,
    length, key length). With `return_residual`, the result is a pair, whose second array has the
    log-sum-exp of each query's scores.

    Two things go beyond `jax.nn`. `soft_cap` turns each scaled product s into
    `soft_cap * tanh(s / soft_cap)`, before the bias. `dropout_mask` broadcasts as `mask` does: the
    weights become 0 where it is false, and the others are divided by `1 - dropout_rate`.

    With `implementation=None` a CPU runs a tiled kernel, and a CUDA GPU runs cuDNN where that
    applies. "xla" and "cudnn" go to `jax.nn` as they are.

    Example:
        q = k = v = jnp.ones((2, 128, 4, 16))
        out = jo.nn.dot_product_attention(q, k, v, is_causal=True)
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"{_NAME}: implementation is {implementation!r}, but must be None, 'xla' or 'cudnn'"
        )
    given = {
        "query": query,
        "key": key,
        "value": value,
        "bias": bias,
        "mask": mask,
        "dropout_mask": dropout_mask,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    arrays = {
        name: _products.as_array(_NAME, name, array)
        for name, array in given.items()
        if array is not None or name in _QKV
    }
    _check(arrays)
    window = _window(local_window_size)
    cap, boost = _cap(soft_cap), _boost(dropout_rate, dropout_mask is not None)
    if implementation and (cap or dropout_mask is not None):
        raise ValueError(
            f"{_NAME}: jax.nn has neither soft_cap nor dropout_mask. Leave implementation as None"
        )
    if implementation:
        attend = partial(jax.nn.dot_product_attention, implementation=implementation, scale=scale)
        return attend(
            **arrays, is_causal=is_causal, local_window_size=window, return_residual=return_residual
        )
    dtype = arrays["query"].dtype
    if scale is None:
        scale = 1 / math.sqrt(max(arrays["query"].shape[-1], 1))
    elif not isinstance(scale, numbers.Real):
        factor = _products.as_array(_NAME, "scale", scale)
        if factor.ndim:
            raise ValueError(f"{_NAME}: scale has shape {factor.shape}, but must be one number")
        if isinstance(factor, jax.core.Tracer):
            # The queries take it instead, which a half type would round far more than a score.
            arrays |= {name: arrays[name].astype(_dtypes.compute(dtype)) for name in _QKV}
            arrays["query"] *= factor.astype(_dtypes.compute(dtype))
            scale = 1
    before, after = window or (_UNLIMITED, _UNLIMITED)
    after = min(after, 0) if is_causal else after
    return _attend(arrays, float(scale), before, after, cap, boost, dtype, bool(return_residual))


@jax.jit(static_argnums=(1, 2, 3, 4, 5, 6, 7), inline=True)
def _attend(
    arrays: dict[str, Array],
    scale: float,
    before: int,
    after: int,
    cap: float,
    boost: float,
    dtype: jnp.dtype,
    return_residual: bool,
) -> Array | tuple[Array, Array]:
    query = arrays["query"]
    q, k, v = (arrays[name].reshape(_padded(arrays[name].shape)) for name in _QKV)
    heads = k.shape[2], q.shape[2] // k.shape[2]
    q = q.reshape(*q.shape[:2], *heads, q.shape[3])

    def own_or_shared(name: str, dtype: jax.typing.DTypeLike) -> tuple[Array | None, Array | None]:
        if name not in arrays:
            return None, None
        batch, count, *rest = _padded(arrays[name].shape)
        grid = arrays[name].astype(dtype)
        if count == 1:
            return None, grid.reshape(batch, *rest)
        return grid.reshape(batch, *heads, *rest), None

    others: tuple[Array | None, ...] = (
        *own_or_shared("bias", _dtypes.compute(q.dtype)),
        *own_or_shared("mask", bool),
        arrays.get("query_seq_lengths"),
        arrays.get("key_value_seq_lengths"),
    )
    # Sizes are symbolic under jax.export.
    are_known = all(isinstance(size, int) and size > 0 for size in q.shape + k.shape)
    is_tiny = are_known and q.shape[1] * k.shape[1] * q.shape[4] <= _LEAST_WORK
    name, plus = "attention", {}
    if cap or "dropout_mask" in arrays:
        name, plus = "attention_plus", {"cap": cap, "boost": boost}
        others += own_or_shared("dropout_mask", bool)
    reference: Callable[..., tuple[Array, Array]] = _attention_reference.attend
    attend = reference if is_tiny else _products.ops()[name]

    def anywhere(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        out, normalizer = attend(q, k, v, *others, scale=scale, before=before, after=after, **plus)
        return out, _attention_reference.log_sum_exp(normalizer).astype(q.dtype)

    is_plain = are_known and not is_tiny and not plus and arrays.keys() == set(_QKV)
    if is_plain and _cudnn.takes(q, k, before, after) and _has_flash_gpu():
        flash = partial(_cudnn.attend, scale=scale, before=before, after=after)
        out, residual = jax.lax.platform_dependent(q, k, v, cuda=flash, default=anywhere)
    else:
        out, residual = anywhere(q, k, v)
    out = out.reshape(query.shape).astype(dtype)
    if any(jax.typeof(query).sharding.spec):
        out = _products.sharded_as(out, query)
    return (out, residual.reshape(query.shape[:-1]).astype(dtype)) if return_residual else out


def _cap(cap: float | None) -> float:
    if cap is not None and not (isinstance(cap, numbers.Real) and 1e-30 < cap < 1e30):
        raise ValueError(f"{_NAME}: soft_cap is {cap!r}, but must be a positive number, or None")
    return float(cap or 0)


def _boost(rate: float, has_mask: bool) -> float:
    """What dropout multiplies the weights that it keeps by."""
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise ValueError(f"{_NAME}: dropout_rate is {rate!r}, but must be a number in [0, 1)")
    if rate and not has_mask:
        raise ValueError(
            f"{_NAME}: dropout_rate needs a dropout_mask. Draw one with "
            "jax.random.bernoulli(key, 1 - dropout_rate, (batch, heads, length, key length))"
        )
    return 1 / (1 - float(rate))


def _window(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(
            f"{_NAME}: local_window_size is {size!r}, but must be an int or a pair of ints"
        )
    left, right = (max(-_UNLIMITED, min(int(side), _UNLIMITED)) for side in sides)
    return left, right


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def _check(arrays: dict[str, Array]) -> None:
    query, key, value = arrays["query"], arrays["key"], arrays["value"]
    if not query.dtype == key.dtype == value.dtype or query.dtype not in _dtypes.FLOATS:
        raise TypeError(
            f"{_NAME}: query is {query.dtype}, key is {key.dtype} and value is {value.dtype}. "
            "Convert them with .astype to one float dtype"
        )
    q, k = _padded(query.shape), _padded(key.shape)
    if len(q) > 4 or len(k) > 4 or k != _padded(value.shape) or (q[0], q[3]) != (k[0], k[3]):
        raise ValueError(
            f"{_NAME}: query has shape {query.shape}, key {key.shape} and value {value.shape}, but "
            "query must be (batch, length, heads, width), and key and value both (batch, key "
            "length, key heads, width). For more batch axes, use jax.vmap"
        )
    if k[2] == 0 or q[2] % k[2]:
        raise ValueError(
            f"{_NAME}: query has {q[2]} heads, which must be a multiple of key's {k[2]}"
        )
    scores = q[0], q[2], q[1], k[1]
    for name in ("bias", "mask", "dropout_mask"):
        shape = _padded(arrays[name].shape) if name in arrays else scores
        if len(shape) > 4 or any(size not in (1, due) for size, due in zip(shape, scores)):
            raise ValueError(
                f"{_NAME}: {name} has shape {arrays[name].shape}, but must broadcast to "
                f"(batch, heads, length, key length) = {scores}"
            )
    if "mask" in arrays and arrays["mask"].dtype != bool:
        raise TypeError(
            f"{_NAME}: mask is {arrays['mask'].dtype}, but must be bool. "
            "Pass an additive one as bias"
        )
    if "dropout_mask" in arrays and arrays["dropout_mask"].dtype != bool:
        raise TypeError(
            f"{_NAME}: dropout_mask is {arrays['dropout_mask'].dtype}, but must be bool, and true "
            "for the weights to keep"
        )
    if "bias" in arrays and jnp.iscomplexobj(arrays["bias"]):
        raise TypeError(f"{_NAME}: bias is {arrays['bias'].dtype}, but must be real")
    for name in ("query_seq_lengths", "key_value_seq_lengths"):
        if name in arrays and (arrays[name].shape, arrays[name].dtype) != (q[:1], jnp.int32):
            raise ValueError(
                f"{_NAME}: {name} is {arrays[name].dtype} of shape {arrays[name].shape}, but must "
                f"be int32 of shape {q[:1]}, with a length for each sequence"
            )


def _has_flash_gpu() -> bool:
    return _jax.has_cuda_device() and float(jax.devices("cuda")[0].compute_capability) >= 8
