"""Infers the core shapes and dtypes of a call's results, from the schema and shape functions."""

import numbers
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Result, Shape
from jax_ops._core.definition import Definition
from jax_ops._schema import Array, Schema, Size
from jax_ops._schema.checks import MAX_RANK, fits

Items = Sequence[
    Sequence[jax.ShapeDtypeStruct]
]  # For each argument, the type of its arrays' items.


def infer(
    op: Definition,
    items: Items,
    attrs: Attrs,
    sizes: dict[str, Any],
    variables: Mapping[str, np.dtype],
) -> tuple[tuple[int, ...], tuple[Result, ...]]:
    """Returns how many arrays each output has, and the arrays. Adds to `sizes`."""
    schema = op.schema
    answers = _ask(op, items, attrs, sizes)
    starts = dict(zip((arg.name for arg in schema.args), accumulate(map(len, items), initial=0)))
    by_name = dict(zip((arg.name for arg in schema.args), items))
    counts, found = [], []
    for spec in schema.outputs:
        dtype = spec.dtype.resolve(variables)
        if spec.fill is not None and not fits(spec.fill, dtype):
            raise TypeError(schema.explain(f"{spec.name} is {dtype}, and cannot hold {spec.fill}"))
        source = spec.name if spec.mut else spec.like
        if spec.name in answers and answers[spec.name] is None:
            if not (spec.optional or spec.like):
                problem = f"the shape function leaves out {spec.name}, which is not `| None`"
                raise ValueError(schema.explain(problem))
            group = []
        elif source:
            pairs = enumerate(by_name[source], start=starts[source])
            group = [Result(spec, item.shape, dtype, operand) for operand, item in pairs]
        else:
            shapes = _shapes(schema, spec, answers.get(spec.name), items, sizes)
            group = [Result(spec, shape, dtype) for shape in shapes]
        counts.append(len(group))
        found += group
    return tuple(counts), tuple(found)


def evaluate(schema: Schema, label: str, dims: Sequence[Size], sizes: Mapping[str, Any]) -> Shape:
    shape = []
    for dim in dims:
        if unknown := sorted(dim.names - sizes.keys()):
            problem = (
                f"nothing gives {unknown[0]}, a size of {label}. It must be a dimension of an "
                "argument that is present, an int attribute, or come from a shape function"
            )
            raise ValueError(schema.explain(problem))
        try:
            size = dim.evaluate(sizes)
        except ZeroDivisionError:
            raise ValueError(schema.explain(f"the size {dim} of {label} divides by 0")) from None
        if isinstance(size, int) and not 0 <= size < 2**62:
            raise ValueError(schema.explain(f"{label} would have the size {dim} = {size}"))
        shape.append(size)
    return tuple(shape)


def _ask(op: Definition, items: Items, attrs: Attrs, sizes: dict[str, Any]) -> dict[str, Any]:
    """Runs the shape functions. Sizes go into `sizes`, and the rest is returned by result."""
    schema = op.schema
    names = {n for a in (*schema.args, *schema.results) for dim in a.dims or () for n in dim.names}
    answers = {}
    for function in op.shape_functions:
        answer = function(items, attrs, sizes)
        if not isinstance(answer, Mapping | None):
            problem = f"a shape function returns a dict or None, not {type(answer).__name__}"
            raise TypeError(schema.explain(problem))
        for name, value in (answer or {}).items():
            if name in names:
                if sizes.setdefault(name, _size(schema, name, value)) != value:
                    problem = f"the shape function gives {name}={value}, but it is {sizes[name]}"
                    raise ValueError(schema.explain(problem))
            elif any(name == result.name for result in schema.results):
                answers[name] = value
            else:
                problem = f"the shape function gives {name!r}, which is no size or result"
                raise ValueError(schema.explain(problem))
    return answers


def _size(schema: Schema, name: str, value: Any) -> Any:
    if jax.export.is_symbolic_dim(value):
        return value
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        problem = f"the shape function gives {value!r} for {name}, where a size is due"
        raise ValueError(schema.explain(problem))
    return int(value)


def _shapes(
    schema: Schema, spec: Array, answer: object, items: Items, sizes: Mapping[str, Any]
) -> list[Shape]:
    if spec.dims is not None:
        if spec.is_list and answer is None:
            problem = f"{spec.name} is a list, so a shape function must give its length"
            raise ValueError(schema.explain(problem))
        if not spec.is_list and answer not in (None, True):
            problem = f"the schema gives the shape of {spec.name}, so the shape function must not"
            raise ValueError(schema.explain(problem))
        count = _size(schema, spec.name, answer) if spec.is_list else 1
        return [evaluate(schema, spec.name, spec.dims, sizes)] * count
    if answer is None:
        for arg, group in zip(schema.args, items):
            if arg.dims is None and arg.is_list == spec.is_list and (group or arg.is_list):
                return [item.shape for item in group]
        raise ValueError(schema.explain(f"a shape function must give the shape of {spec.name}"))
    shapes = answer if spec.is_list else [answer]
    if not isinstance(shapes, list | tuple) or not all(
        isinstance(shape, list | tuple) and len(shape) <= MAX_RANK for shape in shapes
    ):
        due = "a list of shapes" if spec.is_list else "a shape"
        problem = f"the shape function gives {answer!r} for {spec.name}, where {due} is due"
        raise ValueError(schema.explain(f"{problem}, of rank {MAX_RANK} at most"))
    return [tuple(_size(schema, spec.name, size) for size in shape) for shape in shapes]
