"""Checks an attribute's value against its declared type, and gives it one canonical form."""

import numbers
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._schema.model import Attribute


def canonical(attr: Attribute, value: object) -> Any:
    """Returns None, a Python scalar, a dtype or a tuple. Raises TypeError or ValueError."""
    if value is None and attr.optional:
        return None
    value = _concrete(attr, value)
    if not attr.is_list:
        return _scalar(attr, value)
    if not isinstance(value, list | tuple | range):
        raise _mismatch(attr, value)
    return tuple(_scalar(attr, _concrete(attr, item)) for item in value)


def _concrete(attr: Attribute, value: object) -> object:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"the attribute {attr.name} is traced, but an attribute is part of the compiled "
            "program. Declare it as an array argument, or keep it static"
        )
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def _scalar(attr: Attribute, value: object) -> object:
    is_bool = isinstance(value, bool)
    if attr.kind == "bool" and is_bool:
        return value
    if attr.kind == "int" and isinstance(value, numbers.Integral) and not is_bool:
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"the attribute {attr.name} does not fit in 64 bits")
        return int(value)
    if attr.kind == "float" and isinstance(value, numbers.Real) and not is_bool:
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"the attribute {attr.name} is too large for a float") from None
    if attr.kind == "str" and isinstance(value, str):
        if any("\ud800" <= letter <= "\udfff" for letter in value):
            raise ValueError(f"the attribute {attr.name} is not valid Unicode")
        return str(value)
    if attr.kind == "dtype" and value is not None:
        try:
            dtype = jnp.dtype(cast(DTypeLike, value))
        except (TypeError, ValueError, SyntaxError):
            raise _mismatch(attr, value) from None
        if dtype in _dtypes.CODES:
            return dtype
    raise _mismatch(attr, value)


def _mismatch(attr: Attribute, value: object) -> TypeError:
    return TypeError(f"the attribute {attr.name} must be {attr.type}, not {value!r:.60}")
