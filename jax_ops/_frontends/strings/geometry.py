"""The grid, block and shared memory of one item, as arithmetic on the schema's sizes."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from jax_ops._base.errors import SchemaError
from jax_ops._core import results
from jax_ops._schema import Schema, Size, parse_size

Extent = int | str
Extents = Extent | tuple[Extent, ...]

# CUDA's limits, which every GPU shares. That on shared memory is the driver's to report.
_MOST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "shared_bytes": (2**31 - 1,)}
_MOST_THREADS = 1024


def size_names(schema: Schema) -> list[str]:
    """The sizes that a kernel may ask for. `x_size` counts the elements of `x: T[...]`."""
    arrays = (*schema.args, *schema.results)
    names = {name for array in arrays for dim in array.dims or () for name in dim.names}
    names |= {f"{arg.name}_size" for arg in schema.args if arg.dims is None}
    return sorted(names - {attr.name for attr in schema.attrs})


class Geometry:
    def __init__(self, schema: Schema, grid: Extents, block: Extents, shared_bytes: Extent) -> None:
        self._schema = schema
        given = {"grid": grid, "block": block, "shared_bytes": shared_bytes}
        self._sizes = {what: self._parse(what, value) for what, value in given.items()}
        self.has_z = len(self._sizes["grid"]) == 3
        self.check({})

    def sizes(self) -> list[Size]:
        """Three for the grid, three for the block, and the shared bytes."""
        padded = ([*self._sizes[what], Size(1), Size(1)][: len(_MOST[what])] for what in _MOST)
        return [size for sizes in padded for size in sizes]

    def check(self, known: Mapping[str, Any]) -> None:
        """Holds what `known` decides within CUDA's limits."""
        for what, sizes in self._sizes.items():
            if any(size.names - known.keys() for size in sizes):
                continue
            values = results.evaluate(self._schema, f"its {what}", sizes, known)
            too_many = what == "block" and math.prod(values) > _MOST_THREADS
            if too_many or any(value > most for value, most in zip(values, _MOST[what])):
                threads = f", and {_MOST_THREADS} threads in all" * (what == "block")
                problem = (
                    f"its {what} would be {values}, where CUDA allows {_MOST[what]}{threads}. "
                    "Cap it with min(), and let each thread loop"
                )
                raise ValueError(self._schema.explain(problem))

    def _parse(self, what: str, value: Any) -> list[Size]:
        schema = self._schema
        items = list(value) if isinstance(value, tuple | list) else [value]
        if not 1 <= len(items) <= len(_MOST[what]) or not all(
            isinstance(item, str | numbers.Integral) for item in items
        ):
            tuples = ", or a tuple of up to three" * (what != "shared_bytes")
            problem = (
                f'{what} is {value!r:.60}, but must be an int or a size such as "2 * n"{tuples}'
            )
            raise TypeError(schema.explain(problem))
        try:
            sizes = [parse_size(x) if isinstance(x, str) else Size(int(x)) for x in items]
        except SchemaError as error:
            raise SchemaError(schema.explain(f"its {what} is no size: {error}")) from None
        scalars = [attr.name for attr in schema.attrs if attr.type == "int"]
        known = [*size_names(schema), *scalars]
        for name in sorted(name for size in sizes for name in size.names - set(known)):
            problem = f"its {what} uses {name}, but its sizes are {', '.join(known) or 'none'}"
            raise SchemaError(schema.explain(problem))
        if any(size.head == 0 for size in sizes) and what != "shared_bytes":
            raise ValueError(schema.explain(f"its {what} is {value}, so no thread would run"))
        return sizes
