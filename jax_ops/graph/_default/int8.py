"""Rounds the large constant weights of dense layers to 8 bits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops.graph import Graph, Node, Value
from jax_ops.graph._default import dense, fusion, layout, packing
from jax_ops.graph._default.dense import Layer
from jax_ops.graph._default.fusion import Groups, NearMiss
from jax_ops.graph._default.layout import Labels
from jax_ops.nn import Int8Weight, linear

# The axes of an embedding table as the weight of the logits: each of its rows is a column.
_TABLE = ((1,), (0,))


def int8_weights(graph: Graph) -> None:
    if not graph.options["int8"]:
        return
    by_input: dict[Hashable, list[tuple[Node, int]]] = {}
    for dot in dense.products(graph):
        try:
            side = _weight_side(dot)
            by_input.setdefault(_layer(graph, dot, side).x, []).append((dot, side))
        except NearMiss as miss:
            graph.note(dot, "int8", str(miss))
    tables = {}
    for group in by_input.values():
        layers = [_layer(graph, *product, bare=len(group) > 1) for product in group]
        roots, axes = zip(*map(_stored, layers))
        panels = graph.precompute(_quantize, list(roots), axes)
        if len(layers) > 1:
            _merge(graph, layers, panels)
            continue
        layers[0].fuse(graph, "int8", panels)
        if axes == (_TABLE,):
            tables[roots[0]] = panels
    # Other tables stay as they are, since a lookup reads little, and may be of sines or positions.
    for node in graph.nodes if tables else ():
        if _takes_rows(node):
            source, root = packing.stored(layout.own_axes(node.inputs[0]), rounding=True)
            if root in tables and source.labels == (0, 1):
                arrays, name = (node.inputs[1], tables[root]), "lookup_int8"
                rows = graph.call(partial(_look_up, node), *arrays, name=name, derivative="own")
                graph.replace(node.outputs[0], rows)


def _weight_side(dot: Node) -> int:
    fusion.check_product(dot)
    left, right = (value.is_constant for value in dot.inputs)
    if not (left or right):
        raise NearMiss("neither factor is constant. Close over the weights, to have them rounded")
    if left and right:
        raise NearMiss("both factors are constant. Pass the model's input as an argument")
    if any(value.type.sharding.mesh.size > 1 for value in dot.inputs):
        raise NearMiss("a factor is on a mesh")
    return int(right)


def _layer(graph: Graph, dot: Node, side: int, bare: bool = True) -> Layer:
    layer = dense.find_layer(graph, dot, side, bare=bare)
    if not layer or not packing.is_large(layer.w, layer.axes):
        raise NearMiss("its weight is too small or too narrow to gain")
    return layer


def _stored(layer: Layer) -> tuple[Value, Groups]:
    source, root = packing.stored(layer.w, rounding=True)
    return root, packing.axes_of(source, layer.axes)


@partial(jax.jit, static_argnums=1)
def _quantize(arrays: Sequence[jax.Array], axes: Sequence[Groups]) -> jax.Array:
    return Int8Weight.quantize(jnp.hstack(list(map(packing.as_matrix, arrays, axes)))).panels


@dataclass(frozen=True)
class _Arrangement:
    """`fusion.arrange`, in a form that equal layers share."""

    labels: Labels
    groups: Groups
    sizes: tuple[tuple[int, int], ...]

    def __call__(self, array: jax.Array) -> jax.Array:
        return fusion.arrange(array, self.labels, self.groups, dict(self.sizes))


@dataclass(frozen=True)
class _Merged:
    """Layers of one input as one product, which starts and ends its threads once."""

    as_rows: _Arrangement
    parts: tuple[tuple[int, _Arrangement, np.dtype], ...]  # Each has its width first.

    def __call__(self, x: jax.Array, panels: jax.Array) -> list[jax.Array]:
        widths, _, dtypes = zip(*self.parts)
        x = self.as_rows(x).astype(reduce(jnp.promote_types, dtypes, x.dtype))
        y, ends = linear(x, Int8Weight(panels, sum(widths))), np.cumsum(widths)
        return [
            arranged(y[..., end - width : end]).astype(dtype)
            for end, (width, arranged, dtype) in zip(ends, self.parts)
        ]


def _merge(graph: Graph, layers: Sequence[Layer], panels: Value) -> None:
    def part(layer: Layer) -> tuple[int, _Arrangement, np.dtype]:
        labels = (*(label for (label,) in layer.rows), *layer.axes[1])
        groups = tuple(() if label is None else (label,) for label in layer.result.labels)
        arranged = _Arrangement(labels, groups, tuple(layer.result.sizes.items()))
        return layer.width, arranged, layer.end.dtype

    x, groups = layers[0].x, (*layers[0].rows, layers[0].axes[0])
    merged = _Merged(
        _Arrangement(x.labels, groups, tuple(x.sizes.items())), tuple(map(part, layers))
    )
    results = graph.call(
        merged, x.value, panels, name="dense_merged_int8", derivative="own", reuse=True
    )
    for layer, result in zip(layers, results):
        graph.replace(layer.end, result)


def _takes_rows(node: Node) -> bool:
    if node.op not in ("gather", "dynamic_slice"):
        return False
    table, last = node.inputs[0], len(node.outputs[0].shape) - 1
    rows = lax.GatherDimensionNumbers((last,), (0,), (0,))
    return (
        len(table.shape) == 2
        and node.params["slice_sizes"] == (1, table.shape[1])
        and node.params.get("dimension_numbers", rows) == rows
        and node.inputs[1].type.sharding.mesh.size <= 1
    )


def _look_up(node: Node, indices: jax.Array, panels: jax.Array) -> jax.Array:
    count = node.inputs[0].shape[0]
    indices = indices if indices.ndim else indices.reshape(1, 1)  # That of a dynamic_slice.
    indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    nearest = jnp.clip(indices, 0, count - 1)
    rows = Int8Weight(panels, count).columns(nearest[..., 0])
    if node.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        rows = jnp.where(nearest == indices, rows, node.params["fill_value"])
    return rows.astype(node.outputs[0].dtype)
