"""Checks that a flow is well formed. One that is cannot make its kernel reach out of bounds."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._compiler.operations import FOLDS, OPERATIONS, PREDICATES
from jax_ops._compiler.tensor.flow import CALLEE, Flow, Instruction, Shape, Tensor, Window

MOST_ELEMENTS = 2**31 - 1  # An index has 32 bits.
_BOOL = np.dtype(bool)

Type = tuple[Shape, np.dtype]


class Malformed(ValueError):
    """A form of the compiler breaks its rules."""


def verify_flow(flow: Flow, around: frozenset[Tensor] = frozenset()) -> None:
    known = set(around)

    def define(tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            _require(x not in known, "a tensor is defined twice")
            _require(all(type(n) is int and n >= 0 for n in x.shape), "a size is no count")
            _require(x.size <= MOST_ELEMENTS, "a tensor is too large")
            _require(x.dtype in _dtypes.CODES and x.dtype.kind != "c", "a dtype is not real")
            known.add(x)

    define(flow.inputs)
    for each in flow.instructions:
        _require(known.issuperset(each.inputs), f"{each.kind} reads a tensor that is out of scope")
        try:
            is_right = _RULES.get(each.kind, _elementwise)(each)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise Malformed(f"{each.kind} has wrong operands or parameters: {error!r}") from None
        _require(is_right, f"{each.kind} of {each.inputs} cannot give {each.outputs}")
        for body in each.bodies:
            verify_flow(body, frozenset(known))
        define(each.outputs)
    _require(known.issuperset(flow.outputs), "a result is out of scope")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Malformed(problem)


def _types(tensors: Sequence[Tensor]) -> list[Type]:
    return [(x.shape, x.dtype) for x in tensors]


def _stacked(tensors: Sequence[Tensor], length: int) -> list[Type]:
    return [((length, *x.shape), x.dtype) for x in tensors]


def _at(shape: Shape, axes: Sequence[int]) -> Shape:
    if len(set(axes)) < len(axes) or min(axes, default=0) < 0:
        raise ValueError(f"the axes {axes}")
    return tuple(shape[axis] for axis in axes)


def _without(shape: Shape, axes: Sequence[int | None]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _elementwise(each: Instruction) -> bool:
    operation, y = OPERATIONS[each.kind], each.outputs[0]
    dtypes = {x.dtype for x in each.inputs[1 if each.kind == "select" else 0 :]}
    if each.kind in PREDICATES:
        has_types = len(dtypes) == 1 and y.dtype == _BOOL
    else:
        has_types = each.kind in ("convert", "bitcast") or dtypes == {y.dtype}
    return (
        has_types
        and len(each.inputs) == operation.arity
        and _types(each.outputs) == _types([y]) * operation.results
        and all(x.shape in ((), y.shape) for x in each.inputs)
    )


def _constant(each: Instruction) -> bool:
    value = each.params["value"]
    return _types(each.outputs) == [(value.shape, value.dtype)]


def _view(each: Instruction) -> bool:
    (x,), (y,) = each.inputs, each.outputs
    for size, (source, start, step) in zip(x.shape, each.params["axes"], strict=True):
        last = start if source is None else start + step * (_at(y.shape, [source])[0] - 1)
        if y.size and not (0 <= start < size and 0 <= last < size):
            return False
    return x.dtype == y.dtype


def _reshape(each: Instruction) -> bool:
    (x,), (y,) = each.inputs, each.outputs
    return (x.size, x.dtype) == (y.size, y.dtype)


def _concatenate(each: Instruction) -> bool:
    (y,), axes = each.outputs, [each.params["axis"]]
    others = {(_without(x.shape, axes), x.dtype) for x in (*each.inputs, y)}
    return len(others) == 1 and sum(_at(x.shape, axes)[0] for x in each.inputs) == y.shape[axes[0]]


def _pad(each: Instruction) -> bool:
    (x, fill), (y,) = each.inputs, each.outputs
    rows = zip(x.shape, y.shape, each.params["low"], each.params["step"], strict=True)
    fits = all(low >= 0 < step and low + (n - 1) * step < whole for n, whole, low, step in rows)
    return fits and _types([fill]) == [((), x.dtype)] and x.dtype == y.dtype


def _reduce(each: Instruction) -> bool:
    (x,), axes = each.inputs, each.params["axes"]
    due = [(_without(x.shape, axes), x.dtype)]
    return (
        bool(_at(x.shape, axes)) and each.params["combine"] in FOLDS and _types(each.outputs) == due
    )


def _dot(each: Instruction) -> bool:
    (y,), summed, batch = each.outputs, each.params["contracted"], each.params["batch"]
    joined = [(*own, *others) for own, others in zip(batch, summed, strict=True)]
    (x, first), (z, second) = zip(each.inputs, joined, strict=True)
    shape = (*_at(x.shape, batch[0]), *_without(x.shape, first), *_without(z.shape, second))
    are_paired = len(batch[0]) == len(batch[1]) and _at(x.shape, first) == _at(z.shape, second)
    return are_paired and y.shape == shape and x.dtype == z.dtype == y.dtype


def _fits_at(x: Tensor, part: Tensor, starts: Sequence[Tensor]) -> bool:
    rows = zip(x.shape, part.shape, starts, strict=True)
    return all(size <= n and not at.shape and at.dtype.kind in "iu" for n, size, at in rows)


def _slice_at(each: Instruction) -> bool:
    (x, *starts), (y,) = each.inputs, each.outputs
    return x.dtype == y.dtype and _fits_at(x, y, starts)


def _update_at(each: Instruction) -> bool:
    x, update, *starts = each.inputs
    is_same = _types(each.outputs) == _types([x]) and x.dtype == update.dtype
    return is_same and each.params["combine"] in (None, *FOLDS) and _fits_at(x, update, starts)


def _fits_window(window: Window, x: Tensor, indices: Tensor, values: Tensor) -> bool:
    for size, axis, whole in zip(window.sizes, window.offsets, x.shape, strict=True):
        if size != (1 if axis is None else _at(values.shape, [axis])[0]) or (
            x.size and size > whole
        ):
            return False
    own, others = ([pair[side] for pair in window.batched] for side in (0, 1))
    return (
        indices.dtype.kind in "iu"
        and indices.shape == (*_without(values.shape, window.offsets), len(window.indexed))
        and _at(x.shape, [*own, *window.indexed])[: len(own)] == _at(indices.shape[:-1], others)
    )


def _gather(each: Instruction) -> bool:
    (x, indices, fill), (y,) = each.inputs, each.outputs
    has_types = _types([fill]) == [((), x.dtype)] and x.dtype == y.dtype
    return has_types and _fits_window(each.params["window"], x, indices, y)


def _scatter(each: Instruction) -> bool:
    x, indices, values = each.inputs
    one = ((), x.dtype)
    return (
        _types(each.outputs) == _types([x])
        and x.dtype == values.dtype
        and each.params["combine"] in (None, "sub", *FOLDS)
        and all(_types(body.inputs + body.outputs) == [one, one, one] for body in each.bodies)
        and _fits_window(each.params["window"], x, indices, values)
    )


def _add_into(each: Instruction) -> bool:
    if window := each.params["window"]:
        return _fits_window(window, *each.inputs)
    sink, update, *starts = each.inputs
    return _fits_at(sink, update, starts) if starts else sink.shape == update.shape


def _scan(each: Instruction) -> bool:
    (body,), count, length = each.bodies, each.carried, each.params["length"]
    state = _types(body.inputs[:count])
    return (
        0 <= length <= MOST_ELEMENTS
        and len(state) == count
        and _types(body.outputs[:count]) == state
        and _types(each.inputs) == state + _stacked(body.inputs[count:], length)
        and _types(each.outputs) == state + _stacked(body.outputs[count:], length)
    )


def _while(each: Instruction) -> bool:
    test, body = each.bodies
    rows = (each.outputs, test.inputs, body.inputs, body.outputs)
    is_state = all(_types(row) == _types(each.inputs) for row in rows)
    return is_state and _types(test.outputs) == [((), _BOOL)]


def _cond(each: Instruction) -> bool:
    (index,) = each.inputs
    agree = (not b.inputs and _types(b.outputs) == _types(each.outputs) for b in each.bodies)
    return not index.shape and index.dtype.kind in "iu" and bool(each.bodies) and all(agree)


def _map(each: Instruction) -> bool:
    (body,), length = each.bodies, each.params["length"]
    rows = zip(each.outputs, body.outputs, each.params["folds"], strict=True)
    return (
        0 < length <= MOST_ELEMENTS
        and _types(each.inputs) == _stacked(body.inputs[: len(each.inputs)], length)
        and all(x in body.outputs for x in body.inputs[len(each.inputs) :])
        and set(each.params["folds"]) <= {None, *FOLDS}
        and all(y.shape == (own.shape if fold else (length, *own.shape)) for y, own, fold in rows)
    )


def _check(each: Instruction) -> bool:
    holds, *others = each.inputs
    is_told = isinstance(each.params["message"], str)
    return is_told and holds.dtype == _BOOL and _types(others) == _types(each.outputs)


def _call(each: Instruction) -> bool:
    callee, arrays = each.params["callee"], (*each.inputs, *each.outputs)
    is_named = len(callee) == len(CALLEE) and all(type(text) is str for text in callee)
    return is_named and all(x.size and x.dtype not in _dtypes.HALVES for x in arrays)


_RULES: dict[str, Callable[[Instruction], bool]] = {
    "add_into": _add_into,
    "arrange": lambda each: _types(each.inputs) == _types(each.outputs),
    "call": _call,
    "check": _check,
    "concatenate": _concatenate,
    "cond": _cond,
    "constant": _constant,
    "dot": _dot,
    "empty": lambda each: len(each.outputs) == 1,
    "gather": _gather,
    "iota": lambda each: 0 <= each.params["axis"] < len(each.outputs[0].shape),
    "map": _map,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "scan": _scan,
    "scatter": _scatter,
    "slice_at": _slice_at,
    "update_at": _update_at,
    "view": _view,
    "while": _while,
}
