"""Everything known of an op: its schema, its kernels and its rules."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

from jax_ops._schema import Array, Schema

if TYPE_CHECKING:
    from jax_ops._core.call import Call

DTypes = tuple[np.dtype, ...]  # One for each dtype variable of the schema.
Arrays = Sequence[jax.Array]
Gaps = Sequence[jax.Array | None]  # None stands for zero.


class Unavailable(NotImplementedError):
    """One way to compute something does not apply. Another may."""


class Kernel(Protocol):
    def __call__(self, call: "Call", operands: Arrays, tile_axes: int) -> Arrays:
        """Emits the custom call. The first `tile_axes` axes may be split among devices."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    symbolic_zeros: bool = False


@dataclass(eq=False, repr=False)
class Definition:
    schema: Schema
    kernels: dict[tuple[str, DTypes], Kernel] = field(default_factory=dict)  # By platform.
    # The bounds of int attributes that a kernel takes as a narrower type.
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    shape_functions: list[Callable[..., Any]] = field(default_factory=list)
    parallel: tuple[str, ...] = ()
    deterministic: bool = True
    doc: str = ""

    jvp: Rule | None = None
    vjp: Rule | None = None
    transposes: dict[str, Callable[..., Any]] = field(default_factory=dict)
    # Generated derivative kernels. Each takes a call, its operands, and tangents or cotangents.
    automatic_jvp: Callable[["Call", Arrays, Gaps], Gaps] | None = None
    automatic_vjp: Callable[["Call", Arrays, Gaps, Sequence[bool]], Gaps] | None = None
    # The body of an elementwise op, recorded as text for a call's attributes and dtypes.
    expression: Callable[["Call"], str] | None = None
    reference: Callable[..., Any] | None = None
    example: Callable[..., Any] | None = None

    used: bool = False
    derivatives: dict[Any, Any] = field(default_factory=dict, init=False)  # A cache.

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(sorted({platform for platform, _ in self.kernels}))

    @cached_property
    def served(self) -> tuple[DTypes, ...]:
        return tuple(dict.fromkeys(dtypes for _, dtypes in self.kernels))

    @property
    def has_reference(self) -> bool:
        return bool(self.reference or self.expression)

    @cached_property
    def as_result(self) -> Callable[..., Any]:
        """Builds what the caller gets, from one value for each output that is not saved."""
        return self._builder([output for output in self.schema.outputs if not output.saved])

    @cached_property
    def as_outputs(self) -> Callable[..., Any]:
        """Builds what derivative rules get, which has the saved results too."""
        has_saved = any(output.saved for output in self.schema.outputs)
        return self._builder(self.schema.outputs) if has_saved else self.as_result

    def _builder(self, outputs: Sequence[Array]) -> Callable[..., Any]:
        if len(outputs) == 1:
            return lambda value: value
        if self.schema.results and not self.schema.named:
            return lambda *values: values
        return named_tuple(self.schema.name, tuple(output.name for output in outputs))

    def __repr__(self) -> str:
        return self.schema.name


_NAMED_TUPLES: dict[tuple[str, tuple[str, ...]], type] = {}


def named_tuple(name: str, fields: tuple[str, ...]) -> type:
    """One type for each name and fields, so that results of a reloaded op have equal pytrees."""
    if (name, fields) not in _NAMED_TUPLES:
        make: Any = namedtuple
        made = make(name, fields)
        made.__reduce__ = lambda self: (_rebuild, (name, fields, tuple(self)))
        if _NAMED_TUPLES.setdefault((name, fields), made) is made:
            stored_name = f"jax_ops.{name}({','.join(fields)})"
            jax.export.register_namedtuple_serialization(made, serialized_name=stored_name)
    return _NAMED_TUPLES[name, fields]


def _rebuild(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(name, fields)(*values)
