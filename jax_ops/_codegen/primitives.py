"""The table from JAX's primitives on real arrays to the nodes of a graph.

A rule takes the writer, the operands, variables that have the types of the results, and the
primitive's parameters. It returns the results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from jax import lax

from jax_ops._base.jaxprs import Params
from jax_ops._codegen.graph import Axis, Graph, Shape, Var, Window
from jax_ops._codegen.operations import COMPARISONS
from jax_ops._codegen.writer import Writer

Vars = Sequence[Var]
Rule = Callable[[Writer, Vars, Vars, Params], Vars]

_RENAMED = {
    "add_any": "add",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "erf_inv": "erfinv",
    "fmuladd": "fma",
    "is_finite": "isfinite",
    "jax_ops_largest": "largest",
    "logistic": "sigmoid",
    "threefry2x32": "threefry",
}
_SAME_NAME = """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil cos cosh digamma div eq
    erf erfc exp exp2 expm1 floor fma ge gt le lgamma log log1p log2 lt max min mul ne neg not or
    polygamma pow round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt sub tan tanh xor zeta"""
ELEMENTWISE = frozenset((*_SAME_NAME.split(), *_RENAMED)) - {"jax_ops_largest"}


def elementwise(name: str, w: Writer, xs: Vars, outs: Vars, _: Params | None = None) -> Vars:
    shape, dtype = outs[0].shape, outs[0].dtype
    if name not in (*COMPARISONS, "isfinite", "select", "bitcast"):
        xs = [w.convert(x, dtype) for x in xs]
    w.node(name, [w.broadcast(x, shape) if x.shape else x for x in xs], outs)
    return outs


def _ints(numbers: Sequence[int]) -> Shape:
    return tuple(map(int, numbers))


def _slice(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    starts, steps = _ints(p["start_indices"]), _ints(p["strides"] or [1] * len(xs[0].shape))
    return [
        w.view(xs[0], outs[0].shape, [Axis(k, *pair) for k, pair in enumerate(zip(starts, steps))])
    ]


def _split(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    ranks = range(len(xs[0].shape))
    return [
        w.view(xs[0], out.shape, [Axis(k, start * (k == p["axis"])) for k in ranks])
        for out, start in zip(outs, accumulate(_ints(p["sizes"]), initial=0))
    ]


def _squeeze(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    kept = iter(range(len(outs[0].shape)))
    axes = [Axis(None if k in p["dimensions"] else next(kept)) for k in range(len(xs[0].shape))]
    return [w.view(xs[0], outs[0].shape, axes)]


def _transposed(w: Writer, x: Var, permutation: Sequence[int]) -> Var:
    axes = [Axis(list(permutation).index(k)) for k in range(len(x.shape))]
    return w.view(x, tuple(x.shape[k] for k in permutation), axes)


def _rev(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    sizes = enumerate(xs[0].shape)
    axes = [Axis(k, size - 1, -1) if k in p["dimensions"] else Axis(k) for k, size in sizes]
    return [w.view(xs[0], outs[0].shape, axes)]


def _reshape(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    x = xs[0] if p["dimensions"] is None else _transposed(w, xs[0], p["dimensions"])
    w.node("reshape", [x], outs)
    return outs


def _pad(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    # A negative amount crops, which is done afterwards.
    config = [_ints(amounts) for amounts in p["padding_config"]]
    cropped = [(max(-low, 0), max(-high, 0)) for low, high, _ in config]
    shape = tuple(size + sum(cut) for size, cut in zip(outs[0].shape, cropped))
    low, step = tuple(max(c[0], 0) for c in config), tuple(c[2] + 1 for c in config)
    padded = w.new("pad", xs, shape, xs[0].dtype, low=low, step=step)
    return [w.view(padded, outs[0].shape, [Axis(k, cut[0]) for k, cut in enumerate(cropped)])]


def _direct(op: str, params: Callable[[Params], dict[str, Any]] = lambda _: {}) -> Rule:
    def rule(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
        w.node(op, xs, outs, (), **params(p))
        return outs

    return rule


def _reduce(name: str, w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    if not p["axes"]:
        return xs
    w.node("reduce", xs, outs, combine=name, axes=_ints(p["axes"]))
    return outs


def _dot(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
    contracted, batch = (tuple(map(_ints, pair)) for pair in p["dimension_numbers"])
    dtype = outs[0].dtype
    is_narrowed = any(x.dtype.itemsize > dtype.itemsize for x in xs)
    wide = max((x.dtype for x in xs), key=lambda d: d.itemsize) if is_narrowed else dtype
    arrays = [w.convert(x, wide) for x in xs]
    product = w.new("dot", arrays, outs[0].shape, wide, contracted=contracted, batch=batch)
    return [w.convert(product, dtype)]


def _window(x: Var, values: Var, axes: Shape, dropped: Shape, **fields: Any) -> Window:
    """`axes` of `values` run along the window, which lacks the `dropped` axes of x."""
    given = iter(_ints(axes))
    offsets = tuple(None if k in dropped else next(given) for k in range(len(x.shape)))
    sizes = tuple(1 if axis is None else values.shape[axis] for axis in offsets)
    return Window(sizes, offsets, **fields)


def _gather(w: Writer, xs: Vars, outs: Vars, p: Params) -> Vars:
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
    w.node(
        "gather", [*xs, w.scalar(p["fill_value"] if fills else 0, xs[0].dtype)], outs, window=window
    )
    return outs


def scatter(
    name: str | None, w: Writer, xs: Vars, outs: Vars, p: Params, bodies: Sequence[Graph] = ()
) -> Vars:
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
    w.node("scatter", xs, outs, bodies, combine=name, window=window)
    return outs


def _check(w: Writer, xs: Vars, _: Vars, p: Params) -> Vars:
    w.node("check", xs[:1], [], message=p["message"])
    return xs[1:]


_UNCHANGED = """copy create_linear device_put layout_constraint name optimization_barrier pvary
    random_clone reshard sharding_constraint stage stop_gradient xla_metadata_value"""

# These are linear, or only move elements, so they serve each part of a complex or key array.
BY_PARTS: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED.split(), lambda w, xs, outs, p: xs),
    **{
        name: partial(elementwise, _RENAMED.get(name, name))
        for name in ("add", "add_any", "sub", "neg")
    },
    "broadcast_in_dim": lambda w, xs, outs, p: [
        w.broadcast(xs[0], outs[0].shape, p["broadcast_dimensions"])
    ],
    "concatenate": _direct("concatenate", lambda p: {"axis": int(p["dimension"])}),
    "dynamic_slice": _direct("slice_at"),
    "dynamic_update_slice": _direct("update_at", lambda _: {"combine": None}),
    "empty": _direct("empty"),
    "empty2": _direct("empty"),
    "gather": _gather,
    "pad": _pad,
    "reduce_sum": partial(_reduce, "add"),
    "reshape": _reshape,
    "rev": _rev,
    "scatter": partial(scatter, None),
    "scatter-add": partial(scatter, "add"),
    "scatter-sub": partial(scatter, "sub"),
    "select_n": lambda w, xs, outs, p: elementwise("select", w, [xs[0], xs[2], xs[1]], outs),
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda w, xs, outs, p: [w.stack(xs, p["axis"])],
    "transpose": lambda w, xs, outs, p: [_transposed(w, xs[0], p["permutation"])],
    "unstack": lambda w, xs, outs, p: w.unstack(xs[0], p["axis"]),
}

RULES: dict[str, Rule] = {
    **{name: partial(elementwise, name) for name in _SAME_NAME.split()},
    **{name: partial(elementwise, ours) for name, ours in _RENAMED.items()},
    **{f"reduce_{name}": partial(_reduce, name) for name in ("max", "min", "and", "or", "xor")},
    **{f"scatter-{name}": partial(scatter, name) for name in ("mul", "min", "max")},
    **BY_PARTS,
    "bitcast_convert_type": partial(elementwise, "bitcast"),
    "convert_element_type": lambda w, xs, outs, p: [w.convert(xs[0], outs[0].dtype)],
    "dot_general": _dot,
    "iota": _direct("iota", lambda p: {"axis": int(p["dimension"])}),
    "jax_ops_check": _check,
    "reduce_prod": partial(_reduce, "mul"),
    "rem": lambda w, xs, outs, p: elementwise(
        "rem" if xs[0].dtype.kind in "iu" else "fmod", w, xs, outs
    ),
}


def has_rule(name: str, xs: Vars, outs: Vars, params: Params) -> bool:
    """Some primitives have a rule for their common form, and are compounds otherwise."""
    if name == "select_n":
        return len(xs) == 3 and xs[0].dtype == np.dtype(bool)
    if name == "round":
        return params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    if name == "bitcast_convert_type":
        return xs[0].dtype.itemsize == outs[0].dtype.itemsize
    return name in RULES
