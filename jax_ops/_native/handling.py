"""Kernels that take an array as `jo::ColumnMajor` or `jo::Consumed`.

Such a kernel serves another schema than the op's: a column-major matrix is its transpose, and a
consumed argument is `mut`. The differences are made up in JAX, where XLA can turn a transposition
into a choice of layout, and copies a consumed array only if it is needed afterwards.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jax_ops._core.call import Call, Result
from jax_ops._core.definition import Arrays, Definition, Lowering
from jax_ops._native.abi import Handling
from jax_ops._schema import Array, Schema


def as_taken(schema: Schema, ways: Mapping[str, Handling]) -> Schema:
    def taken(spec: Array) -> Array:
        way = ways.get(spec.name, Handling(0))
        dims = spec.dims[::-1] if Handling.COLUMN_MAJOR in way and spec.dims else spec.dims
        return replace(spec, dims=dims, mut=spec.mut or Handling.CONSUMED in way)

    args, results = tuple(map(taken, schema.args)), tuple(map(taken, schema.results))
    return replace(schema, args=args, results=results)


@dataclass
class Handled:
    """The lowering of an op, through a kernel of `taken`."""

    taken: Definition
    kernel: Lowering
    ways: Mapping[str, Handling]

    def __call__(self, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        batch = call.batch_shape(operands)
        arrays, updated = [], []
        for k, (spec, x) in enumerate(zip(call.specs, operands)):
            if self._has(spec, Handling.CONSUMED) and not spec.mut:
                updated.append(Result(spec, x.shape[call.rank :], x.dtype, k))
                # Each item overwrites a copy of its own.
                x = jnp.broadcast_to(x, batch + x.shape[call.rank :])
            arrays.append(self._turned(spec, x))

        outputs = self.taken.schema.outputs
        groups = [
            [self._as(spec, r) for r in (*updated, *call.results) if r.spec.name == spec.name]
            for spec in outputs
        ]
        results = tuple(result for group in groups for result in group)
        inner = replace(call, op=self.taken, output_counts=tuple(map(len, groups)), results=results)
        due = {spec.name for spec in call.schema.outputs}
        pairs = zip(results, self.kernel(inner, arrays, tile_axes))
        return [self._turned(result.spec, y) for result, y in pairs if result.spec.name in due]

    def _has(self, spec: Array, way: Handling) -> bool:
        return way in self.ways.get(spec.name, Handling(0))

    def _turned(self, spec: Array, x: jax.Array) -> jax.Array:
        return jnp.swapaxes(x, -1, -2) if self._has(spec, Handling.COLUMN_MAJOR) else x

    def _as(self, spec: Array, result: Result) -> Result:
        core = result.core[::-1] if self._has(spec, Handling.COLUMN_MAJOR) else result.core
        return replace(result, spec=spec, core=core)
