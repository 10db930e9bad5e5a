"""The NumPy Generators that stand for a `Key` argument.

Each item has a Philox stream of its own, picked by the key and by the item's place in the call as
the user wrote it. `jax_ops._core.keys` says how a place is found.
"""

from collections.abc import Sequence

import numpy as np

Index = tuple[int, ...]


def for_item(
    key: np.ndarray, index: Index, batch: Index, mapped: Sequence[int]
) -> np.random.Generator:
    words = key.tolist()
    own = [axis for axis in range(len(batch)) if axis not in mapped]
    place = 0
    if len(words) > 2:
        place = (words[2] + (words[3] << 32) + sum(index[axis] for axis in own[-1:])) % 2**64
    else:
        for axis in own:
            place = place * batch[axis] + index[axis]
    # Draws count up from the counter's low end, so streams never meet.
    stream = np.random.Philox(key=words[0] << 32 | words[1], counter=place << 192)
    return np.random.Generator(stream)


def for_batch(key: np.ndarray, batch: Index, mapped: Sequence[int]) -> np.ndarray:
    keys = np.broadcast_to(key, (*batch, key.shape[-1]))
    made = np.empty(batch, object)
    for index in np.ndindex(batch):
        made[index] = for_item(keys[index], index, batch, mapped)
    return made
