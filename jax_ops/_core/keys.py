"""PRNG keys as kernels take them, and the kernels' generator in JAX code.

A key is two uint32 words, and an item's place in the random stream is its row-major index over the
leading axes that are not mapped. A call that has been split among devices cannot tell that from its
own shape. Its key has more words, the low and high half of an offset, and varies along the
leading axes; the place is then the offset plus the coordinate on the last axis that is not mapped.
"""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.call import Call, Shape
from jax_ops._schema import Schema

Wide = tuple[jax.Array, jax.Array]  # The low and the high 32 bits.
# The last word is unused. It keeps the key of a shard apart from a raw rbg key, which has four.
_SHARD_WORDS = 5


def words(schema: Schema, label: str, key: jax.Array) -> jax.Array:
    """The key's data, of shape (..., 2), or longer for a shard's."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.dtype != np.uint32 or key.shape[-1:] not in ((2,), (4,), (_SHARD_WORDS,)):
            problem = f"{label} is {key.dtype}{list(key.shape)}, but must come from jax.random.key"
            raise TypeError(schema.explain(f"{problem} or jax.random.PRNGKey"))
        data = key
    else:
        data = jax.random.key_data(key)
    if data.shape[-1] in (2, _SHARD_WORDS):
        return data
    # Threefry hashes a longer key down to two words.
    short = jax.random.wrap_key_data(data[..., :2], impl="threefry2x32")
    for k in range(2, data.shape[-1]):
        short = jnp.vectorize(jax.random.fold_in)(short, data[..., k])
    return jax.random.key_data(short)


def index_strides(call: Call, key: jax.Array) -> list[int]:
    """For each leading axis, how an item's place steps along it. -1 stands for row-major."""
    own = [axis for axis in range(call.rank) if axis not in call.mapped]
    if key.shape[-1] == 2:
        return [-1 if axis in own else 0 for axis in range(call.rank)]
    return [int(axis in own[-1:]) for axis in range(call.rank)]


def places(call: Call, key: jax.Array, batch: Shape, grid: Shape) -> Wide:
    """The places of the items at evenly spaced coordinates: `grid[axis]` of them on each axis."""
    zero = jnp.zeros((1,) * call.rank, np.uint32)
    place = (key[..., 2], key[..., 3]) if key.shape[-1] > 2 else (zero, zero)
    row_major = 1
    for axis, stride in reversed(list(enumerate(index_strides(call, key)))):
        if stride == 0 or batch[axis] == 0:
            continue
        step = batch[axis] // grid[axis] * (row_major if stride < 0 else stride)
        row_major *= batch[axis]
        shape = [grid[axis] if other == axis else 1 for other in range(call.rank)]
        coordinate = jax.lax.broadcasted_iota(np.uint32, shape, axis)
        # JAX computes a symbolic size in 32 bits.
        upper, lower = divmod(step, 2**32) if isinstance(step, int) else (0, step)
        high, low = _multiply(coordinate, jnp.asarray(lower, np.uint32))
        place = _add(place, (low, high + coordinate * np.uint32(upper)))
    return place


def for_pieces(call: Call, operands: Sequence[jax.Array], pieces: Sequence[int]) -> list[jax.Array]:
    """The operands of a call that is cut into `pieces[axis]` equal parts along each axis."""
    batch = call.batch_shape(operands)
    pairs = zip(call.specs, operands)
    return [_with_offsets(call, x, batch, pieces) if spec.key else x for spec, x in pairs]


def _with_offsets(call: Call, key: jax.Array, batch: Shape, pieces: Sequence[int]) -> jax.Array:
    own = [axis for axis in range(call.rank) if axis not in call.mapped]
    grid = tuple(
        pieces[axis] if axis in own[-1:] and key.shape[axis] == 1 else batch[axis]
        for axis in range(call.rank)
    )
    low, high = places(call, key, batch, grid)
    if own and grid[own[-1]] == batch[own[-1]]:
        # The kernel adds the coordinate within the piece, so it is taken off here.
        axis = own[-1]
        within = jax.lax.broadcasted_iota(np.uint32, low.shape, axis) % np.uint32(
            max(batch[axis] // pieces[axis], 1)
        )
        low, high = low - within, high - (low < within)
    # Unlike a broadcast, adding this also gives every word the key's explicit sharding.
    zeros = jnp.zeros_like(key[..., 0] + low)
    return jnp.stack([zeros + word for word in (key[..., 0], key[..., 1], low, high, high)], -1)


def draw(
    call: Call, key: jax.Array, batch: Shape, kinds: Sequence[str], dtype: np.dtype
) -> list[jax.Array]:
    """What jo::Random draws for each item of an elementwise op, given the calls that it gets."""
    stream = _stream(key, places(call, key, batch, batch))
    draws = []
    for kind in kinds:
        if kind.startswith("integers:"):
            low, high = map(int, kind.split(":")[1:])
            span = np.uint32((high - low) % 2**32)
            top, middle = _multiply(next(stream), span)
            top += middle + _multiply(next(stream), span)[0] < middle
            draws.append(top.astype(dtype) + float(low))
            continue
        if dtype == np.float32:
            step, value = 2.0**-24, (next(stream) >> 8).astype(dtype)
        else:
            step, value = 2.0**-53, (next(stream) >> 5).astype(dtype) * 2.0**26
            value += (next(stream) >> 6).astype(dtype)
        value *= step
        normal = kind == "normal"
        draws.append(math.sqrt(2) * jax.lax.erf_inv(2 * value - 1 + step) if normal else value)
    return draws


def _stream(key: jax.Array, place: Wide) -> Iterator[jax.Array]:
    """The words of each item's own stream, in the layout that random.h describes."""
    low, high = place
    for word in range(2**31):
        c = [low >> 2 | high << 30, jnp.uint32(0), high >> 2, jnp.uint32(word)]
        k0, k1 = key[..., 0], key[..., 1]
        for _ in range(10):
            high0, low0 = _multiply(c[0], np.uint32(0xD2511F53))
            high1, low1 = _multiply(c[2], np.uint32(0xCD9E8D57))
            c = [high1 ^ c[1] ^ k0, low1, high0 ^ c[3] ^ k1, low0]
            k0, k1 = k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)
        yield jnp.where(low & 2, jnp.where(low & 1, c[3], c[2]), jnp.where(low & 1, c[1], c[0]))


def _multiply(a: jax.Array, b: jax.Array | np.uint32) -> tuple[jax.Array, jax.Array]:
    """The high and the low half of the product. lax.mulhi fails to compile on a mesh."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    return a1 * b1 + (first >> 16) + (second >> 16), a * b


def _add(a: Wide, b: Wide) -> Wide:
    low = a[0] + b[0]
    return low, a[1] + b[1] + (low < b[0])
