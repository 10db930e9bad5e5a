"""Lowers a call of a program: to its kernel, or to plain JAX where there can or should be none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._base import _dtypes, _jax
from jax_ops._codegen import schedule
from jax_ops._codegen.compounds import as_function
from jax_ops._codegen.flatten import Flat, flatten
from jax_ops._codegen.graph import Unsupported
from jax_ops._codegen.schedule import Convention
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call, Result, Shape, map_axis
from jax_ops._core.definition import Arrays, Definition
from jax_ops._frontends.kernel.native import Native
from jax_ops._frontends.kernel.settings import Settings

_MANY = 2**16  # Items, where their number is symbolic.


@dataclass(frozen=True)
class Batch:
    """How a call's items are grouped: by its first `outer` leading axes."""

    outer: int
    items: int  # In a group, roughly.
    convention: Convention


def _count(sizes: Shape) -> int:
    return _MANY if any(map(jax.export.is_symbolic_dim, sizes)) else prod(sizes)


def plan_batch(call: Call, operands: Sequence[Any], platform: str, tile_axes: int) -> Batch:
    """The grouping under which the most can be shared or summed by the kernel itself."""
    batch, shapes = call.batch_shape(operands), call.result_shapes(operands)
    inexact = [_dtypes.is_inexact(result.dtype) for result in call.results]
    is_summed = [is_it and shape[: call.rank] != batch for is_it, shape in zip(inexact, shapes)]
    # gpu_sums asks for float32 in place of a half type.
    widened = tuple(
        is_it or r.dtype not in _dtypes.HALVES for is_it, r in zip(is_summed, call.results)
    )

    def grouped(outer: int) -> Batch:
        items = _count(batch[outer:])

        def is_flat(shape: Shape) -> bool:
            return platform == "cpu" and items > 1 and all(n == 1 for n in shape[outer : call.rank])

        shared = tuple(is_flat(x.shape) for x in operands)
        summed = tuple(is_it and is_flat(shape) for is_it, shape in zip(is_summed, shapes))
        return Batch(outer, items, Convention(shared, summed, widened))

    def saving(option: Batch) -> int:
        flags = (*option.convention.shared, *option.convention.summed)
        arrays = (*(x.shape for x in operands), *shapes)
        saved = sum(prod(shape[call.rank :]) for flag, shape in zip(flags, arrays) if flag)
        # A short group leaves lanes empty, which only a large saving makes up for.
        return saved if option.outer == tile_axes or option.items * saved >= 512 else -1

    known = [k for k in range(tile_axes + 1, call.rank) if all(type(n) is int for n in batch[k:])]
    return max(map(grouped, [tile_axes, *known]), key=saving)


class Emitter:
    def __init__(self, settings: Settings, name: str, jaxpr: _jax.Jaxpr, labels: list[str]) -> None:
        self._settings, self._name, self._jaxpr, self._labels = settings, name, jaxpr, labels
        self._flats: dict[str, Flat] = {}
        self._natives: dict[tuple[str, Convention], Native] = {}

    def flat(self, platform: str) -> Flat:
        """Raises Unsupported."""
        if platform not in self._flats:
            self._flats[platform] = flatten(self._jaxpr, platform)
        return self._flats[platform]

    def left_to_xla(self, platform: str) -> str | None:
        """Why XLA would be faster, if it would."""
        return None if self._settings.strict else schedule.large_product(self.flat(platform).graph)

    def native(self, platform: str, convention: Convention) -> Native:
        if (key := (platform, convention)) not in self._natives:
            flat = self.flat(platform)
            self._natives[key] = Native(self._name, self._jaxpr, flat, self._labels, *key)
        return self._natives[key]

    def __call__(self, platform: str, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        shapes = call.result_shapes(operands)
        if 0 in call.batch_shape(operands):
            return [jnp.zeros(shape, result.dtype) for shape, result in zip(shapes, call.results)]
        try:
            is_few = _count(call.batch_shape(operands)) < self._settings.least_items
            if is_few or self.left_to_xla(platform):
                return self.in_jax(call, operands)
            values = self._run(platform, call, operands, tile_axes)
        except Unsupported as reason:
            self._settings.refuse(str(reason))
            return self.in_jax(call, operands)
        return _conform(call, operands, values)

    def _run(self, platform: str, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        batch, sizes = plan_batch(call, operands, platform, tile_axes), call.batch_shape(operands)
        native = self.native(platform, batch.convention)
        kernel = native.kernel(batch.items)
        leading = (*sizes[:tile_axes], *[1] * (call.rank - tile_axes))
        tables = [jnp.broadcast_to(x, (*leading, *x.shape)) for x in self.flat(platform).tables]
        arrays = [*operands, *tables]
        # A summed result is 1 along the inner axes, as its source is, and whole along the outer.
        results = tuple(
            Result(spec, result.core, spec.dtype.resolve({}), result.source if summed else None)
            for spec, result, summed in zip(
                native.schema.results, call.results, batch.convention.summed
            )
        )
        op = Definition(native.schema)
        attrs = Attrs(op, {"group": prod(sizes[batch.outer :]) if batch.outer else 0})
        counts = (1,) * len(arrays), (1,) * len(results)
        own = Call(op, attrs, (), (), *counts, results, call.rank, tuple(range(batch.outer)))
        return kernel(own, arrays, tile_axes)

    def in_jax(self, call: Call, operands: Arrays) -> Arrays:
        def run(*arrays: jax.Array) -> Arrays:
            return over_items(as_function(self._jaxpr), call, arrays)

        types = primitive.result_types(*map(jax.typeof, operands), call=call)
        return _jax.call_off_mesh(run, operands, types)


def over_items(function: Callable[..., Arrays], call: Call, operands: Arrays) -> Arrays:
    """A call's results, by jax.vmap of a function of one item."""

    def items(rank: int, *arrays: jax.Array) -> Arrays:
        if not rank:
            return function(*arrays)
        return map_axis(lambda *xs: items(rank - 1, *xs), 0, *arrays)

    return _conform(call, operands, items(call.rank, *operands))


def _conform(call: Call, operands: Arrays, values: Arrays) -> Arrays:
    rows = zip(values, call.result_shapes(operands), call.results)
    return [call.conform(y, shape, r.dtype, r.spec.name, spread=True) for y, shape, r in rows]
