"""The CPU kernel of a Python op: the bridge calls it on views of XLA's own buffers."""

import gc
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jax_ops import _bridge
from jax_ops._base import _dtypes
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, DTypes, UserFunction
from jax_ops._frontends.python import identity
from jax_ops._frontends.python.body import PythonBody
from jax_ops._native import registry
from jax_ops._native.kernel import BridgeKernel, buffer_dtypes
from jax_ops._schema import Array, Attribute
from jax_ops._schema.checks import MAX_RANK

Slots = Sequence[Sequence[tuple[memoryview, int, list[int]]]]

# The bridge would merge leading axes, and the function should see those of the call. So the bridge
# is told of one item, and of these two numbers. `mapped` is a bit mask.
_LAYOUT = ("rank", "mapped")

_naming = threading.RLock()
_defined: dict[str, list["InPlaceKernel"]] = {}  # By schema, for stored programs to find.


class InPlaceKernel:
    """It is named at its first use, when the globals that its function reads have been defined."""

    def __init__(self, body: PythonBody, function: UserFunction, served: Sequence[DTypes]) -> None:
        self._body, self._function, self._served = body, function, served
        self._variants: dict[DTypes, BridgeKernel] = {}
        with _naming:
            _defined.setdefault(str(body.schema), []).append(self)

    def register(self) -> None:
        with _naming:
            if self._variants:
                return
            body, schema = self._body, self._body.schema
            library = identity.library_name(body.function)
            origin = identity.origin(library, self._function, body.batched)
            kernel = _bridge.python_kernel(partial(_serve, body))
            for dtypes in self._served:
                slots = buffer_dtypes(schema, dtypes)
                self._variants[dtypes] = BridgeKernel(
                    origin, schema, dtypes, kernel, slots, extras=_LAYOUT
                )

    def __call__(self, call: Call, operands: Arrays, tile_axes: int) -> Arrays:
        shapes = call.result_shapes(operands)
        if max(map(len, [*shapes, *(x.shape for x in operands)])) > MAX_RANK:
            problem = f"a Python op takes arrays of at most {MAX_RANK} dimensions. Reshape them"
            raise ValueError(call.schema.explain(problem))
        whole = replace(
            call,
            rank=0,
            mapped=(),
            results=tuple(replace(r, core=shape) for r, shape in zip(call.results, shapes)),
        )
        self.register()
        layout = call.rank, sum(1 << axis for axis in call.mapped)
        return self._variants[call.dtypes](whole, operands, tile_axes, layout)


def _find(wanted: registry.Wanted) -> None:
    for kernel in _defined.get(wanted.schema, ()):
        kernel.register()


registry.FINDERS.append(_find)


def _serve(body: PythonBody, args: Slots, outputs: Slots, values: list[Any]) -> bytes | None:
    schema = body.schema
    attrs = {attr.name: _attribute(attr, value) for attr, value in zip(schema.attrs, values)}
    (rank,), (mask,) = values[-2:]
    mapped = [axis for axis in range(rank) if mask >> axis & 1]
    # Every view that is derived from one of these arrays holds on to it.
    lent: list[tuple[str, weakref.ref[np.ndarray]]] = []

    def lend(specs: Sequence[Array], slots: Slots) -> list[list[np.ndarray]]:
        groups = [
            [np.ndarray(shape, _dtypes.BY_CODE[code], memory) for memory, code, shape in slot]
            for slot in slots
        ]
        lent.extend([(spec.name, weakref.ref(x)) for spec, xs in zip(specs, groups) for x in xs])
        return groups

    problem = body.run(lend(schema.args, args), lend(schema.outputs, outputs), attrs, rank, mapped)
    if not problem and (kept := _kept(lent)):
        problem = (
            f"its function kept a view of {kept}, whose memory XLA now reuses. Do not read that "
            f"view, and keep a .copy() instead. Schema: {schema}"
        )
    return problem.replace("\0", "\\0").encode(errors="backslashreplace") if problem else None


def _attribute(attr: Attribute, items: list[Any] | None) -> Any:
    if items is None:
        return None
    if attr.kind in ("bool", "dtype"):
        items = [bool(item) if attr.kind == "bool" else _dtypes.BY_CODE[item] for item in items]
    return tuple(items) if attr.is_list else items[0]


def _kept(lent: Sequence[tuple[str, weakref.ref[np.ndarray]]]) -> str | None:
    """The name of an array that is still in use. Garbage in a cycle does not count."""
    for name, array in lent:
        for generation in range(3):
            if array() is None:
                break
            gc.collect(generation)
        if array() is not None:
            return name
    return None
