"""Appends nodes to a graph, and splits the arrays that are not real into parts that are."""

from collections.abc import Callable, Sequence
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._base import _dtypes, _jax
from jax_ops._codegen.graph import Axis, Graph, Line, Node, Shape, Unsupported, Var

Parts = tuple[Var, ...]  # An array: one real part, the real and imaginary ones, or a key's words.

_MOST_ELEMENTS = 2**31 - 1
_MOST_INLINED = 64  # Elements of a constant that become numbers in the source.


def is_key(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


class Writer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.line: Line | None = None
        self.tables: dict[Var, np.ndarray] = {}  # Constants that the kernel takes as operands.

    def parts(self, aval: _jax.Aval) -> Parts:
        """New variables for an array of this type."""
        if not isinstance(aval, jax.core.ShapedArray):
            raise Unsupported(f"a kernel cannot hold a value of type {aval}", self.line)
        if any(map(jax.export.is_symbolic_dim, aval.shape)):
            raise Unsupported(f"the shape {aval.shape} of one item is symbolic", self.line)
        shape, dtype, count = tuple(map(int, aval.shape)), aval.dtype, 1
        if is_key(dtype):
            dtype, count = np.dtype(np.uint32), dtype.itemsize // 4
        elif dtype == jax.dtypes.float0:
            dtype = np.dtype(bool)
        elif dtype not in _dtypes.CODES:
            raise Unsupported(f"a kernel cannot hold the dtype {dtype}", self.line)
        elif dtype.kind == "c":
            dtype, count = _dtypes.real(dtype), 2
        if prod(shape) * count > _MOST_ELEMENTS:
            raise Unsupported(f"an array has more than {_MOST_ELEMENTS:,} elements", self.line)
        return tuple(Var(shape, np.dtype(dtype)) for _ in range(count))

    def node(
        self,
        op: str,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        bodies: Sequence[Graph] = (),
        **params: object,
    ) -> None:
        self.nodes.append(Node(op, list(inputs), list(outputs), params, tuple(bodies), self.line))

    def new(
        self, op: str, inputs: Sequence[Var], shape: Shape, dtype: np.dtype, **params: object
    ) -> Var:
        out = Var(shape, dtype)
        self.node(op, inputs, [out], (), **params)
        return out

    def graph(self, inputs: Sequence[Var], write: Callable[[], Sequence[Var]]) -> Graph:
        around, line, self.nodes = self.nodes, self.line, []
        outputs = write()
        graph, self.nodes, self.line = Graph(list(inputs), self.nodes, list(outputs)), around, line
        return graph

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
        for var, array in zip(parts, arrays):
            # Other weights or keys of the same shape should not cost another build.
            is_data = is_key(aval.dtype) or (_dtypes.is_inexact(var.dtype) and var.size > 1)
            if var.size and (is_data or var.size > _MOST_INLINED):
                self.tables[var] = np.asarray(array)
            else:
                self.node("constant", [], [var], value=np.asarray(array))
        return parts

    def scalar(self, number: object, dtype: np.dtype) -> Var:
        return self.new("constant", [], (), dtype, value=np.asarray(number).astype(dtype))

    def view(self, x: Var, shape: Shape, axes: Sequence[Axis]) -> Var:
        if shape == x.shape and all(axis == Axis(k) for k, axis in enumerate(axes)):
            return x
        return self.new("view", [x], shape, x.dtype, axes=tuple(axes))

    def broadcast(self, x: Var, shape: Shape, places: Sequence[int] | None = None) -> Var:
        """`places` says where each axis goes; by default each stays."""
        places = range(len(x.shape)) if places is None else places
        axes = [Axis(int(at) if size == shape[at] else None) for size, at in zip(x.shape, places)]
        return self.view(x, shape, axes)

    def convert(self, x: Var, dtype: np.dtype) -> Var:
        return x if x.dtype == dtype else self.new("convert", [x], x.shape, dtype)

    def stack(self, arrays: Sequence[Var], axis: int) -> Var:
        shape, dtype = arrays[0].shape, arrays[0].dtype
        places = [k + (k >= axis) for k in range(len(shape))]
        slabs = [self.broadcast(x, (*shape[:axis], 1, *shape[axis:]), places) for x in arrays]
        whole = (*shape[:axis], len(arrays), *shape[axis:])
        return self.new("concatenate", slabs, whole, dtype, axis=axis)

    def unstack(self, x: Var, axis: int) -> Parts:
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        axes = [Axis(k) for k in range(len(shape))]
        return tuple(
            self.view(x, shape, [*axes[:axis], Axis(None, k), *axes[axis:]])
            for k in range(x.shape[axis])
        )
