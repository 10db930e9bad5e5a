"""Chooses how a dense layer reads its weight, and lays a constant one out once if that pays."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops.graph import Graph, Value
from jax_ops.graph._default import fusion, layout
from jax_ops.graph._default.fusion import Groups
from jax_ops.graph._default.layout import AxisView
from jax_ops.graph._default.switches import is_on
from jax_ops.nn import pack_weight

# With fewer rows the kernel reads a weight where it lies. With more, the packing that it does
# itself is lost in the product.
_ROWS_THAT_GAIN = range(5, 129)
SMALL_WEIGHT = 1 << 16  # In elements.


def choose(
    graph: Graph, x: AxisView, w: AxisView, groups: Groups, dtype: DTypeLike
) -> tuple[str | None, Value | None]:
    """The way: "packed" with the panels, "transposed" for a weight stored so, or None."""
    if (
        not x.value.dtype == w.value.dtype == dtype
        or any(value.type.sharding.mesh.size > 1 for value in (x.value, w.value))
        or not is_large(w, groups)
    ):
        return None, None
    source, root = stored(w)
    transposed = source.named == [*groups[1], *groups[0]]
    if is_on(graph.options, "pack") and root.is_constant and dtype == jnp.float32:
        # Packing also saves each call the making of any other weight.
        is_stored = root.node is None and root.dtype == dtype
        is_ready = is_stored and (transposed or source.named == [*groups[0], *groups[1]])
        depth = math.prod(w.sizes[label] for label in groups[0])
        gains = not is_ready or layout.size(x.value) // depth in _ROWS_THAT_GAIN
        if gains and jax.default_backend() == "cpu":
            panels = graph.precompute(_pack, root, axes_of(source, groups))
            if len(panels.shape) > 2:
                return "packed", panels
    return "transposed" if transposed else None, None


def is_large(w: AxisView, groups: Groups) -> bool:
    """A small weight stays in cache, and a narrow one is XLA's."""
    depth, width = (math.prod(w.sizes[label] for label in group) for group in groups)
    return depth * width > SMALL_WEIGHT and min(depth, width) >= 16


def stored(w: AxisView, rounding: bool = False) -> tuple[AxisView, Value]:
    """A weight before any moves and casts, and the value that it stands for outside all bodies."""
    source = layout.peel(w, rounding)
    source = source if len(source.named) == len(w.named) else w
    root = source.value
    while root.outer:
        root = root.outer
    return source, root


def axes_of(source: AxisView, groups: Groups) -> Groups:
    return tuple(tuple(map(source.labels.index, group)) for group in groups)


def as_matrix(array: jax.Array, axes: Groups) -> jax.Array:
    """`axes` has those that become the rows, and those that become the columns."""
    sizes = dict(enumerate(array.shape))
    labels = tuple(axis if size != 1 else None for axis, size in sizes.items())
    return fusion.arrange(array, labels, axes, sizes).astype(jnp.float32)


@partial(jax.jit, static_argnums=1)
def _pack(array: jax.Array, axes: Groups) -> jax.Array:
    """Compiled once for each shape. It reads the weight on its device, where the copy stays."""
    return pack_weight(as_matrix(array, axes))
