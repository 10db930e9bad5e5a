"""The snapshot of a function's weights, which all its signatures share."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakValueDictionary

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops.graph._nodes import Value, ancestry, forget, is_weight, sources_of

# Copied and precomputed weights. Each lasts as long as the graph of some signature holds it.
Shared = WeakValueDictionary[Hashable, jax.Array]


class Weights:
    """The weights of one trace."""

    def __init__(self, shared: Shared) -> None:
        self.read: list[jax.Array] = []  # In the order in which the function reads them.
        self.sources: set[int] = set()  # The ids of the arrays that others were derived from.
        self._shared = shared
        self._computed: set[Value] = set()
        # By the id of the source, which is held so that no other array gets that id.
        self._made: dict[Hashable, tuple[object, jax.Array]] = {}

    def copy(self, array: np.ndarray, dtype: np.dtype) -> jax.Array:
        """A copy of a NumPy array, which could change later, and which device_put may alias."""
        if id(array) not in self._made:
            now = np.ascontiguousarray(array, dtype)
            # By a digest, since the earlier copy may have been deleted to free its memory.
            key = (now.shape, dtype, hashlib.sha256(now.ravel().view("u1").data).digest())
            if (held := self._shared.get(key)) is None:
                held = self._shared[key] = jax.device_put(now.copy())
            self._made[id(array)] = array, held
        return self._made[id(array)][1]

    def derive(
        self,
        function: Callable[..., jax.Array],
        value: Value | list[Value],
        options: tuple[Hashable, ...],
    ) -> jax.Array:
        is_list, values = isinstance(value, list), value if isinstance(value, list) else [value]
        lines = list(map(ancestry, values))
        weights = [each.array for line in lines for each in line if is_weight(each)]
        self.sources.update(map(id, weights))
        key = (function, tuple(map(_recipe, lines)), is_list, options)
        if (held := self._shared.get(key)) is None:
            self._computed.update(*lines)
            arrays = [each.constant if each.array is None else each.array for each in values]
            made = function(arrays if is_list else arrays[0], *options)
            held = self._shared[key] = jax.device_put(made)
        self._made[key] = weights, held
        return held

    def forget_contents(self) -> None:
        """Once all is derived. A copy that stayed in the graph would outlive a freed weight."""
        while self._computed:
            forget(self._computed.pop())


def _recipe(values: Sequence[Value]) -> Hashable:
    """Equal for two constants that are computed alike from the same weights."""
    places = {value: k for k, value in enumerate(values)}

    def step(value: Value) -> Hashable:
        if value.array is not None:
            return id(value.array) if is_weight(value) else np.asarray(value.array).tobytes()
        sources = tuple(places[source] for source in sources_of(value))
        if not (node := value.node) or not node.equation:
            return sources
        return node.equation.primitive, *node.params.items(), node.outputs.index(value), sources

    return tuple((value.shape, value.dtype, step(value)) for value in values)


def may_have_changed(old: Sequence[jax.Array], new: Sequence[jax.Array]) -> bool:
    """Whether the traces of two signatures read other arrays of one shape and dtype.

    They may do so rightly, as when a static argument picks a layer.
    """

    def by_type(arrays: Sequence[jax.Array]) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = defaultdict(list)
        for array in arrays:
            found[array.shape, array.dtype].append(id(array))
        return found

    before, after = by_type(old), by_type(new)
    return any(before[key] != after[key] for key in before.keys() & after.keys())


def changed(old: Sequence[jax.Array], new: Sequence[jax.Array]) -> jax.Array | None:
    """The first weight that differs between two traces of one signature."""
    for a, b in zip(old, new):
        if a is not b and (a.shape, a.dtype) == (b.shape, b.dtype):
            comparable = jaxprs.is_plain_array(jax.typeof(b)) and not a.is_deleted()
            if not (comparable and _same_bits(a, b)):
                return b
    return None


def _same_bits(a: jax.Array, b: jax.Array) -> bool:
    return np.array_equal(np.ravel(a).view("u1"), np.ravel(b).view("u1"))
