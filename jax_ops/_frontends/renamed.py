"""The private modules that pickles of release 0.1.0 name, and what stands for their contents."""

import sys
from collections.abc import Callable
from types import ModuleType

from jax_ops._core.overloads import overloaded
from jax_ops._frontends.export import export
from jax_ops._frontends.ffi import from_ffi
from jax_ops._frontends.files import load, load_inline
from jax_ops._frontends.python import op
from jax_ops._frontends.strings import cuda_kernel, elementwise

_GONE: dict[str, dict[str, Callable[..., object]]] = {
    "_export": {"export": export},
    "_from_ffi": {"from_ffi": from_ffi},
    "_library": {
        "load": load,
        "load_inline": load_inline,
        "_op_of": lambda library, name: library()[name],
    },
    "_python": {},
    "_python.decorator": {
        "op": op,
        "_decorate": lambda schema, function, **options: op(schema, **options)(function),
    },
    "_runtime": {},
    "_runtime.body": {"elementwise": elementwise},
    "_runtime.function": {"cuda_kernel": cuda_kernel},
    "sparse._overloads": {
        "overloaded": overloaded,
        "_overload_of": lambda op, key: op()._ops[key],
    },
}


def install() -> None:
    for name, contents in _GONE.items():
        module = sys.modules[f"jax_ops.{name}"] = ModuleType(f"jax_ops.{name}")
        vars(module).update(contents, __path__=[])
