"""Opens a built library, and holds its ops."""

from collections.abc import Iterator, Mapping
from operator import getitem
from pathlib import Path

from jax_ops import _bridge
from jax_ops._base.errors import LoadError
from jax_ops._core.op import Op
from jax_ops._core.overloads import overloaded
from jax_ops._core.pickling import Remake
from jax_ops._native import binary, declarations, registry
from jax_ops._native.abi import Role
from jax_ops._native.registry import Origin

# The graph back ends of loaded libraries, by name: the ops that JO_BACKEND declares.
BACKENDS: dict[str, Op] = {}
BACKEND_PREFIX = "jo_backend_"
# The kernels of jo.kernel that loaded libraries hold, by name.
GENERATED: dict[str, tuple[Origin, _bridge.Kernel]] = {}


class Library:
    """The ops of a library. Reach one as `lib.swish` or `lib["swish"]`, or iterate over them.

    Example:
        for op in jo.load("examples/rms_norm.cc"):
            print(op.schema)
    """

    __module__ = "jax_ops"

    # No public attribute, since any name may be an op's.
    def __init__(self, name: str, ops: Mapping[str, Op]) -> None:
        self._name, self._ops = name, dict(ops)
        vars(self).update(ops)

    def __getitem__(self, name: str) -> Op:
        if name not in self._ops:
            raise KeyError(self._unknown(name))
        return self._ops[name]

    def __getattr__(self, name: str) -> Op:
        raise AttributeError(name if name.startswith("_") else self._unknown(name))

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops.values())

    def __len__(self) -> int:
        return len(self._ops)

    def __contains__(self, op: object) -> bool:
        return op in self._ops or op in self._ops.values()

    def __repr__(self) -> str:
        return f"<jax_ops.Library {self._name}: {', '.join(self._ops)}>"

    def _pickle_as(self, remake: Remake) -> None:
        for name, op in self._ops.items():
            op._pickle_as(Remake(getitem, remake, name))

    def _unknown(self, name: str) -> str:
        return f"the library '{self._name}' has no op {name!r}, only {', '.join(self._ops)}"


def open_library(path: Path, name: str, *, immutable: bool, meaning: tuple[str, ...]) -> Library:
    """An `immutable` file never changes. `meaning` is as in Origin."""
    digest, declared = binary.read_ops(path, immutable)
    if not declared:
        raise LoadError(f"the library '{name}' declares no op. Add m.op(...) in a JO_LIBRARY block")
    name = name.encode(errors="replace").decode()
    generated = [each for each in declared if "generated" in dict(each.properties)]
    for each in generated:
        _add_generated(Origin(name, digest, registry.IN_NAME), each)
    declared = [each for each in declared if each not in generated]
    ops = declarations.define_overloads(Origin(name, digest, meaning), declared)
    library = Library(name, {name: overloaded(*map(Op, each)) for name, each in ops.items()})
    for op in library:
        if op.name.startswith(BACKEND_PREFIX):
            BACKENDS[op.name.removeprefix(BACKEND_PREFIX)] = op
    return library


def _add_generated(origin: Origin, declaration: _bridge.Declaration) -> None:
    """Its schema is not parsed, since it may have more arrays than one that a user writes."""
    (kernel,) = declaration.kernels
    dtypes = [param.dtype for param in kernel.params if param.role != Role.NUMBER]
    registry.register(origin, declaration.schema, "", kernel, dtypes)
    GENERATED[declaration.schema.partition("(")[0]] = origin, kernel
