"""Rules that write JAX's primitives on real arrays as instructions.

A rule takes the writer, the operands, tensors that have the types of the results, and the
primitive's parameters. It returns the results.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from jax import lax

from jax_ops._base.jaxprs import Params
from jax_ops._compiler.flatten.writer import Writer
from jax_ops._compiler.operations import PREDICATES
from jax_ops._compiler.tensor.flow import Flow, Reading, Shape, Tensor, Window

Tensors = Sequence[Tensor]
Rule = Callable[[Writer, Tensors, Tensors, Params], Tensors]


def elementwise(
    name: str, w: Writer, xs: Tensors, outs: Tensors, _: Params | None = None
) -> Tensors:
    shape, dtype = outs[0].shape, outs[0].dtype
    if name not in (*PREDICATES, "select", "bitcast"):
        xs = [w.convert(x, dtype) for x in xs]
    w.add(name, [w.broadcast(x, shape) if x.shape else x for x in xs], outs)
    return outs


def call(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    w.add("call", xs, outs, callee=p["callee"])
    return outs


def _ints(numbers: Sequence[int]) -> Shape:
    return tuple(map(int, numbers))


def strided_slice(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    starts, steps = _ints(p["start_indices"]), _ints(p["strides"] or [1] * len(xs[0].shape))
    return [
        w.view(
            xs[0], outs[0].shape, [Reading(k, *pair) for k, pair in enumerate(zip(starts, steps))]
        )
    ]


def split(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    ranks = range(len(xs[0].shape))
    return [
        w.view(xs[0], out.shape, [Reading(k, start if k == p["axis"] else 0) for k in ranks])
        for out, start in zip(outs, accumulate(_ints(p["sizes"]), initial=0))
    ]


def squeeze(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    kept = iter(range(len(outs[0].shape)))
    axes = [Reading(None if k in p["dimensions"] else next(kept)) for k in range(len(xs[0].shape))]
    return [w.view(xs[0], outs[0].shape, axes)]


def _transposed(w: Writer, x: Tensor, permutation: Sequence[int]) -> Tensor:
    axes = [Reading(list(permutation).index(k)) for k in range(len(x.shape))]
    return w.view(x, tuple(x.shape[k] for k in permutation), axes)


def reverse(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    sizes = enumerate(xs[0].shape)
    axes = [Reading(k, size - 1, -1) if k in p["dimensions"] else Reading(k) for k, size in sizes]
    return [w.view(xs[0], outs[0].shape, axes)]


def reshape(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    x = xs[0] if p["dimensions"] is None else _transposed(w, xs[0], p["dimensions"])
    w.add("reshape", [x], outs)
    return outs


def pad(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    # A negative amount crops, which is done afterwards.
    config = [_ints(amounts) for amounts in p["padding_config"]]
    cropped = [(max(-low, 0), max(-high, 0)) for low, high, _ in config]
    shape = tuple(size + sum(cut) for size, cut in zip(outs[0].shape, cropped))
    low, step = tuple(max(c[0], 0) for c in config), tuple(c[2] + 1 for c in config)
    padded = w.new("pad", xs, shape, xs[0].dtype, low=low, step=step)
    return [w.view(padded, outs[0].shape, [Reading(k, cut[0]) for k, cut in enumerate(cropped)])]


def direct(kind: str, **renamed: str) -> Rule:
    """One instruction on the same operands. `renamed` has the primitive's name for each integer."""

    def rule(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
        w.add(kind, xs, outs, (), **{ours: int(p[theirs]) for ours, theirs in renamed.items()})
        return outs

    return rule


def update_at(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    w.add("update_at", xs, outs, combine=None)
    return outs


def reduce(name: str, w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    if not p["axes"]:
        return xs
    w.add("reduce", xs, outs, combine=name, axes=_ints(p["axes"]))
    return outs


def dot(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    contracted, batch = (tuple(map(_ints, pair)) for pair in p["dimension_numbers"])
    dtype = outs[0].dtype
    is_narrowed = any(x.dtype.itemsize > dtype.itemsize for x in xs)
    wide = max((x.dtype for x in xs), key=lambda d: d.itemsize) if is_narrowed else dtype
    arrays = [w.convert(x, wide) for x in xs]
    product = w.new("dot", arrays, outs[0].shape, wide, contracted=contracted, batch=batch)
    return [w.convert(product, dtype)]


def _window(x: Tensor, values: Tensor, axes: Shape, dropped: Shape, **fields: Any) -> Window:
    """`axes` of `values` run along the window, which lacks the `dropped` axes of x."""
    given = iter(_ints(axes))
    offsets = tuple(None if k in dropped else next(given) for k in range(len(x.shape)))
    sizes = tuple(1 if axis is None else values.shape[axis] for axis in offsets)
    return Window(sizes, offsets, **fields)


def gather(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    numbers, fills = p["dimension_numbers"], p["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    batched = _ints(numbers.operand_batching_dims)
    window = _window(
        xs[0],
        outs[0],
        numbers.offset_dims,
        (*numbers.collapsed_slice_dims, *batched),
        indexed=_ints(numbers.start_index_map),
        batched=tuple(zip(batched, _ints(numbers.start_indices_batching_dims))),
        clamps=not fills,
    )
    w.add(
        "gather", [*xs, w.scalar(p["fill_value"] if fills else 0, xs[0].dtype)], outs, window=window
    )
    return outs


def scatter(
    name: str | None, w: Writer, xs: Tensors, outs: Tensors, p: Params, bodies: Sequence[Flow] = ()
) -> Tensors:
    numbers = p["dimension_numbers"]
    batched = _ints(numbers.operand_batching_dims)
    window = _window(
        xs[0],
        xs[2],
        numbers.update_window_dims,
        (*numbers.inserted_window_dims, *batched),
        indexed=_ints(numbers.scatter_dims_to_operand_dims),
        batched=tuple(zip(batched, _ints(numbers.scatter_indices_batching_dims))),
        clamps=p["mode"] == lax.GatherScatterMode.CLIP,
    )
    w.add("scatter", xs, outs, bodies, combine=name, window=window)
    return outs


def unchanged(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return xs


def barrier(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return [w.new("barrier", [x], x.shape, x.dtype) if x.is_float else x for x in xs]


def broadcast(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return [w.broadcast(xs[0], outs[0].shape, p["broadcast_dimensions"])]


def convert(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return [w.convert(xs[0], outs[0].dtype)]


def remainder(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return elementwise("fmod" if xs[0].is_float else "rem", w, xs, outs)


def select(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return elementwise("select", w, [xs[0], xs[2], xs[1]], outs)


def stack(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return [w.stack(xs, p["axis"])]


def unstack(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return w.unstack(xs[0], p["axis"])


def transpose(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    return [_transposed(w, xs[0], p["permutation"])]


def platform_index(w: Writer, xs: Tensors, outs: Tensors, p: Params) -> Tensors:
    """Any number will do, since the cond that reads it names the platforms too."""
    return [w.scalar(0, outs[0].dtype)]
