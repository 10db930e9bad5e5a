"""Dense layers whose weight is laid out for the kernel once, and not at every call."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.graph._default import fusion, layout
from jax_ops.graph._default.fusion import Groups
from jax_ops.graph._default.layout import View
from jax_ops.graph._derivatives import Borrower
from jax_ops.graph._graph import Graph
from jax_ops.nn._linear import linear, pack_weight, packed_linear

_MANY_ROWS = 512


def packed(graph: Graph, x: View, w: View, groups: Groups, dtype: Any) -> View | None:
    """The packed form of a weight, where there is one and it pays."""
    depth, width = (math.prod(w.sizes[label] for label in group) for group in groups)
    if (
        not (graph.options["pack"] and w.value.is_constant)
        or not x.value.dtype == w.value.dtype == dtype == jnp.float32
        or any(value._aval.sharding.mesh.size > 1 for value in (x.value, w.value))
        # With few rows the kernel reads the weight where it lies, and a small one stays in cache.
        or math.prod(x.value.shape) <= 4 * depth
        or depth * width <= 1 << 16
    ):
        return None
    source = layout.peel(w)
    source = source if len(source.named) == len(w.named) else w
    root = source.value
    while root._outer:
        root = root._outer
    # Over many rows the kernel's own packing is lost in the product, but a transpose would not be.
    as_stored = root.node is None and source.named == [*groups[0], *groups[1]]
    if as_stored and math.prod(x.value.shape) > _MANY_ROWS * depth:
        return None
    # By the array, where there is one, so that all signatures of the function share one copy.
    array = root.constant if root._array is None else root._array
    order = tuple(tuple(map(source.labels.index, group)) for group in groups)
    cache = graph._session.memo if root._array is None else graph._session.folded
    if (key := ("packed", id(array), order)) not in cache:
        matrix = fusion.arrange(array, source.labels, groups, source.sizes)
        cache[key] = array, jax.block_until_ready(pack_weight(jnp.asarray(matrix)))
    panels = cache[key][1]
    return View(graph.weight(panels), ()) if panels.ndim > 2 else None


def run(x: jax.Array, w: jax.Array, b: Any, panels: jax.Array, activation: str | None) -> Any:
    """`nn.linear`, which also gives the derivatives. Only those read `w`."""

    def forward(x: Any, w: Any, panels: Any, b: Any = None) -> list[jax.Array]:
        return [packed_linear(x, panels, b, n=w.shape[1], activation=activation)]

    def plain(x: Any, w: Any, panels: Any, b: Any = None) -> list[jax.Array]:
        return [linear(x, w, b, activation=activation)]

    function = Borrower(forward, lambda _: (plain, True), lambda chosen: (any(chosen),), "dense")
    return function(x, w, panels, *([] if b is None else [b]))[0]
