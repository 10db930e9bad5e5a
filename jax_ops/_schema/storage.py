"""Replaces each sparse array of a schema with dense parts, so that the primitive sees no others.

    a: csr(c) T[m, n]    a_data: T[c]      a_indices: int32[c]   a_indptr: int32[m + 1]
    a: rows(c) T[m, n]   a_data: T[c, n]   a_indices: int32[c]   a_count: int32

A fourth part, `a: bool[0, m, n]`, is empty. It carries the matrix's shape, which so takes part in
size checks and shape inference as any other array's does. A `like` result has only its data.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

from jax_ops._base.errors import SchemaError
from jax_ops._schema.model import Array, DTypeSpec, Schema
from jax_ops._schema.sizes import Size

PARTS = {
    "csr": ("data", "indices", "indptr", "shape"),
    "rows": ("data", "indices", "count", "shape"),
}

# What tells overloads apart: the position and storage of each sparse argument.
Key = tuple[tuple[int, str], ...]


def key_of(kinds: Iterable[str | None]) -> Key:
    return tuple((position, kind) for position, kind in enumerate(kinds) if kind)


def key(schema: Schema) -> Key:
    return key_of(arg.storage.kind if arg.storage else None for arg in schema.declared.args)


def values_of(schema: Schema, name: str) -> str:
    """The name of the dense argument that holds the values of the argument `name`."""
    is_sparse = any(arg.name == name and arg.storage for arg in schema.declared.args)
    return f"{name}_data" if is_sparse else name


def expand(schema: Schema) -> Schema:
    def parts(arrays: tuple[Array, ...], is_result: bool) -> tuple[Array, ...]:
        return tuple(part for array in arrays for part in _parts(schema, array, is_result))

    return replace(schema, args=parts(schema.args, False), results=parts(schema.results, True))


def _parts(schema: Schema, array: Array, is_result: bool) -> Iterator[Array]:
    if not array.storage:
        yield array
        return
    for problem in _problems(array):
        raise SchemaError(schema.explain(f"{array.name} is sparse, so {problem}"))
    kind, index = array.storage.kind, array.storage.index
    rows, columns = array.dims or ()
    if array.like:
        capacity = _own_capacity(next(arg for arg in schema.args if arg.name == array.like))
    else:
        capacity = _result_capacity(schema, array) if is_result else _own_capacity(array)

    def part(name: str, dtype: DTypeSpec, *dims: Size) -> Array:
        # Filled with zeros, a result that the kernel leaves alone is an empty matrix.
        fill = 0 if is_result and not array.like else None
        return Array(f"{array.name}_{name}", dtype, dims, fill=fill, whole=array, part=name)

    data = part("data", array.dtype, capacity, *[columns] * (kind == "rows"))
    if array.like:
        yield replace(data, like=f"{array.like}_data")
        return
    yield data
    yield part("indices", index, capacity)
    yield part("indptr", index, _plus(rows, Size(1))) if kind == "csr" else part("count", index)
    shape = part("shape", DTypeSpec("bool"), Size(0), rows, columns)
    yield replace(shape, name=array.name, fill=None)


def _problems(array: Array) -> Iterator[str]:
    assert array.storage
    if len(array.dims or ()) != 2:
        yield "it must have two dimensions"
    if array.mut:
        yield f"it cannot be `mut`. Return its new values as a result `like {array.name}`"
    if array.optional or array.is_list:
        yield "it cannot be optional or a list. Declare an overload for each case"
    if array.saved or array.fill is not None:
        yield "it cannot be saved or filled"
    if not array.storage.index.variable and array.storage.index.name not in ("int32", "int64"):
        yield "its indices must be int32, int64 or a dtype variable"


def _plus(left: Size, right: Size) -> Size:
    return Size("+", (left, right))


def _own_capacity(arg: Array) -> Size:
    assert arg.storage
    return arg.storage.capacity or Size(f"{arg.name}_capacity")


def _result_capacity(schema: Schema, result: Array) -> Size:
    """Unless the schema says, there is room for all that the arguments of its storage hold."""
    assert result.storage and result.dims
    if result.storage.capacity:
        return result.storage.capacity
    kind, rows = result.storage.kind, result.dims[0]
    peers = [arg for arg in schema.args if arg.storage and arg.storage.kind == kind]
    if kind == "rows":
        peers = [arg for arg in peers if arg.dims and arg.dims[0] == rows]
    if peers:
        return reduce(_plus, map(_own_capacity, peers))
    if kind == "rows":
        return rows
    problem = f"nothing gives the capacity of {result.name}. Write it as a size, as in csr(2 * m)"
    raise SchemaError(schema.explain(problem))
