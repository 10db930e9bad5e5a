"""A parsed schema. Its text form is canonical, and names the op in stored programs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jax_ops._base import _dtypes
from jax_ops._schema.sizes import Size

NO_DEFAULT: Any = ...


@dataclass(frozen=True)
class DTypeSpec:
    """A fixed dtype, a variable, or a dtype tied to a variable, as `real[T]` is."""

    name: str
    tie: str | None = None

    @property
    def variable(self) -> str | None:
        return None if self.name in _dtypes.BY_NAME else self.name

    def resolve(self, variables: Mapping[str, np.dtype]) -> np.dtype:
        dtype = variables[self.name] if self.variable else _dtypes.BY_NAME[self.name]
        return _dtypes.TIES[self.tie](dtype) if self.tie else dtype

    def __str__(self) -> str:
        return f"{self.tie}[{self.name}]" if self.tie else self.name


INT32 = DTypeSpec("int32")


@dataclass(frozen=True)
class Storage:
    """The `csr[I](capacity)` or `rows[I](capacity)` before an array's dtype."""

    kind: str
    index: DTypeSpec = INT32
    capacity: Size | None = None

    def __str__(self) -> str:
        index = "" if self.index == INT32 else f"[{self.index}]"
        return self.kind + index + (f"({self.capacity})" if self.capacity else "")


@dataclass(frozen=True)
class Array:
    """An array argument or a result. A `like` result repeats its argument's type."""

    name: str
    dtype: DTypeSpec
    dims: tuple[Size, ...] | None  # None for `T[...]`.
    optional: bool = False
    is_list: bool = False
    has_default: bool = False
    mut: bool = False
    key: bool = False
    saved: bool = False
    like: str | None = None
    fill: bool | int | float | None = None
    storage: Storage | None = None  # Only in `Schema.declared`.
    # The sparse array that this dense one is a part of, and which: see storage.py.
    whole: "Array | None" = None
    part: str | None = None

    @property
    def type(self) -> str:
        if self.like:
            return f"like {self.like}"
        dims = "..." if self.dims is None else ", ".join(map(str, self.dims))
        text = "Key" if self.key else f"{self.dtype}[{dims}]" if dims else str(self.dtype)
        text = f"{self.storage} {text}" if self.storage else text
        text = (
            "mut " * self.mut + "saved " * self.saved + (f"list[{text}]" if self.is_list else text)
        )
        text += " | None" * self.optional + " = None" * self.has_default
        return text if self.fill is None else f"{text} = {self.fill!r}"


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str  # bool, int, float, str or dtype.
    optional: bool = False
    is_list: bool = False
    default: Any = NO_DEFAULT

    @property
    def type(self) -> str:
        return (f"list[{self.kind}]" if self.is_list else self.kind) + " | None" * self.optional

    def __str__(self) -> str:
        default = "" if self.default is NO_DEFAULT else f" = {_literal(self.default)}"
        return f"{self.name}: {self.type}{default}"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return value.name if isinstance(value, np.dtype) else ascii(value)


@dataclass(frozen=True)
class Schema:
    name: str
    args: tuple[Array, ...]
    attrs: tuple[Attribute, ...]
    results: tuple[Array, ...]  # Unnamed ones are `out`, or `out0`, `out1` and so on.
    named: bool

    @cached_property
    def outputs(self) -> tuple[Array, ...]:
        """All that a call yields: the new values of `mut` arguments, then the results."""
        updated = (replace(arg, has_default=False) for arg in self.args if arg.mut)
        return (*updated, *self.results)

    @cached_property
    def public(self) -> tuple[Array, ...]:
        """The outputs that the caller gets."""
        return tuple(output for output in self.outputs if not output.saved)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The dtype variables, in the order of a kernel's template parameters."""
        names = (array.dtype.variable for array in (*self.args, *self.results))
        return tuple(dict.fromkeys(name for name in names if name))

    @cached_property
    def is_random(self) -> bool:
        return any(arg.key for arg in self.args)

    @cached_property
    def is_sparse(self) -> bool:
        return any(array.whole for array in (*self.args, *self.results))

    @cached_property
    def declared(self) -> "Schema":
        """The schema as it was written, with each sparse array in place of its parts."""
        if not self.is_sparse:
            return self
        return replace(self, args=_gathered(self.args), results=_gathered(self.results))

    def explain(self, problem: str) -> str:
        """The text of an error about this op."""
        return f"{self.name}: {problem}. Schema: {self}"

    @cached_property
    def _text(self) -> str:
        params = [f"{arg.name}: {arg.type}" for arg in self.args]
        if self.attrs:
            params += ["*", *map(str, self.attrs)]
        results = ", ".join(f"{r.name}: {r.type}" if self.named else r.type for r in self.results)
        if self.named or len(self.results) != 1:
            results = f"({results})"
        return f"{self.name}({', '.join(params)}) -> {results}"

    def __str__(self) -> str:
        return self.declared._text


def _gathered(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    # The dtypes are those of the parts, which a derived op changes.
    found: list[Array] = []
    for array in arrays:
        if not array.whole or array.part == "data":
            found.append(replace(array.whole or array, dtype=array.dtype))
        elif array.part == "indices" and array.whole.storage:
            found[-1] = replace(found[-1], storage=replace(array.whole.storage, index=array.dtype))
    return tuple(found)
