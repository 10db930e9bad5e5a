"""The GPU kernel of a Python op: a JAX callback, which copies the arrays to the host and back."""

from itertools import islice
from math import prod
from typing import TypeVar

import jax
import numpy as np

from jax_ops._base import _dtypes
from jax_ops._core.call import Call, Shape
from jax_ops._core.definition import Arrays
from jax_ops._frontends.python.body import PythonBody

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)


class StagedKernel:
    def __init__(self, body: PythonBody) -> None:
        self._body = body

    def __call__(self, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        taken = [(x.shape, x.dtype) for x in operands]
        given = [(shape, r.dtype) for shape, r in zip(call.result_shapes(operands), call.results)]

        def on_host(*carried: jax.Array) -> list[np.ndarray]:
            arrays = [_unpack(np.asarray(x), *type_) for x, type_ in zip(carried, taken)]
            results = self._run(call, arrays, [shape for shape, _ in given])
            return [_pack(y.astype(dtype, copy=False)) for y, (_, dtype) in zip(results, given)]

        types = [
            jax.ShapeDtypeStruct((prod(shape) * dtype.itemsize // word.itemsize,), word)
            for shape, dtype in given
            for word in [_carrier(dtype)]
        ]
        results = jax.pure_callback(on_host, types, *map(_pack, operands))
        return [_unpack(y, *type_) for y, type_ in zip(results, given)]

    def _run(self, call: Call, arrays: list[np.ndarray], shapes: list[Shape]) -> list[np.ndarray]:
        results = [
            arrays[r.source].copy()
            if r.spec.mut and r.source is not None
            else np.full(
                shape, r.spec.fill or 0, _dtypes.compute(r.dtype) if r.spec.like else r.dtype
            )
            for r, shape in zip(call.results, shapes)
        ]
        flat = iter([*arrays, *results])
        args = [list(islice(flat, count)) for count in call.arg_counts]
        outputs = [list(islice(flat, count)) for count in call.output_counts]
        if problem := self._body.run(args, outputs, call.attrs, call.rank, call.mapped):
            raise RuntimeError(f"{call.schema.name}: {problem}")
        return results


def _carrier(dtype: np.dtype) -> np.dtype:
    """A callback's thread is outside any `with jax.enable_x64`, where JAX narrows 64-bit types."""
    return np.dtype(np.uint32) if _dtypes.real(dtype).itemsize == 8 else dtype


def _pack(array: AnyArray) -> AnyArray:
    return array.reshape(-1).view(_carrier(array.dtype))


def _unpack(array: AnyArray, shape: Shape, dtype: np.dtype) -> AnyArray:
    return array.view(dtype).reshape(shape)
