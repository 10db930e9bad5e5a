"""Gives the function of a Python op SciPy matrices, and takes such matrices back."""

from collections.abc import Mapping, Sequence

import numpy as np

from jax_ops._base.errors import SchemaError
from jax_ops._core import scipy_matrices
from jax_ops._core.definition import UserFunction
from jax_ops._core.storage import Value, groups
from jax_ops._frontends.python.returned import Misuse
from jax_ops._schema import Array, Schema, Size

_READERS = {"csr": scipy_matrices.from_csr, "rows": scipy_matrices.from_rows}
_WRITERS = {"csr": scipy_matrices.to_csr, "rows": scipy_matrices.to_rows}


def on_parts(schema: Schema, function: UserFunction, batched: bool) -> UserFunction:
    """The function for the dense parts that `schema` has in place of sparse arrays."""
    declared = schema.declared
    if batched:
        raise SchemaError(schema.explain("SciPy has no batches of matrices. Leave out batched="))
    specs = declared.results

    def adapted(*parts: Value, **attrs: Value) -> Value:
        grouped = zip(declared.args, groups(declared.args, parts))
        inputs = {arg.name: _argument(arg, group) for arg, group in grouped}
        orders = _orders_that_matter(declared, inputs)
        value = function(*inputs.values(), **attrs)
        for name, order in orders.items():
            if not _same(order, _order(inputs[name])):
                raise Misuse(
                    f"its function reordered the entries of {name}, as SciPy does in place for "
                    f"{name}.max() and others, so values no longer match their places. Call such "
                    f"methods on {name}.copy(), or pass the op {name}.sum_duplicates()"
                )
        if not specs:
            return value
        if len(specs) > 1 and not (isinstance(value, tuple | list) and len(value) == len(specs)):
            names = ", ".join(spec.name for spec in specs)
            raise Misuse(f"its function must return a tuple of: {names}")
        arrays = dict(zip((arg.name for arg in schema.args), parts))
        sizes = _sizes(schema, parts, attrs)
        flat = []
        for spec, given in zip(specs, value if len(specs) > 1 else [value]):
            if spec.storage and spec.like:
                flat.append(_padded_values(spec, given, arrays))
            else:
                flat += _result_parts(schema, spec, given, sizes) if spec.storage else [given]
        return flat[0] if len(flat) == 1 else tuple(flat)

    adapted.__qualname__ = getattr(function, "__qualname__", schema.name)
    return adapted


def _argument(spec: Array, parts: list[Value]) -> Value:
    if not spec.storage:
        return parts[0]
    data, indices, ends, shape = parts
    label = f"{spec.name} is malformed"
    try:
        return _READERS[spec.storage.kind](label, data, indices, ends, shape.shape[1:])
    except ValueError as error:
        raise Misuse(str(error)) from None


def _order(matrix: Value) -> Sequence[np.ndarray]:
    return matrix.coords if matrix.format == "coo" else (matrix.indices, matrix.indptr)


def _same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(map(np.array_equal, first, second))


def _orders_that_matter(declared: Schema, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """The structures of the arguments whose entries another array matches one by one.

    That is a `like` result, or a dense array that is as long as the capacity. An argument with the
    structure of such a one, as its cotangent has, counts too.
    """
    arrays = (*declared.args, *declared.results)
    lengths = {dim for array in arrays if not array.storage for dim in array.dims or ()}
    liked = {result.like for result in declared.results}
    orders = {arg.name: _order(inputs[arg.name]) for arg in declared.args if arg.storage}
    matched = [
        orders[arg.name]
        for arg in declared.args
        if arg.storage and (arg.name in liked or arg.storage.capacity in lengths)
    ]
    return {
        name: [x.copy() for x in order]
        for name, order in orders.items()
        if any(_same(order, other) for other in matched)
    }


def _sizes(schema: Schema, parts: Sequence[Value], attrs: Mapping[str, Value]) -> dict[str, Value]:
    sizes = dict(attrs)
    for arg, part in zip(schema.args, parts):
        if isinstance(array := part[0] if arg.is_list and part else part, np.ndarray):
            sizes |= {dim.name: size for dim, size in zip(arg.dims or (), array.shape) if dim.name}
    return sizes


def _result_parts(
    schema: Schema, spec: Array, value: Value, sizes: Mapping[str, int]
) -> list[Value]:
    def known(size: Size) -> int | None:
        # One that only a shape function gives is checked when the parts are stored.
        return size.evaluate(sizes) if size.names <= sizes.keys() else None

    assert spec.storage and spec.dims
    label = f"its result {spec.name}"
    (room,) = next(x.dims or () for x in schema.results if x.name == f"{spec.name}_indices")
    try:
        parts = _WRITERS[spec.storage.kind](label, value, known(room))
    except (TypeError, ValueError) as error:
        raise Misuse(str(error)) from None
    due = tuple(map(known, spec.dims))
    if None not in due and value.shape != due:
        raise Misuse(f"{label} has shape {value.shape}, where {due} is due")
    return [*parts, np.empty((0, *value.shape), bool)]


def _padded_values(spec: Array, values: Value, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """A matrix that SciPy made need not have its argument's order, so these are plain values."""
    like, indptr = arrays[f"{spec.like}_data"], arrays.get(f"{spec.like}_indptr")
    size = like.shape[1] * arrays[f"{spec.like}_count"] if indptr is None else indptr[-1]
    if not isinstance(values, np.ndarray) or values.shape != (size,):
        due = f"an array of the {size} values, as {spec.like}.data lists them"
        raise Misuse(f"its function must return {spec.name} as {due}")
    return np.pad(values, (0, like.size - size)).reshape(like.shape)
