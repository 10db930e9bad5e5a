"""Attention that never holds its scores, with the signature of jax.nn's."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._base import _dtypes, _jax
from jax_ops.nn import _products

_NAME = "dot_product_attention"
_QKV = ("query", "key", "value")
_OPTIONS = ("scale", "is_causal", "local_window_size", "return_residual")
# A window that hides nothing. Adding a position to it does not overflow int32.
_UNLIMITED = 2**30
# With no more multiplications than these in a head's scores, XLA is through before the kernel has
# set the head up.
_LEAST_WORK = 128
# The log-sum-exp that jax.nn gives a query that sees no key.
_MASKED = -0.7 * float(jnp.finfo(jnp.float32).max)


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
) -> Any:
    """`jax.nn.dot_product_attention`, in memory that is linear in the length.

    `query` has shape (batch, length, heads, width), and `key` and `value` have (batch, key length,
    key heads, width). The batch axis may be left out. `bias` and `mask` broadcast to (batch, heads,
    length, key length). A query that sees no key gets the mean of all values.

    With `implementation=None` a CPU runs a tiled kernel, and a CUDA GPU runs cuDNN where that
    applies. "xla" and "cudnn" go to `jax.nn` as they are.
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
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    arrays = {
        name: _products.as_array(_NAME, name, array)
        for name, array in given.items()
        if array is not None or name in _QKV
    }
    _check(arrays)
    options: dict[str, Any] = {
        "is_causal": bool(is_causal),
        "local_window_size": _window(local_window_size),
        "return_residual": bool(return_residual),
    }
    if implementation:
        return _jax_attention(arrays, scale=scale, implementation=implementation, **options)
    if scale is None:
        scale = 1 / math.sqrt(max(arrays["query"].shape[-1], 1))
    elif not isinstance(scale, numbers.Real):
        factor = _products.as_array(_NAME, "scale", scale)
        if factor.ndim:
            raise ValueError(f"{_NAME}: scale has shape {factor.shape}, but must be one number")
        if isinstance(factor, jax.core.Tracer):
            return _with_traced_scale(arrays, factor, **options)
    options["scale"] = float(scale)
    default = _faster_way(arrays)
    if not _suits_cudnn(arrays, options):
        return default(arrays, **options)
    return jax.lax.platform_dependent(
        arrays,
        cuda=partial(_jax_attention, implementation="cudnn", **options),
        default=partial(default, **options),
    )


def _with_traced_scale(arrays: dict[str, jax.Array], scale: jax.Array, **options: Any) -> Any:
    """Scales the queries instead, which a half type would round far more than it does a score."""
    dtype = arrays["query"].dtype
    wide: Any = {name: arrays[name].astype(_dtypes.compute(dtype)) for name in _QKV}
    wide["query"] *= scale.astype(_dtypes.compute(dtype))
    results = dot_product_attention(**arrays | wide, scale=1.0, **options)
    return jax.tree.map(lambda y: y.astype(dtype), results)


def _faster_way(arrays: dict[str, jax.Array]) -> Callable[..., Any]:
    query, key = _padded(arrays["query"].shape), _padded(arrays["key"].shape)
    # On a CPU jax.nn's attention fails in float16, and rounds float64 to float32.
    if arrays["query"].dtype not in (jnp.float32, jnp.bfloat16) or not _are_known(*query, *key):
        return _tiled
    (_, length, _, width), key_length = query, key[1]
    if length * key_length * width <= _LEAST_WORK:
        return _plain
    return _tiled_unless_differentiated if length <= 2 or length * key_length <= 36 else _tiled


def _are_known(*sizes: Any) -> bool:
    """Whether none is 0, or symbolic as under jax.export."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


@partial(jax.jit, static_argnames=_OPTIONS, inline=True)
def _plain(arrays: dict[str, jax.Array], **options: Any) -> Any:
    if "bias" in arrays:
        # As in the kernel, a bias of -inf hides its key.
        bias = arrays["bias"].astype(jnp.float32)
        is_finite, mask = jnp.broadcast_arrays(bias != -jnp.inf, arrays.get("mask", True))
        arrays = arrays | {"bias": bias, "mask": is_finite & mask}
    return _jax_attention(arrays, **options)


@partial(jax.jit, static_argnames=_OPTIONS, inline=True)
def _tiled_unless_differentiated(arrays: dict[str, jax.Array], **options: Any) -> Any:
    """Few queries leave the backward kernel's tiles empty, and have few scores to keep."""
    attend = jax.custom_jvp(lambda arrays: _tiled(arrays, **options))
    attend.defjvp(partial(jax.jvp, partial(_plain, **options)))
    return attend(arrays)


def _jax_attention(arrays: dict[str, Any], **options: Any) -> Any:
    return jax.nn.dot_product_attention(**arrays, **options)


def _window(size: Any) -> tuple[int, int] | None:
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


def _check(arrays: dict[str, jax.Array]) -> None:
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
    for name in ("bias", "mask"):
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
    if "bias" in arrays and jnp.iscomplexobj(arrays["bias"]):
        raise TypeError(f"{_NAME}: bias is {arrays['bias'].dtype}, but must be real")
    for name in ("query_seq_lengths", "key_value_seq_lengths"):
        if name in arrays and (arrays[name].shape, arrays[name].dtype) != (q[:1], jnp.int32):
            raise ValueError(
                f"{_NAME}: {name} is {arrays[name].dtype} of shape {arrays[name].shape}, but must "
                f"be int32 of shape {q[:1]}, with a length for each sequence"
            )


def _suits_cudnn(arrays: dict[str, jax.Array], options: dict[str, Any]) -> bool:
    """Whether cuDNN takes the call and every query sees a key: it treats the others differently."""
    query, key = arrays["query"], arrays["key"]
    window = options["local_window_size"]
    return (
        arrays.keys() == set(_QKV)
        and query.dtype in (jnp.float16, jnp.bfloat16)
        and _are_known(*query.shape, *key.shape)
        and query.shape[-1] in range(8, 129, 8)
        and (not options["is_causal"] or _padded(query.shape)[1] == _padded(key.shape)[1])
        and (
            window is None or (options["is_causal"] and 0 <= min(window) <= window[0] < _UNLIMITED)
        )
        and _has_flash_gpu()
    )


def _has_flash_gpu() -> bool:
    # JAX asks the GPU and cuDNN for their versions as it traces, so they must be present.
    return (
        _jax.has_cuda_device()
        and jax.default_backend() == "gpu"
        and float(jax.local_devices()[0].compute_capability) >= 8
    )


@partial(jax.jit, static_argnames=_OPTIONS, inline=True)
def _tiled(
    arrays: dict[str, jax.Array],
    *,
    scale: float,
    is_causal: bool,
    local_window_size: tuple[int, int] | None,
    return_residual: bool,
) -> Any:
    query = arrays["query"]
    q, k, v = (arrays[name].reshape(_padded(arrays[name].shape)) for name in _QKV)
    heads = k.shape[2], q.shape[2] // k.shape[2]

    def own_or_shared(name: str, dtype: Any) -> tuple[jax.Array | None, jax.Array | None]:
        if name not in arrays:
            return None, None
        batch, count, *rest = _padded(arrays[name].shape)
        grid = arrays[name].astype(dtype)
        if count == 1:
            return None, grid.reshape(batch, *rest)
        return grid.reshape(batch, *heads, *rest), None

    before, after = local_window_size or (_UNLIMITED, _UNLIMITED)
    out, normalizer = _products.ops().attention(
        q.reshape(*q.shape[:2], *heads, q.shape[3]),
        k,
        v,
        *own_or_shared("bias", _dtypes.compute(q.dtype)),
        *own_or_shared("mask", bool),
        arrays.get("query_seq_lengths"),
        arrays.get("key_value_seq_lengths"),
        scale=scale,
        before=before,
        after=min(after, 0) if is_causal else after,
    )
    out = out.reshape(query.shape)
    if not return_residual:
        return out
    top, total = jnp.unstack(jax.lax.stop_gradient(normalizer), axis=-1)
    residual = jnp.where(total == 0, _MASKED, top + jnp.log(total))
    return out, residual.astype(query.dtype).reshape(query.shape[:-1])
