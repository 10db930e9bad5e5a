"""What a schema that parses must still obey."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._schema.model import Array, Schema

MAX_RANK = 12  # JO_MAX_RANK of abi.h.
MAX_PARAMETERS = 64


def check(schema: Schema) -> None:
    for problem in _problems(schema):
        raise SchemaError(schema.explain(problem))


def _problems(schema: Schema) -> Iterator[str]:
    if len(schema.args) + len(schema.attrs) + len(schema.results) > MAX_PARAMETERS:
        yield f"an op has at most {MAX_PARAMETERS} arguments, attributes and results. Use a list"
    inputs = [arg.name for arg in schema.args] + [attr.name for attr in schema.attrs]
    for names in (inputs, [output.name for output in schema.outputs]):
        yield from (f"the name {n} is used twice" for n, k in Counter(names).items() if k > 1)
    if all(output.saved for output in schema.outputs):
        yield "it yields nothing. Give it a result that is not saved, or a `mut` argument"
    for earlier, arg in zip(schema.args, schema.args[1:]):
        if earlier.has_default and not arg.has_default:
            yield f"{arg.name} has no default, so it must come before {earlier.name}"
    for array in (*schema.args, *schema.results):
        yield from _array_problems(schema, array)


def _array_problems(schema: Schema, array: Array) -> Iterator[str]:
    scalars = {a.name: a.kind for a in schema.attrs if not a.is_list and not a.optional}
    variable = array.dtype.variable
    if variable and scalars.get(variable) != "dtype":
        if not variable[0].isupper() or variable == "Key":
            yield (
                f"{array.name} has the unknown dtype {variable}. Use a variable such as T, a dtype "
                f"attribute, or one of {', '.join(_dtypes.BY_NAME)}"
            )
        if not any(arg.dtype.variable == variable for arg in schema.args):
            yield f"no argument or dtype attribute gives {variable}, the dtype of {array.name}"
    if len(array.dims or ()) > MAX_RANK:
        yield f"{array.name} has more than {MAX_RANK} core dimensions"
    for attr in schema.attrs:
        if scalars.get(attr.name) != "int" and any(attr.name in s.names for s in array.dims or ()):
            yield f"{attr.name} is a size of {array.name}, so it must be an int, not {attr.type}"
    if array.fill is not None and not variable:
        dtype = array.dtype.resolve({})
        if not fits(array.fill, dtype):
            yield f"{array.name} is {dtype}, which cannot hold {array.fill}"


def fits(value: float, dtype: np.dtype) -> bool:
    """Whether a result of this dtype can be filled with the value."""
    if _dtypes.is_inexact(dtype):
        return abs(value) < 2**1023 or isinstance(value, float)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
