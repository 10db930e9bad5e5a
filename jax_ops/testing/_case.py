"""One call of an op under test, as a function of flat arrays, and the verdicts of a check."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._base import _dtypes
from jax_ops._core import arguments, primitive
from jax_ops._core.attrs import Attrs
from jax_ops._core.call import Call
from jax_ops._core.definition import Definition, DTypes

Values = list[np.ndarray]
# From the second call of a program on, JAX raises a kernel's error as a ValueError.
KERNEL_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


class Fault(Exception):
    """The op failed a check."""

    def __init__(self, check: str, problem: str) -> None:
        super().__init__(problem)
        self.check = check


class Skip(Exception):
    """A check does not apply. The message says why."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a function, and makes it return NumPy arrays."""
    # Each program runs a few times on small arrays, so compiling is nearly all of its cost.
    jitted = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    return lambda *args: jax.tree.map(np.asarray, jitted(*args))


@dataclass(frozen=True)
class Leeway:
    """What the user excuses."""

    tolerance: float
    nondifferentiable: frozenset[str]


@dataclass(frozen=True, eq=False)
class Case:
    op: Definition
    inputs: tuple[Any, ...]  # For each argument a NumPy array, a list of them, or None.
    attrs: Mapping[str, Any]
    dtypes: DTypes
    device: Any
    leeway: Leeway

    @contextmanager
    def scope(self) -> Iterator[None]:
        variables = dict(zip(self.op.schema.variables, self.dtypes))
        specs = (*self.op.schema.args, *self.op.schema.results)
        wide = any(_dtypes.real(spec.dtype.resolve(variables)).itemsize == 8 for spec in specs)
        has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        with jax.enable_x64(wide or has_x64), jax.default_device(self.device):
            yield

    @cached_property
    def arrays(self) -> Values:
        """One for each operand of the call."""
        return jax.tree.leaves(self.inputs)

    def regroup(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        structure: Any = jax.tree.structure(self.inputs)
        return structure.unflatten(arrays)

    def prepare(self, *arrays: ArrayLike) -> tuple[Call, list[jax.Array], Callable[..., Any]]:
        """The call, its operands, and what gives its results the shapes that the caller sees."""
        call, operands, shapes = arguments.prepare(
            self.op, self.regroup(arrays), Attrs(self.op, self.attrs)
        )

        def finish(results: Sequence[Any]) -> list[Any]:
            pairs = zip(results, shapes)
            return [y if y is None or shape is None else y.reshape(shape) for y, shape in pairs]

        return call, operands, finish

    @cached_property
    def call(self) -> Call:
        calls = []
        jax.eval_shape(lambda *arrays: calls.append(self.prepare(*arrays)[0]), *self.arrays)
        return calls[0]

    def function(self, *arrays: ArrayLike) -> list[jax.Array]:
        """All results, the saved ones included."""
        return primitive.apply(self.op, self.regroup(arrays), Attrs(self.op, self.attrs))[1]

    @cached_property
    def run(self) -> Callable[..., Values]:
        return compiled(self.function)

    @property
    def names(self) -> list[str]:
        return [result.spec.name for result in self.call.results]

    def fingerprint(self) -> str:
        contents = hashlib.sha256(b"".join(x.tobytes() for x in self.arrays))
        return f"{self.describe(values=False)} {contents.hexdigest()}"

    def describe(self, values: bool) -> str:
        def text(value: np.ndarray | list[np.ndarray] | None) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if value is None:
                return "None"
            shown = f" {' '.join(str(value).split())}" if values and 0 < value.size <= 12 else ""
            return f"{value.dtype}{list(value.shape)}{shown}"

        named = [f"{arg.name}: {text(x)}" for arg, x in zip(self.op.schema.args, self.inputs)]
        return ", ".join([*named, *(f"{name}={value!r}" for name, value in self.attrs.items())])
