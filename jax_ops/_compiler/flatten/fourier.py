"""Short Fourier transforms, as products with small matrices."""

from math import isqrt

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._compiler import thresholds
from jax_ops._compiler.refusals import Unsupported
from jax_ops._compiler.tensor.flow import Shape


def _roots(rows: int, columns: int, size: int, sign: int, like: Array) -> Array:
    return jnp.asarray(
        np.exp(sign * 2j * np.pi * (np.outer(range(rows), range(columns)) % size) / size),
        like.dtype,
    )


def _along_last(z: Array, sign: int) -> Array:
    """A length of p * q is q transforms of length p, and then p of length q, as Cooley and Tukey
    showed."""
    size = z.shape[-1]
    p = max(n for n in range(1, isqrt(size) + 1) if size % n == 0)
    if p == 1 or size <= thresholds.SHORTEST_ROW:
        return z @ _roots(size, size, size, sign, z)
    columns = _along_last(z.reshape(*z.shape[:-1], p, size // p).swapaxes(-1, -2), sign).swapaxes(
        -1, -2
    )
    rows = _along_last(columns * _roots(p, size // p, size, sign, z), sign)
    return rows.swapaxes(-1, -2).reshape(z.shape)


def _along(z: Array, axes: range, sign: int) -> Array:
    for axis in axes:
        z = _along_last(z.swapaxes(axis, -1), sign).swapaxes(axis, -1)
    return z


def fft(x: Array, *, fft_type: lax.FftType, fft_lengths: Shape) -> Array:
    if not 0 < min(fft_lengths) <= max(fft_lengths) <= thresholds.LONGEST_FFT:
        raise Unsupported(
            f"a kernel has an fft only of up to {thresholds.LONGEST_FFT} points along each axis"
        )
    axes, last, count = range(-len(fft_lengths), 0), fft_lengths[-1], int(np.prod(fft_lengths))
    if fft_type == lax.FftType.FFT:
        return _along(x, axes, -1)
    if fft_type == lax.FftType.IFFT:
        return _along(x, axes, 1) / count
    if fft_type == lax.FftType.RFFT:
        return _along(
            _along_last(lax.complex(x, jnp.zeros_like(x)), -1)[..., : last // 2 + 1], axes[:-1], -1
        )
    half = _along(x, axes[:-1], 1)
    whole = jnp.concatenate([half, half[..., 1 : (last + 1) // 2][..., ::-1].conj()], -1)
    return _along_last(whole, 1).real / count
