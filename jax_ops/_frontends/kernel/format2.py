"""Opens what release 0.1.0 stored. Its programs and libraries know a kernel only by its name.

A library of that release serves the functions that it was built from, which are then traced as they
were. Its programs are served by such a library, by a source in the cache, or by a function that
this process has called.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from jax_ops import _compiler
from jax_ops._base import _jax
from jax_ops._build.folders import cache_location
from jax_ops._compiler import Description
from jax_ops._core.definition import Lowering
from jax_ops._frontends.kernel import native
from jax_ops._frontends.kernel.native import Native
from jax_ops._frontends.kernel.targets import built, target_of
from jax_ops._frontends.kernel.tracing import plainly
from jax_ops._native import library, registry
from jax_ops._schema import Schema


class Called(NamedTuple):
    """A kernel as that release would have had it."""

    function: str
    jaxpr: _jax.Jaxpr
    describe: Callable[[_compiler.Flattened | None], Description]  # By default from today's flow.


class Former(NamedTuple):
    schema: Schema
    kernel: Lowering
    tables: list[np.ndarray]


class Caller(Protocol):
    def in_format2(self) -> Iterator[Called]:
        """The kernels that it has lowered."""


callers: WeakSet[Caller] = WeakSet()


def is_loaded(function: str) -> bool:
    """Whether a library of that release has kernels of a function of this name."""
    pattern = re.compile(rf"{function}(_(jvp|vjp|grad|fwd|bwd))*_[0-9a-f]{{20}}")
    return any(pattern.fullmatch(name) for name in library.GENERATED.keys() - built)


def _named(kernel: Called, platform: str) -> tuple[Native, Schema, list[np.ndarray]]:
    with plainly():
        flattened = _compiler.format2.flattened(kernel.jaxpr, target_of(platform))
    found = Native(kernel.describe(flattened), platform)
    plain = replace(found.schema, name=kernel.function, attrs=())
    parts = _compiler.format2.digest(flattened.flow), repr(found.description.convention), str(plain)
    return (
        found,
        replace(found.schema, name=f"{kernel.function}_{registry.digest(*parts)[:20]}"),
        flattened.tables,
    )


def shipped(kernel: Called) -> Former | None:
    found, schema, tables = _named(kernel, "cpu")
    loaded = library.GENERATED.get(schema.name)
    return loaded and Former(schema, found.bridged(*loaded, schema), tables)


def find(wanted: registry.Wanted) -> None:
    if not wanted.op.isidentifier():
        return
    if wanted.platform == "cpu" and (
        paths := list(cache_location().glob(f"inline/*/{wanted.op}.cc"))
    ):
        native.build_and_open(wanted.op, [max(paths, key=lambda path: path.stat().st_mtime)])
        return
    kernels = (each for caller in list(callers) for each in caller.in_format2())
    for kernel in (each for each in kernels if each.function == wanted.op.rpartition("_")[0]):
        former, schema, _ = _named(kernel, wanted.platform)
        today = Native(kernel.describe(None), wanted.platform)
        if schema.name == wanted.op and today.schema.args == former.schema.args:
            today.bridged(*today.loaded(native.MANY), schema)
            return
