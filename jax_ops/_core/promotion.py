"""Finds the dtype that each variable of a schema stands for in a call."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Definition, DTypes
from jax_ops._schema import Array

Given = tuple[Array, str, jax.Array]  # An argument, its label and its array.

_KIND_ORDER: tuple[DTypeLike, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def bind_dtypes(op: Definition, given: Sequence[Given], attrs: Attrs) -> DTypes:
    """The dtypes of a kernel that serves the call. Raises TypeError if none does."""
    schema = op.schema
    options = [_options(op, variable, given, attrs) for variable in schema.variables]
    served = [d for d in op.served if all(x in allowed for x, allowed in zip(d, options))]
    if not served:
        asked = ", ".join(
            f"{name}={allowed[0]}" for name, allowed in zip(schema.variables, options)
        )
        labels = ", ".join(
            f"{label} is {x.dtype}" for spec, label, x in given if spec.dtype.variable
        )
        known = "; ".join(", ".join(map(str, dtypes)) for dtypes in op.served)
        problem = f"no kernel serves {asked} ({labels or 'from attributes'}). Convert with .astype"
        raise TypeError(schema.explain(f"{problem} to one of: {known}"))
    dtypes = min(served, key=lambda d: [allowed.index(x) for x, allowed in zip(d, options)])

    variables = dict(zip(schema.variables, dtypes))
    for spec in (*(spec for spec, _, _ in given), *schema.results):
        dtype = spec.dtype.resolve(variables)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            problem = (
                f"{spec.name} is {dtype}, which needs jax.config.update('jax_enable_x64', True)"
            )
            raise TypeError(schema.explain(problem))
    for spec, label, array in given:
        dtype = spec.dtype.resolve(variables)
        if spec.mut and array.dtype != dtype and not array.weak_type:
            problem = (
                f"{label} is {array.dtype} and is updated in place, so it cannot become {dtype}"
            )
            raise TypeError(schema.explain(f"{problem}. Give the other arguments its dtype"))
        if not _converts(array, dtype):
            problem = f"{label} is {array.dtype}, but must be {dtype}. Convert it with .astype"
            raise TypeError(schema.explain(problem))
    return dtypes


def _options(op: Definition, name: str, given: Sequence[Given], attrs: Attrs) -> list[np.dtype]:
    """What a variable may stand for, best first."""
    if isinstance(attrs.get(name), np.dtype):
        return [attrs[name]]
    usual = [jax.dtypes.canonicalize_dtype(each) for each in (float, int, complex)]
    anything = [*usual, *map(jax.dtypes.canonicalize_dtype, _dtypes.CODES)]
    mine = [(spec.dtype, array) for spec, _, array in given if spec.dtype.variable == name]
    arrays = [array for spec, array in mine if not spec.tie]
    if not arrays:
        exact = [d for d in anything if all(s.resolve({name: d}) == x.dtype for s, x in mine)]
        return exact + anything
    try:
        promoted = jnp.result_type(*arrays)
    except ValueError as error:
        raise TypeError(
            op.schema.explain(f"the arguments of dtype {name} differ: {error}")
        ) from None
    if not all(array.weak_type for array in arrays):
        return [promoted]
    # Python numbers take on whatever dtype the kernels have.
    return [promoted, *(dtype for dtype in anything if kind(dtype) >= kind(promoted))]


def kind(dtype: np.dtype) -> int:
    return next(k for k, each in enumerate(_KIND_ORDER) if jnp.issubdtype(dtype, each))


def _converts(array: jax.Array, dtype: np.dtype) -> bool:
    if array.weak_type or array.dtype == dtype:
        return kind(array.dtype) <= kind(dtype)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(array.dtype, dtype) == dtype
