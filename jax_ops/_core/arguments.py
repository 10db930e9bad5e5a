"""Checks the arguments of a call against the schema, and brings them into canonical form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes
from jax_ops._core import keys, promotion, results
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import ARRAY_TYPES, Call, Shape
from jax_ops._core.definition import Definition
from jax_ops._schema import Array, Schema
from jax_ops._schema.checks import MAX_RANK


@dataclass
class Operand:
    spec: Array
    label: str  # As errors name it: `x`, or `xs[2]`.
    array: jax.Array

    @property
    def core_rank(self) -> int:
        return self.array.ndim if self.spec.dims is None else len(self.spec.dims)

    @property
    def leading(self) -> Shape:
        return self.array.shape[: self.array.ndim - self.core_rank]

    @property
    def core(self) -> Shape:
        return self.array.shape[self.array.ndim - self.core_rank :]


def prepare(
    op: Definition, args: Sequence[Any], attrs: Attrs
) -> tuple[Call, list[jax.Array], list[Shape | None]]:
    """Returns the call, its operands, and the shape that the caller is due for `like` results."""
    schema = op.schema
    groups = [
        _operands(schema, spec, value) for spec, value in zip(schema.args, padded(schema, args))
    ]
    operands = [operand for group in groups for operand in group]
    dtypes = promotion.bind_dtypes(op, [(o.spec, o.label, o.array) for o in operands], attrs)
    variables = dict(zip(schema.variables, dtypes))
    for operand in operands:
        dtype = operand.spec.dtype.resolve(variables)
        operand.array = jax.lax.convert_element_type(operand.array, dtype)

    sizes = _bind_sizes(schema, operands, attrs)
    batch = _broadcast(schema, operands)
    items = [[jax.ShapeDtypeStruct(o.core, o.array.dtype) for o in group] for group in groups]
    counts, found = results.infer(op, items, attrs, sizes, variables)
    _check_sizes(schema, operands, sizes)

    call = Call(
        op, attrs, dtypes, tuple(sizes.items()), tuple(map(len, groups)), counts, found, len(batch)
    )
    arrays = [jnp.expand_dims(o.array, range(len(batch) - len(o.leading))) for o in operands]
    shapes = [None if r.source is None else operands[r.source].array.shape for r in found]
    return call, arrays, shapes


def padded(schema: Schema, args: Sequence[Any]) -> tuple[Any, ...]:
    """One value for each argument, with None for the optional ones left out."""
    if len(args) > len(schema.args):
        hint = ". Give attributes by keyword" if schema.attrs else ""
        problem = f"it takes {len(schema.args)} array arguments, but got {len(args)}{hint}"
        raise TypeError(schema.explain(problem))
    for spec in schema.args[len(args) :]:
        if not spec.has_default:
            raise TypeError(schema.explain(f"the argument {spec.name} is missing"))
    return (*args, *[None] * (len(schema.args) - len(args)))


def check_types(schema: Schema, args: Sequence[Any]) -> None:
    """Raises where an argument is not made of arrays."""
    for spec, value in zip(schema.args, padded(schema, args)):
        _operands(schema, spec, value)


def _operands(schema: Schema, spec: Array, value: object) -> list[Operand]:
    if value is None and spec.optional:
        return []
    if not spec.is_list:
        return [_operand(schema, spec, spec.name, value)]
    if not isinstance(value, list | tuple):
        problem = f"{spec.name} must be a list of arrays, not {type(value).__name__}"
        raise TypeError(schema.explain(problem))
    return [_operand(schema, spec, f"{spec.name}[{k}]", item) for k, item in enumerate(value)]


def _operand(schema: Schema, spec: Array, label: str, value: object) -> Operand:
    if not isinstance(value, ARRAY_TYPES):
        kind = "None" if value is None else type(value).__name__
        hint = ". Convert it with jnp.asarray" if isinstance(value, list | tuple) else ""
        raise TypeError(schema.explain(f"{label} must be an array, not {kind}{hint}"))
    try:
        array = jnp.asarray(value)
    except (TypeError, OverflowError) as error:
        raise TypeError(schema.explain(f"{label} is no array that JAX takes: {error}")) from None
    if spec.key:
        array = keys.words(schema, label, array)
    if array.dtype not in _dtypes.CODES:
        problem = f"{label} is {array.dtype}, which no op takes. Convert it with .astype"
        raise TypeError(schema.explain(problem))
    operand = Operand(spec, label, array)
    if array.ndim < operand.core_rank:
        problem = (
            f"{label} has shape {array.shape}, but needs at least {operand.core_rank} dimensions"
        )
        raise ValueError(schema.explain(problem))
    if max(operand.core_rank, len(operand.leading)) > MAX_RANK:
        problem = f"{label} has more than {MAX_RANK} leading or core dimensions. Reshape it"
        raise ValueError(schema.explain(problem))
    return operand


def _bind_sizes(schema: Schema, operands: Sequence[Operand], attrs: Attrs) -> dict[str, Any]:
    scalars = (a for a in schema.attrs if a.kind == "int" and not a.is_list and not a.optional)
    sizes: dict[str, Any] = {attr.name: attrs[attr.name] for attr in scalars}
    owners = dict.fromkeys(sizes, "the call")
    for operand in operands:
        for dim, size in zip(operand.spec.dims or (), operand.core):
            if not dim.name:
                continue
            owner = owners.setdefault(dim.name, operand.label)
            if sizes.setdefault(dim.name, size) != size:
                problem = (
                    f"{operand.label} has {dim}={size}, but {owner} has {dim}={sizes[dim.name]}"
                )
                raise ValueError(schema.explain(problem))
    return sizes


def _check_sizes(schema: Schema, operands: Sequence[Operand], sizes: dict[str, Any]) -> None:
    for operand in operands:
        if operand.spec.dims is None or operand.spec.key:
            continue
        due = results.evaluate(schema, operand.label, operand.spec.dims, sizes)
        if due != operand.core:
            problem = f"{operand.label} has shape {operand.array.shape}, but must end in {due}"
            raise ValueError(schema.explain(problem))


def _broadcast(schema: Schema, operands: Sequence[Operand]) -> Shape:
    batch: Shape = ()
    for k, operand in enumerate(operands):
        try:
            batch = jnp.broadcast_shapes(batch, operand.leading)
        except (TypeError, ValueError):
            others = ", ".join(f"{o.label} has {o.leading}" for o in operands[:k] if o.leading)
            problem = (
                f"{operand.label} has leading dimensions {operand.leading}, but {others}; "
                "they do not broadcast"
            )
            raise ValueError(schema.explain(problem)) from None
    if batch and any(output.dims is None for output in schema.outputs):
        label = next(operand.label for operand in operands if operand.leading)
        problem = f"{label} has leading dimensions, which an op with a `[...]` result cannot take"
        raise ValueError(schema.explain(f"{problem}. Use jax.vmap"))
    for operand in operands:
        if (
            operand.spec.mut
            and (1,) * (len(batch) - len(operand.leading)) + operand.leading != batch
        ):
            problem = (
                f"{operand.label} is updated in place, so it cannot be broadcast from leading "
                f"dimensions {operand.leading} to {batch}. Use jnp.broadcast_to"
            )
            raise ValueError(schema.explain(problem))
    return batch
