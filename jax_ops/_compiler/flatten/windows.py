"""Convolutions and reductions over windows, written as a sum over the places in a window.

For one place, the elements that all the windows have there are a strided slice of the array.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._compiler import thresholds
from jax_ops._compiler.flatten.compounds import Compound, over_leading
from jax_ops._compiler.tensor.flow import Shape

Arrays = Sequence[Array]
Padding = Sequence[tuple[int, int]]
Place = Sequence[int | Array]
Step = Callable[[Place, Arrays, Arrays], Arrays]  # Takes the totals, and the slices at that place.


def _fold_windows(
    step: Step,
    arrays: Arrays,
    fills: Arrays,
    start: Callable[[Shape], Arrays],
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape | None = None,
    window_dilation: Shape | None = None,
) -> Arrays:
    """`start` gives the first totals, from the number of windows along each axis."""
    ones = (1,) * len(window_dimensions)
    config = [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation or ones)]
    if np.any(config):
        arrays = [lax.pad(x, fill, config) for x, fill in zip(arrays, fills)]
    gaps = window_dilation or ones
    spans = [max(n - (w - 1) * g, 0) for n, w, g in zip(arrays[0].shape, window_dimensions, gaps)]
    totals = start(tuple(-(-span // stride) for span, stride in zip(spans, window_strides)))
    if 0 in spans or 0 in window_dimensions:
        return totals

    def visit(place: Place, totals: Arrays) -> list[Array]:
        firsts = [k * gap for k, gap in zip(place, gaps)]
        ranges = [lax.dynamic_slice(x, firsts, spans, allow_negative_indices=False) for x in arrays]
        slices = [lax.slice(x, [0] * x.ndim, spans, window_strides) for x in ranges]
        return list(step(place, totals, slices))

    if prod(window_dimensions) > thresholds.UNROLLED_WINDOW:
        places = np.array(list(np.ndindex(*window_dimensions)), np.int32)
        return lax.scan(lambda now, at: (visit(list(at), now), None), list(totals), places)[0]
    for place in np.ndindex(*window_dimensions):
        firsts = [k * gap for k, gap in zip(place, gaps)]
        ends = [first + span for first, span in zip(firsts, spans)]
        slices = [lax.slice(x, firsts, ends, window_strides) for x in arrays]
        totals = step(place, totals, slices)
    return totals


def _reduce_window(combine: Compound, arrays: Arrays, starts: Arrays, **window: Shape) -> Arrays:
    """`combine` takes the totals, and then the next elements."""
    return _fold_windows(
        lambda _, totals, slices: combine(*totals, *slices),
        arrays,
        starts,
        lambda shape: [jnp.broadcast_to(start, shape) for start in starts],
        **window,  # type: ignore[arg-type]
    )


def _bound(dtype: np.dtype, is_lowest: bool) -> Array:
    if _dtypes.is_inexact(dtype):
        return jnp.asarray(-np.inf if is_lowest else np.inf, dtype)
    if dtype == np.dtype(bool):
        return jnp.asarray(not is_lowest)
    return jnp.asarray(np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max, dtype)


def window_sum(x: Array, **window: Shape) -> Array:
    wide = x.astype(_dtypes.compute(x.dtype))
    zero = jnp.zeros((), wide.dtype)
    return _reduce_window(lambda a, b: [a + b], [wide], [zero], **window)[0].astype(x.dtype)


def extreme(combine: Compound, x: Array, **window: Shape) -> Array:
    start = _bound(x.dtype, combine is lax.max)
    return _reduce_window(lambda a, b: [combine(a, b)], [x], [start], **window)[0]


def general(*operands: Array, jaxpr: _jax.Jaxpr, consts: Arrays = (), **window: Shape) -> Arrays:
    combine = partial(jax.core.eval_jaxpr, jaxpr, consts) if consts else jaxprs.as_function(jaxpr)
    count = len(operands) // 2
    combine = over_leading(combine, operands[0].ndim)
    return _reduce_window(combine, operands[:count], operands[count:], **window)


def gather_chosen(values: Array, x: Array, *, select_prim: Primitive, **window: Shape) -> Array:
    """For each window, the value at the first place where x is largest, or is least."""

    def better(value: Array, best: Array, is_set: Array, *others: Array) -> Arrays:
        stays = is_set & select_prim.bind(best, others[1]) | ~others[2]
        return [jnp.where(stays, *pair) for pair in zip((value, best, is_set), others)]

    arrays = [values, x, jnp.ones(x.shape, bool)]
    return _reduce_window(better, arrays, [jnp.zeros((), y.dtype) for y in arrays], **window)[0]


def scatter_chosen(source: Array, x: Array, **params: Shape) -> Array:
    gather = partial(gather_chosen, x=x, **params)  # type: ignore[arg-type]
    return jax.vjp(gather, jnp.zeros(x.shape, source.dtype))[1](source)[0]


def convolution(
    x: Array,
    w: Array,
    *,
    window_strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> Array:
    dtype = np.dtype(preferred_element_type or x.dtype)
    wide = _dtypes.compute(dtype)
    x = x.transpose(dimension_numbers.lhs_spec).astype(wide)
    w = w.transpose(dimension_numbers.rhs_spec).astype(wide)
    # x becomes [group, batch, input, *space], and w [group, output, input, *window].
    groups, batch = feature_group_count * batch_group_count, len(x) // batch_group_count
    outputs, inputs, *window = w.shape
    w = w.reshape(groups, outputs // groups, inputs, *window)
    if batch_group_count > 1:
        x = x.reshape(groups, batch, *x.shape[1:])
    else:
        x = x.reshape(batch, groups, inputs, *x.shape[2:]).swapaxes(0, 1)

    def add(place: Place, totals: Arrays, slices: Arrays) -> Arrays:
        weights = w[:, :, :, *place[3:]]
        if inputs == 1:
            return [
                totals[0] + jnp.expand_dims(weights, range(3, x.ndim)) * slices[0].swapaxes(1, 2)
            ]
        return [totals[0] + lax.dot_general(weights, slices[0], (((2,), (2,)), ((0,), (0,))))]

    (y,) = _fold_windows(
        add,
        [x],
        [jnp.zeros((), wide)],
        lambda shape: [jnp.zeros((*w.shape[:2], batch, *shape[3:]), wide)],
        window_dimensions=(1, 1, 1, *window),
        window_strides=(1, 1, 1, *window_strides),
        padding=[(0, 0)] * 3 + list(padding),
        base_dilation=(1, 1, 1, *lhs_dilation),
        window_dilation=(1, 1, 1, *rhs_dilation),
    )
    y = y.reshape(outputs, *y.shape[2:]).swapaxes(0, 1)
    return y.transpose(np.argsort(dimension_numbers.out_spec).tolist()).astype(dtype)
