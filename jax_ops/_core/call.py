"""One call of an op in canonical form, which is the primitive's only parameter.

Its operands are a flat list of arrays. Each has `rank` leading axes, of size 1 where it is
broadcast, and then its core dimensions. Its results are a flat list too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _dtypes
from jax_ops._core.attrs import Attrs
from jax_ops._core.definition import Definition, DTypes
from jax_ops._schema import Array, Schema

Shape = tuple[Any, ...]  # Sizes are symbolic under jax.export.
ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex)  # What counts as an array.


@dataclass(frozen=True)
class Result:
    spec: Array
    core: Shape
    dtype: np.dtype
    source: int | None = None  # The operand that it is `like`, or the new value of.


@dataclass(frozen=True, repr=False)
class Call:
    op: Definition
    attrs: Attrs
    dtypes: DTypes
    sizes: tuple[tuple[str, Any], ...]
    arg_counts: tuple[int, ...]  # How many operands each argument has.
    output_counts: tuple[int, ...]
    results: tuple[Result, ...]
    rank: int
    # The leading axes that vmap added. Along them a call equals a loop of calls: a `like` result
    # is not summed, and random bits repeat.
    mapped: tuple[int, ...] = ()

    @property
    def schema(self) -> Schema:
        return self.op.schema

    @cached_property
    def specs(self) -> tuple[Array, ...]:
        """The argument that each operand belongs to."""
        return tuple(a for a, count in zip(self.schema.args, self.arg_counts) for _ in range(count))

    @cached_property
    def smooth(self) -> tuple[bool, ...]:
        """The results that have derivatives."""
        return tuple(_dtypes.is_inexact(r.dtype) and not r.spec.saved for r in self.results)

    def batch_shape(self, operands: Sequence[Any]) -> Shape:
        axes = zip(*(operand.shape[: self.rank] for operand in operands))
        return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)

    def result_shapes(self, operands: Sequence[Any]) -> list[Shape]:
        batch = self.batch_shape(operands)

        def leading(result: Result) -> Iterable[Any]:
            if result.source is None:
                return batch
            own = operands[result.source].shape
            return (n if axis in self.mapped else own[axis] for axis, n in enumerate(batch))

        return [(*leading(result), *result.core) for result in self.results]

    def inputs(self, operands: Iterable[Any]) -> tuple[Any, ...]:
        """One value for each argument: None if it is absent, and a list for a list."""
        return _group(self.schema.args, self.arg_counts, operands)

    def grouped(self, results: Iterable[Any]) -> tuple[Any, ...]:
        """Likewise for each output."""
        return _group(self.schema.outputs, self.output_counts, results)

    def per_example(self, function: Callable[..., Any], *trees: Any) -> Any:
        """Returns `function(call, *trees)`, for a call in which mapped axes mean nothing special.

        Code that sees only arrays cannot tell mapped axes from others, so where that matters they
        are hidden from it, under a vmap of its own.
        """
        matters = self.schema.is_random or any(result.spec.like for result in self.results)
        if not self.mapped or not matters:
            return function(self, *trees)
        *others, axis = self.mapped
        inner = replace(self, rank=self.rank - 1, mapped=tuple(others))
        return map_axis(lambda *items: inner.per_example(function, *items), axis, *trees)

    def conform(
        self, value: object, shape: Shape, dtype: np.dtype, what: str, spread: bool
    ) -> jax.Array:
        """Gives an array from user code its due shape and dtype, by summing broadcast axes.

        With `spread`, it may also be broadcast.
        """
        if not isinstance(value, ARRAY_TYPES):
            raise TypeError(self.schema.explain(f"{what} is {value!r:.60}, not an array"))
        array = jnp.asarray(value)
        given = (1,) * (len(shape) - array.ndim) + array.shape
        summed = [axis for axis in range(self.rank) if shape[axis] == 1 and given[axis] != 1]
        reduced = tuple(1 if axis in summed else size for axis, size in enumerate(given))
        fits = len(reduced) == len(shape) and all(
            size == due or (spread and size == 1) for size, due in zip(reduced, shape)
        )
        if not fits:
            problem = f"{what} has shape {array.shape}, where {shape} is due"
            raise ValueError(self.schema.explain(problem))
        array = array.reshape(given)
        if array.dtype.kind == "c" and dtype.kind != "c":
            array = array.real
        if summed:
            array = array.sum(summed, _dtypes.compute(dtype), keepdims=True)
        return jnp.broadcast_to(jax.lax.convert_element_type(array, dtype), shape)

    def __repr__(self) -> str:
        return f"{self.schema.name}({self.attrs!r})"


def map_axis(function: Callable[..., Any], axis: int, *trees: Any) -> Any:
    """Maps over an axis of every array, except that it squeezes those which are broadcast there."""
    structure: Any
    leaves, structure = jax.tree.flatten(trees)
    varies = [leaf.shape[axis] != 1 for leaf in leaves]
    items = [leaf if vary else jnp.squeeze(leaf, axis) for leaf, vary in zip(leaves, varies)]
    if not any(varies):
        return jax.tree.map(
            lambda y: jnp.expand_dims(y, axis), function(*structure.unflatten(items))
        )
    in_axes = [axis if vary else None for vary in varies]
    return jax.vmap(lambda *xs: function(*structure.unflatten(xs)), in_axes, axis)(*items)


def _group(specs: Sequence[Array], counts: Sequence[int], flat: Iterable[Any]) -> tuple[Any, ...]:
    items = iter(flat)
    groups = [list(islice(items, count)) for count in counts]
    return tuple(g if spec.is_list else g[0] if g else None for spec, g in zip(specs, groups))
