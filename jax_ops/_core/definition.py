"""Everything known of an op: its schema, its kernels and the sources of its derivatives."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

import jax
import numpy as np

from jax_ops._schema import Array, Schema

if TYPE_CHECKING:
    from jax_ops._core.call import Call

DTypes = tuple[np.dtype, ...]  # One for each dtype variable of the schema.
Arrays = Sequence[jax.Array]
Gaps = Sequence[jax.Array | None]  # None stands for zero.
UserFunction = Callable[..., Any]  # Its parameters and results depend on the schema.


class Unavailable(NotImplementedError):
    """One way to compute something does not apply. Another may."""


class Lowering(Protocol):
    def __call__(self, call: "Call", operands: Arrays, tile_axes: int) -> Arrays:
        """Emits the custom call. The first `tile_axes` axes may be split among devices."""


@dataclass(frozen=True)
class Point:
    """Where a derivative is taken."""

    call: "Call"
    operands: Arrays
    results: Arrays
    wanted: Sequence[bool]  # The operands that are perturbed.


class Rank(IntEnum):
    """The order in which sources are tried."""

    FORWARD_PASS = 0
    RULE = 1
    LINEAR = 2
    GENERATED = 3
    RECORDED = 4
    REFERENCE = 5


class Source:
    """One way to differentiate an op. A subclass overrides what it can do.

    A method raises Unavailable to leave the work to the next source. Sources of the ranks RULE and
    LINEAR are the author's own: they may read results, and one mode is transposed to give the
    other. Later ones may read only operands, and are not called until they are needed.
    """

    rank: ClassVar[Rank]
    is_differentiable: ClassVar[bool] = True  # Whether it gives both modes, and the next order.
    evaluates: ClassVar[bool] = False
    is_generated: ClassVar[bool] = False  # Whatever its rank, it is not the author's.

    def jvp(self, point: Point, tangents: Gaps) -> Gaps:
        """From a tangent for each operand to one for each result."""
        raise Unavailable

    def vjp(self, point: Point, cotangents: Gaps) -> Gaps:
        """From a cotangent for each result to one for each operand."""
        raise Unavailable

    def transpose(self, point: Point, cotangents: Gaps) -> Gaps:
        """As `vjp`, but only if the op is linear in the wanted operands, which hold no values."""
        raise Unavailable

    def evaluate(self, call: "Call", operands: Arrays) -> Gaps:
        """With `evaluates`, the results in plain JAX. Saved ones are None."""
        raise Unavailable

    def primal(self, call: "Call", operands: Arrays, wanted: Sequence[bool]) -> Arrays:
        """The results under differentiation, if they may differ from the kernel's."""
        raise Unavailable

    def instead(self, call: "Call", operands: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        """The results and their tangents, so that the op's kernel does not run at all."""
        raise Unavailable


SomeSource = TypeVar("SomeSource", bound=Source)


@dataclass(eq=False, repr=False)
class Definition:
    schema: Schema
    kernels: dict[tuple[str, DTypes], Lowering] = field(default_factory=dict)  # By platform.
    # By platform, a function that says why this machine cannot run its kernels, or gives None.
    obstacles: dict[str, Callable[[], str | None]] = field(default_factory=dict)
    # The bounds of int attributes that a kernel takes as a narrower type.
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    shape_functions: list[UserFunction] = field(default_factory=list)
    parallel: tuple[str, ...] = ()
    deterministic: bool = True
    # From which operands a vmap maps, to which results then differ along it. By default all do.
    reach: Callable[[tuple[bool, ...]], Sequence[bool]] | None = None
    # Likewise, from which operands have tangents to which results do.
    perturbs: Callable[[tuple[bool, ...]], Sequence[bool]] | None = None
    doc: str = ""

    sources: list[Source] = field(default_factory=list)  # In the order of their ranks.
    example: UserFunction | None = None

    used: bool = False
    derivatives: dict[Any, Any] = field(default_factory=dict, init=False)  # A cache.

    def add(self, source: Source) -> None:
        """Adds a source, in place of any of its class."""
        others = [other for other in self.sources if type(other) is not type(source)]
        self.sources = sorted([*others, source], key=lambda each: each.rank)

    def source(self, kind: type[SomeSource]) -> SomeSource | None:
        return next((source for source in self.sources if isinstance(source, kind)), None)

    def obstacle(self, platform: str) -> str | None:
        """It may load code on a device, so ask only for a call that is to run there."""
        return self.obstacles[platform]() if platform in self.obstacles else None

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(sorted({platform for platform, _ in self.kernels}))

    @cached_property
    def served(self) -> tuple[DTypes, ...]:
        return tuple(dict.fromkeys(dtypes for _, dtypes in self.kernels))

    @property
    def has_reference(self) -> bool:
        return any(source.evaluates for source in self.sources)

    @cached_property
    def as_result(self) -> UserFunction:
        """Builds what the caller gets, from one value for each output that is not saved."""
        return self._builder(self.schema.declared.public)

    @cached_property
    def as_outputs(self) -> UserFunction:
        """Builds what derivative rules get, which has the saved results too."""
        has_saved = any(output.saved for output in self.schema.outputs)
        return self._builder(self.schema.declared.outputs) if has_saved else self.as_result

    def _builder(self, outputs: Sequence[Array]) -> UserFunction:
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


def _rebuild(name: str, fields: tuple[str, ...], values: tuple[object, ...]) -> object:
    return named_tuple(name, fields)(*values)
