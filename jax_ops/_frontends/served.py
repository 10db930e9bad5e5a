"""The dtypes that an op serves, where Python code lists them."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._base import _dtypes
from jax_ops._core.definition import DTypes
from jax_ops._schema import Schema

_MAX_COMBINATIONS = 4096


def combinations(schema: Schema, listed: object, default: Sequence[np.dtype]) -> list[DTypes]:
    """`listed` holds dtypes that every variable may take, or tuples of one for each variable."""
    listed = default if listed is None else listed
    if isinstance(listed, str | type) or not isinstance(listed, Iterable):
        listed = [listed]
    entries = list(listed)
    if not entries:
        raise ValueError(schema.explain("the list of dtypes that it serves is empty"))
    count = len(schema.variables)
    shared = [_dtype(schema, entry) for entry in entries if not isinstance(entry, tuple)]
    if len(shared) ** count > _MAX_COMBINATIONS:
        problem = f"its {count} dtype variables have too many combinations. List some in dtypes="
        raise ValueError(schema.explain(problem))
    found = list(product(shared, repeat=count))
    for entry in entries:
        if not isinstance(entry, tuple):
            continue
        if len(entry) != count:
            problem = f"{entry} must hold one dtype for each of: {', '.join(schema.variables)}"
            raise ValueError(schema.explain(problem))
        found.append(tuple(_dtype(schema, item) for item in entry))
    return found


def _dtype(schema: Schema, value: object) -> np.dtype:
    try:
        if value is not None and (dtype := jnp.dtype(cast(DTypeLike, value))) in _dtypes.CODES:
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    problem = f"{value!r:.60} is none of the dtypes {', '.join(_dtypes.BY_NAME)}"
    raise TypeError(schema.explain(problem))
