"""Gives the function of a Python op SciPy matrices, and takes such matrices back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_ops._errors import SchemaError
from jax_ops._python.returned import Misuse
from jax_ops._schema import Array, Schema
from jax_ops.sparse import _scipy
from jax_ops.sparse._op import groups

_READERS = {"csr": _scipy.from_csr, "rows": _scipy.from_rows}
_WRITERS = {"csr": _scipy.to_csr, "rows": _scipy.to_rows}


def on_parts(schema: Schema, function: Callable[..., Any], batched: bool) -> Callable[..., Any]:
    """The function for the dense parts that `schema` has in place of sparse arrays."""
    declared = schema.declared
    if batched:
        raise SchemaError(schema.explain("SciPy has no batches of matrices. Leave out batched="))
    specs = declared.results

    def adapted(*parts: Any, **attrs: Any) -> Any:
        value = function(*map(_argument, declared.args, groups(declared.args, parts)), **attrs)
        if not specs:
            return value
        if len(specs) > 1 and not (isinstance(value, tuple | list) and len(value) == len(specs)):
            names = ", ".join(spec.name for spec in specs)
            raise Misuse(f"its function must return a tuple of: {names}")
        arrays = dict(zip((arg.name for arg in schema.args), parts))
        pairs = zip(specs, value if len(specs) > 1 else [value])
        flat = [part for spec, given in pairs for part in _result(spec, given, arrays)]
        return flat[0] if len(flat) == 1 else tuple(flat)

    adapted.__qualname__ = getattr(function, "__qualname__", schema.name)
    return adapted


def _argument(spec: Array, parts: list[Any]) -> Any:
    if not spec.storage:
        return parts[0]
    data, indices, ends, shape = parts
    label = f"{spec.name} is malformed"
    try:
        return _READERS[spec.storage.kind](label, data, indices, ends, shape.shape[1:])
    except ValueError as error:
        raise Misuse(str(error)) from None


def _result(spec: Array, value: Any, arrays: dict[str, Any]) -> list[Any]:
    if not spec.storage:
        return [value]
    if spec.like:
        return [_padded_values(spec, value, arrays)]
    try:
        parts = _WRITERS[spec.storage.kind](f"its result {spec.name}", value, None)
    except (TypeError, ValueError) as error:
        raise Misuse(str(error)) from None
    # The parts may be short of the capacity, since the results are filled.
    return [*parts, np.empty((0, *value.shape), bool)]


def _padded_values(spec: Array, values: Any, arrays: dict[str, Any]) -> np.ndarray:
    """A matrix that SciPy made need not have its argument's order, so these are plain values."""
    like, indptr = arrays[f"{spec.like}_data"], arrays.get(f"{spec.like}_indptr")
    size = like.shape[1] * arrays[f"{spec.like}_count"] if indptr is None else indptr[-1]
    if not isinstance(values, np.ndarray) or values.shape != (size,):
        due = f"an array of the {size} values, as {spec.like}.data lists them"
        raise Misuse(f"its function must return {spec.name} as {due}")
    return np.pad(values, (0, like.size - size)).reshape(like.shape)
