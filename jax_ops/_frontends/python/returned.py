"""Checks what the user's function returned, and stores it in the results."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._core.call import ARRAY_TYPES, Shape
from jax_ops._schema import Array, Schema

Groups = Sequence[Sequence[np.ndarray]]  # The arrays of each argument or result.

_KINDS = "bifc"


class Misuse(Exception):
    """The function broke the contract of its schema."""


def store_item(schema: Schema, value: object, results: Groups) -> None:
    for spec, array, target in _pairs(schema, value, results):
        if array.shape != target.shape:
            target = _filled_part(spec, array, target, 0, target.shape)
        target[...] = array


def store_batch(
    schema: Schema, value: object, results: Groups, batch: Shape, leading: Collection[Shape]
) -> None:
    """`leading` holds the leading shapes of the arguments."""
    rank = len(batch)
    for spec, array, target in _pairs(schema, value, results):
        if array.shape == target.shape:
            target[...] = array
            continue
        due = (*batch, *target.shape[rank:])
        # A result that reads only broadcast arguments is broadcast as they are.
        if array.ndim != target.ndim or not all(
            size in [shape[axis] for shape in leading]
            for axis, size in enumerate(array.shape[:rank])
        ):
            raise _wrong_shape(spec, array, due)
        target = _filled_part(spec, array, target, rank, due)
        if spec.like:
            array = np.broadcast_to(array, due)
        summed = tuple(axis for axis in range(rank) if target.shape[axis] < array.shape[axis])
        target[...] = array.sum(summed, sum_dtype(target.dtype), keepdims=True) if summed else array


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """NumPy adds rows one after another, which in float32 loses digits."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def _filled_part(
    spec: Array, array: np.ndarray, target: np.ndarray, rank: int, due: Shape
) -> np.ndarray:
    """A result that has a fill value may come back short of its capacity."""
    core, capacity = array.shape[rank:], target.shape[rank:]
    if core == capacity:
        return target
    if spec.fill is None or len(core) != len(capacity) or any(map(int.__gt__, core, capacity)):
        raise _wrong_shape(spec, array, due)
    part: Any = (..., *map(slice, core))
    return target[part]


def _name(spec: Array) -> str:
    """As the schema has it, also for one of the arrays of a sparse result."""
    return (spec.whole or spec).name


def _wrong_shape(spec: Array, array: np.ndarray, due: Shape) -> Misuse:
    bound = "" if spec.fill is None else "at most "
    return Misuse(
        f"its function returned shape {array.shape} for {_name(spec)}, where {bound}{due} is due"
    )


def _pairs(
    schema: Schema, value: Any, results: Groups
) -> Iterator[tuple[Array, np.ndarray, np.ndarray]]:
    """Each returned array, with the result that it is for."""
    specs = schema.results
    if not specs and value is not None and not (isinstance(value, tuple) and not value):
        raise Misuse("its function must update `mut` arguments in place, and return nothing")
    if len(specs) > 1 and not (isinstance(value, tuple | list) and len(value) == len(specs)):
        got = f"{len(value)} values" if isinstance(value, tuple | list) else type(value).__name__
        names = ", ".join(_name(spec) for spec in specs)
        raise Misuse(f"its function returned {got}, but must return a tuple of: {names}")
    for spec, given, targets in zip(specs, value if len(specs) > 1 else [value], results):
        if not targets or (given is None and spec.fill is not None):
            continue
        if spec.is_list and not (isinstance(given, tuple | list) and len(given) == len(targets)):
            raise Misuse(
                f"its function must return a list of {len(targets)} arrays for {_name(spec)}"
            )
        for item, target in zip(given if spec.is_list else [given], targets):
            is_exact = type(item) is np.ndarray and item.dtype == target.dtype
            yield spec, item if is_exact else _as_array(spec, item, target.dtype), target


def _as_array(spec: Array, value: object, dtype: np.dtype) -> np.ndarray:
    """Python's numbers adapt to the result. An array may be wider, but not of another kind."""
    if isinstance(value, np.ma.MaskedArray) or not isinstance(value, ARRAY_TYPES):
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise Misuse(f"its function returned {kind} for {_name(spec)}, where an array is due")
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    is_weak = type(value) in (bool, int, float, complex)
    # A `like` result of a half type is summed in float32.
    if not _converts(array.dtype, dtype, is_weak, bool(spec.like)):
        raise Misuse(
            f"its function returned {array.dtype} for {_name(spec)}, where {dtype} is due. Convert "
            "it with .astype, or list the dtypes that the op serves in dtypes="
        )
    if dtype.kind in "iu" and array.size:
        bounds = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not bounds.min <= extreme <= bounds.max:
                raise Misuse(f"its function returned {extreme} for {_name(spec)}, which is {dtype}")
    return array


@cache
def _converts(given: np.dtype, due: np.dtype, is_weak: bool, is_sum: bool) -> bool:
    have, want = _kind(given), _kind(due)
    if is_weak:
        return 0 <= have <= want
    if is_sum and due == _dtypes.FLOAT32:
        given = _dtypes.compute(given)
    return have == want and (_KINDS[want] == "i" or given.itemsize >= due.itemsize)


def _kind(dtype: np.dtype) -> int:
    return _KINDS.find("f" if dtype in _dtypes.HALVES else dtype.kind.replace("u", "i"))
