"""Appends instructions to a flow, and splits the arrays that are not real into parts that are."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._compiler import thresholds
from jax_ops._compiler.refusals import Line, Unsupported
from jax_ops._compiler.tensor.flow import Flow, Instruction, Reading, Shape, Tensor
from jax_ops._compiler.tensor.verify import MOST_ELEMENTS

Parts = tuple[
    Tensor, ...
]  # An array: one real part, the real and imaginary ones, or a key's words.


def is_key(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


@cache
def _key_data(dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))


def check_type(aval: _jax.Aval) -> None:
    """Raises Unsupported if a kernel cannot hold such a value."""
    Writer().parts(aval)


class Writer:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.line: Line | None = None
        self.tables: dict[Tensor, np.ndarray] = {}  # Constants that the kernel takes as operands.

    def parts(self, aval: _jax.Aval) -> Parts:
        """New tensors for an array of this type."""
        if not isinstance(aval, jax.core.ShapedArray):
            raise Unsupported(f"a kernel cannot hold a value of type {aval}", self.line)
        if any(map(jax.export.is_symbolic_dim, aval.shape)):
            raise Unsupported(f"the shape {aval.shape} of one item is symbolic", self.line)
        shape, dtype, count = tuple(map(int, aval.shape)), aval.dtype, 1
        if is_key(dtype):
            words = _key_data(dtype)
            if words.ndim != 1:
                problem = f"a kernel cannot hold a key whose data has shape {words.shape}"
                raise Unsupported(problem, self.line)
            dtype, count = words.dtype, words.size
        elif dtype == jax.dtypes.float0:
            dtype = np.dtype(bool)
        elif dtype not in _dtypes.CODES:
            raise Unsupported(f"a kernel cannot hold the dtype {dtype}", self.line)
        elif dtype.kind == "c":
            dtype, count = _dtypes.real(dtype), 2
        if prod(shape) * count > MOST_ELEMENTS:
            raise Unsupported(f"an array has more than {MOST_ELEMENTS:,} elements", self.line)
        return tuple(Tensor(shape, np.dtype(dtype)) for _ in range(count))

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        bodies: Sequence[Flow] = (),
        **params: object,
    ) -> None:
        self.instructions.append(
            Instruction(kind, list(inputs), list(outputs), params, tuple(bodies), self.line)
        )

    def new(
        self, kind: str, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype, **params: object
    ) -> Tensor:
        out = Tensor(shape, dtype)
        self.add(kind, inputs, [out], (), **params)
        return out

    def flow(self, inputs: Sequence[Tensor], write: Callable[[], Sequence[Tensor]]) -> Flow:
        around, line, self.instructions = self.instructions, self.line, []
        outputs = write()
        flow, self.instructions, self.line = (
            Flow(list(inputs), self.instructions, list(outputs)),
            around,
            line,
        )
        return flow

    def constant(self, value: object, aval: _jax.Aval) -> Parts:
        parts = self.parts(aval)
        if is_key(aval.dtype):
            with jax.ensure_compile_time_eval():
                words = np.asarray(jax.random.key_data(value))  # type: ignore[arg-type]
            arrays = list(np.moveaxis(words, -1, 0))
        elif aval.dtype == jax.dtypes.float0:
            arrays = [np.zeros(aval.shape, bool)]
        else:
            array = np.asarray(value).astype(aval.dtype)
            arrays = [array.real, array.imag][: len(parts)] if aval.dtype.kind == "c" else [array]
        for part, array in zip(parts, arrays):
            # Other weights or keys of the same shape should not cost another build.
            is_data = is_key(aval.dtype) or (_dtypes.is_inexact(part.dtype) and part.size > 1)
            if part.size and (is_data or part.size > thresholds.INLINED_CONSTANT):
                self.tables[part] = np.asarray(array)
            else:
                self.add("constant", [], [part], value=np.asarray(array))
        return parts

    def scalar(self, number: object, dtype: np.dtype) -> Tensor:
        return self.new("constant", [], (), dtype, value=np.asarray(number).astype(dtype))

    def view(self, x: Tensor, shape: Shape, axes: Sequence[Reading]) -> Tensor:
        if shape == x.shape and all(axis == Reading(k) for k, axis in enumerate(axes)):
            return x
        return self.new("view", [x], shape, x.dtype, axes=tuple(axes))

    def broadcast(self, x: Tensor, shape: Shape, places: Sequence[int] | None = None) -> Tensor:
        """`places` says where each axis goes; by default each stays."""
        places = range(len(x.shape)) if places is None else places
        axes = [
            Reading(int(at) if size == shape[at] else None) for size, at in zip(x.shape, places)
        ]
        return self.view(x, shape, axes)

    def convert(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == dtype else self.new("convert", [x], x.shape, dtype)

    def stack(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        shape, dtype = arrays[0].shape, arrays[0].dtype
        places = [k + (k >= axis) for k in range(len(shape))]
        slabs = [self.broadcast(x, (*shape[:axis], 1, *shape[axis:]), places) for x in arrays]
        whole = (*shape[:axis], len(arrays), *shape[axis:])
        return self.new("concatenate", slabs, whole, dtype, axis=axis)

    def unstack(self, x: Tensor, axis: int) -> Parts:
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        axes = [Reading(k) for k in range(len(shape))]
        return tuple(
            self.view(x, shape, [*axes[:axis], Reading(None, k), *axes[axis:]])
            for k in range(x.shape[axis])
        )
