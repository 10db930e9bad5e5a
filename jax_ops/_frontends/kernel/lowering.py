"""Lowers a call of an item's function: to its kernel, or to plain JAX where there can or should be
none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import _compiler
from jax_ops._base import _dtypes, _jax, jaxprs
from jax_ops._compiler import Convention, Description, Estimate, Flattened, Unsupported
from jax_ops._core import primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call, Result, Shape, map_axis
from jax_ops._core.definition import Arrays, Definition
from jax_ops._frontends.kernel import expansions, format2
from jax_ops._frontends.kernel.native import MANY, Native, blaming_us
from jax_ops._frontends.kernel.settings import Settings
from jax_ops._frontends.kernel.targets import require_compiler, target_of
from jax_ops._frontends.kernel.tracing import plainly, policy
from jax_ops._native import gpu_sums

_LEAST_SAVED = 512  # Elements of a group that make up for the lanes which it leaves empty.


@dataclass(frozen=True)
class Batch:
    """How a call's items are grouped: by its first `outer` leading axes."""

    outer: int
    items: int  # In a group, roughly.
    convention: Convention
    groups: int = 1


def _count(sizes: Shape) -> int:
    return MANY**2 if any(map(jax.export.is_symbolic_dim, sizes)) else prod(sizes)


def plan_batch(call: Call, operands: Sequence[Any], platform: str, tile_axes: int = 0) -> Batch:
    """The grouping under which the most can be shared or summed by the kernel itself."""
    batch, shapes = call.batch_shape(operands), call.result_shapes(operands)
    inexact = [_dtypes.is_inexact(result.dtype) for result in call.results]
    is_summed = [is_it and shape[: call.rank] != batch for is_it, shape in zip(inexact, shapes)]
    # gpu_sums asks for float32 in place of a half type.
    widened = tuple(
        is_it or r.dtype not in _dtypes.HALVES for is_it, r in zip(is_summed, call.results)
    )

    # On a GPU a kernel sums by atomic adds, along any axes.
    is_atomic = platform != "cpu" and gpu_sums.adds_atomically(call, operands)

    def grouped(outer: int) -> Batch:
        items = _count(batch[outer:])

        def is_flat(shape: Shape) -> bool:
            return platform == "cpu" and items > 1 and all(n == 1 for n in shape[outer : call.rank])

        shared = tuple(is_flat(x.shape) for x in operands)
        summed = tuple(on and (is_atomic or is_flat(shape)) for on, shape in zip(is_summed, shapes))
        return Batch(outer, items, Convention(shared, summed, widened), _count(batch[:outer]))

    def saving(option: Batch) -> int:
        flags = (*option.convention.shared, *option.convention.summed)
        arrays = (*(x.shape for x in operands), *shapes)
        saved = sum(prod(shape[call.rank :]) for flag, shape in zip(flags, arrays) if flag)
        return saved if option.outer == tile_axes or option.items * saved >= _LEAST_SAVED else -1

    known = [k for k in range(tile_axes + 1, call.rank) if all(type(n) is int for n in batch[k:])]
    return max(map(grouped, [tile_axes, *known]), key=saving)


class Emitter:
    def __init__(self, settings: Settings, name: str, jaxpr: _jax.Jaxpr, labels: list[str]) -> None:
        self._settings, self._name, self._jaxpr, self._labels = settings, name, jaxpr, labels
        self._flattened: dict[str, Flattened | Unsupported] = {}
        self._natives: dict[tuple[str, Convention], Native] = {}
        self._estimates: dict[tuple[str, Convention, int], Estimate] = {}
        self._lowered: dict[tuple[str, Convention], None] = {}
        # For a gradient whose last argument is its cotangent, the same as format 2 had it, without.
        self.unseeded: Callable[[], Emitter] | None = None
        format2.callers.add(self)

    def flattened(self, platform: str) -> Flattened:
        """Raises Unsupported."""
        if platform not in self._flattened:
            target = target_of(platform)
            try:
                with plainly(), blaming_us():
                    self._flattened[platform] = _compiler.flatten(
                        self._jaxpr, target, expansions.expander
                    )
            except Unsupported as reason:
                self._flattened[platform] = reason
        if isinstance(found := self._flattened[platform], Unsupported):
            raise found
        return found

    def batch_of(self, mapped: Sequence[bool], items: int) -> Batch:
        """For a call that is not yet made."""
        nothing = (False,) * len(self._jaxpr.out_avals)
        return Batch(
            0, items, Convention(tuple(items > 1 and not m for m in mapped), nothing, nothing)
        )

    def estimate(self, platform: str, batch: Batch) -> Estimate:
        """Raises Unsupported."""
        items = batch.items * batch.groups
        if (key := (platform, batch.convention, items)) not in self._estimates:
            target, found = target_of(platform), self.native(platform, batch.convention).description
            with policy(None), blaming_us():
                own = partial(expansions.own_time, target)
                self._estimates[key] = _compiler.estimate(self._jaxpr, found, target, items, own)
        return self._estimates[key]

    def objection(self, platform: str, batch: Batch, may_insist: bool = True) -> str | None:
        """Why XLA should run the call, if it should. Raises Unsupported."""
        settings = self._settings
        if settings.is_plain:
            return "parts of it are kernels of their own"
        if (settings.strict and may_insist) or format2.is_loaded(settings.identifier):
            return None
        found = self.estimate(platform, batch)
        objection = found.objection(settings.is_asked_for)
        return None if settings.is_alone and found.is_tiny else objection

    def native(self, platform: str, convention: Convention) -> Native:
        """Raises Unsupported."""
        if (key := (platform, convention)) not in self._natives:
            description = self.describe(platform, convention)
            labels = [*self._labels, *["table"] * len(self.flattened(platform).tables)]
            self._natives[key] = Native(description, platform, labels)
        return self._natives[key]

    def describe(
        self, platform: str, convention: Convention, flattened: Flattened | None = None
    ) -> Description:
        found, outputs = flattened or self.flattened(platform), self._jaxpr.out_avals
        if self.unseeded:  # One kernel serves a cotangent of 1, and one for each item.
            convention = replace(convention, shared=(*convention.shared[:-1], False))
        tables = (platform == "cpu" and any(convention.shared),) * len(found.tables)
        widened = tuple(
            is_it and y.dtype in _dtypes.HALVES for is_it, y in zip(convention.widened, outputs)
        )
        arguments = [(x.shape, np.dtype(x.dtype)) for x in (*self._jaxpr.in_avals, *found.tables)]
        results = [
            (y.shape, _dtypes.compute(y.dtype) if is_it else np.dtype(y.dtype))
            for y, is_it in zip(outputs, widened)
        ]
        whole = Convention(convention.shared + tables, convention.summed, widened)
        return Description(self._name, arguments, results, whole, found.flow)

    def in_format2(self) -> Iterator[format2.Called]:
        for platform, convention in list(self._lowered):
            if self.unseeded:
                yield self.unseeded().as_in_format2(
                    platform, replace(convention, shared=convention.shared[:-1])
                )
            else:
                yield self.as_in_format2(platform, convention)

    def as_in_format2(self, platform: str, convention: Convention) -> format2.Called:
        return format2.Called(self._name, self._jaxpr, partial(self.describe, platform, convention))

    def __call__(self, platform: str, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        if 0 in call.batch_shape(operands):
            return zeros(call, operands)
        batch = plan_batch(call, operands, platform, tile_axes)
        self._lowered[platform, batch.convention] = None
        try:
            if not self.objection(platform, batch):
                require_compiler(platform)
                return conform(
                    call, operands, self._run(platform, batch, call, operands, tile_axes)
                )
        except Unsupported as reason:
            self._settings.refuse(str(reason))
        if platform == "cpu":
            return self.in_jax(call, operands)
        return gpu_sums.run(
            lambda own, arrays, _: self.in_jax(own, arrays), call, operands, 0, can_add=False
        )

    def _run(
        self, platform: str, batch: Batch, call: Call, operands: Arrays, tile_axes: int
    ) -> Arrays:
        sizes, former = call.batch_shape(operands), None
        if platform == "cpu" and format2.is_loaded(self._name):
            former = format2.shipped(self.as_in_format2(platform, batch.convention))
        if former:
            schema, kernel, tables = former
        else:
            native = self.native(platform, batch.convention)
            schema, kernel, tables = (
                native.schema,
                native.kernel(batch.items),
                self.flattened(platform).tables,
            )
        leading = (*sizes[:tile_axes], *[1] * (call.rank - tile_axes))
        arrays = [*operands, *(jnp.broadcast_to(x, (*leading, *x.shape)) for x in tables)]
        # A summed result is 1 along the inner axes, as its source is, and whole along the outer.
        results = tuple(
            Result(spec, result.core, spec.dtype.resolve({}), result.source if summed else None)
            for spec, result, summed in zip(schema.results, call.results, batch.convention.summed)
        )
        op = Definition(schema)
        attrs = Attrs(op, {"group": prod(sizes[batch.outer :]) if batch.outer else 0})
        counts = (1,) * len(arrays), (1,) * len(results)
        mapped = {*range(batch.outer), *(call.mapped if platform != "cpu" else ())}
        own = Call(op, attrs, (), (), *counts, results, call.rank, tuple(sorted(mapped)))
        return kernel(own, arrays, tile_axes)

    def in_jax(self, call: Call, operands: Arrays) -> Arrays:
        def run(*arrays: jax.Array) -> Arrays:
            return over_items(jaxprs.as_function(self._jaxpr), call, arrays)

        types = primitive.result_types(*map(jax.typeof, operands), call=call)
        return _jax.call_off_mesh(run, operands, types)


def over_items(function: Callable[..., Arrays], call: Call, operands: Arrays) -> Arrays:
    """A call's results, by jax.vmap of a function of one item."""

    def items(rank: int, *arrays: jax.Array) -> Arrays:
        if not rank:
            return function(*arrays)
        return map_axis(lambda *xs: items(rank - 1, *xs), 0, *arrays)

    with policy(None):
        return conform(call, operands, items(call.rank, *operands))


def zeros(call: Call, operands: Arrays) -> Arrays:
    return [
        jnp.zeros(shape, r.dtype) for shape, r in zip(call.result_shapes(operands), call.results)
    ]


def conform(call: Call, operands: Arrays, values: Arrays) -> Arrays:
    rows = zip(values, call.result_shapes(operands), call.results)
    return [call.conform(y, shape, r.dtype, r.spec.name, spread=True) for y, shape, r in rows]
