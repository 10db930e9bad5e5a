"""Storage as a property of an argument: a sparse matrix travels as its dense parts.

`_schema/storage.py` lists the parts. For a dense array, splitting and joining change nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._schema import Array, Schema
from jax_ops._schema.storage import PARTS

# What a caller gives or gets for one array of a schema: an array, a list, a matrix or None.
Value = Any


class SparseValue(Protocol):
    data: jax.Array
    shape: tuple[int, int]

    @property
    def _leaves(self) -> tuple[jax.Array, ...]: ...
    @classmethod
    def tree_unflatten(cls, shape: Sequence[int], leaves: Sequence[jax.Array]) -> Self: ...
    def _with(self, data: jax.Array) -> Self: ...
    def _fits(self, dtype: np.dtype) -> bool: ...
    def _narrowed(self) -> Self: ...


TYPES: dict[str, type[SparseValue]] = {}  # jax_ops.sparse adds its classes.


def kind_of(value: Value) -> str | None:
    return next((kind for kind, cls in TYPES.items() if isinstance(value, cls)), None)


def width(spec: Array) -> int:
    return len(PARTS[spec.storage.kind]) if spec.storage and not spec.like else 1


def groups(specs: Sequence[Array], parts: Iterable[Value]) -> list[list[Value]]:
    """The parts of each array."""
    items = iter(parts)
    return [[next(items) for _ in range(width(spec))] for spec in specs]


def join(
    specs: Sequence[Array], parts: Iterable[Value], inputs: Mapping[str, Value] | None = None
) -> tuple[Value, ...]:
    """One value for each of `specs`. A `like` result takes its structure from `inputs`."""

    def joined(spec: Array, own: list[Value]) -> Value:
        if not spec.storage or own[0] is None:
            return own[0]
        if spec.like and inputs:
            return inputs[spec.like]._with(own[0])
        return TYPES[spec.storage.kind].tree_unflatten(own[-1].shape[-2:], own[:-1])

    return tuple(map(joined, specs, groups(specs, parts)))


def split_inputs(schema: Schema, inputs: Sequence[Value]) -> list[Value]:
    if not schema.is_sparse:
        return list(inputs)
    return [
        x for arg, value in zip(schema.declared.args, inputs) for x in split(schema, arg, value)
    ]


def split(schema: Schema, spec: Array, value: Value) -> list[Value]:
    if not spec.storage:
        if kind_of(value):
            problem = f"{spec.name} must be dense, not {type(value).__name__}. Use .to_dense()"
            raise TypeError(schema.explain(problem))
        return [value]
    if kind_of(value) != spec.storage.kind:
        name = f"jax_ops.sparse.{TYPES[spec.storage.kind].__name__}"
        problem = f"{spec.name} must be a {name}, not {type(value).__name__}"
        raise TypeError(schema.explain(f"{problem}. Use its from_dense or from_scipy"))
    if spec.storage.index.name == "int32" and value.indices.dtype != np.int32:
        require_fit(schema, spec, value, np.dtype(np.int32))
        value = value._narrowed()
    shape = (0, *value.shape)
    is_symbolic = any(map(jax.export.is_symbolic_dim, shape))
    return [*value._leaves, jnp.zeros(shape, bool) if is_symbolic else np.zeros(shape, bool)]


def require_fit(schema: Schema, spec: Array, matrix: SparseValue, dtype: np.dtype) -> None:
    if spec.storage and not matrix._fits(dtype):
        problem = f"{spec.name} is too large for {dtype} indices"
        raise ValueError(schema.explain(f"{problem}. Declare it as {spec.storage.kind}[int64]"))


def values_of(schema: Schema, spec: Array, given: Value, primal: Value, source: str) -> Value:
    """The values of what `source` gave, which if sparse must have the structure of `primal`."""
    if not kind_of(given):
        return given
    if not spec.storage:
        problem = f"{source} gives a sparse matrix for {spec.name}. Use .to_dense()"
        raise TypeError(schema.explain(problem))
    if any(a is not b for a, b in zip(given._leaves[1:], primal._leaves[1:])):
        problem = (
            f"{source} gives a matrix that need not have the structure of {spec.name}. "
            f"Return {spec.name}.with_data(values), or the values alone"
        )
        raise TypeError(schema.explain(problem))
    return given.data
