"""Finds back ends by name."""

from collections.abc import Sequence
from typing import TypeVar

from jax_ops._native.library import BACKENDS, Library
from jax_ops.graph import _native
from jax_ops.graph._backend import Backend

Source = TypeVar("Source", Backend, Library)
Choice = str | Backend | Library

# Each with the loaded back end of its name that it hides, if any. A later load shows again.
_registered: dict[str, tuple[Backend, object]] = {}


def register_backend(backend: Source) -> Source:
    """Lets `optimize_for` find a back end, or those of a loaded library, by name.

    It takes the place of an earlier one of that name.

        register_backend(Backend("quick", [QuickSine()]))
        fast = jax_ops.optimize_for(f, "quick")
    """
    if not isinstance(backend, Backend | Library):
        raise TypeError(f"register_backend takes a Backend or a Library, not {backend!r:.60}")
    for found in resolve(backend):
        _registered[found.name] = found, BACKENDS.get(found.name)
    return backend


def resolve(choice: Choice | Sequence[Choice]) -> list[Backend]:
    if isinstance(choice, Backend):
        return [choice]
    if isinstance(choice, str):
        return [_by_name(choice)]
    if isinstance(choice, Library):
        if found := _native.backends(choice):
            return found
        raise ValueError(f"{choice} declares no back end. Add a JO_BACKEND block")
    if isinstance(choice, list | tuple):
        return [backend for item in choice for backend in resolve(item)]
    raise TypeError(
        f"a back end is a name, a Backend, a Library or a list of those, not {choice!r:.60}"
    )


def _by_name(name: str) -> Backend:
    if name in _registered and _registered[name][1] is BACKENDS.get(name):
        return _registered[name][0]
    if name in BACKENDS:
        return _native.NativeBackend(BACKENDS[name])
    known = ", ".join(map(repr, sorted({*_registered, *BACKENDS})))
    raise ValueError(
        f"no back end is named {name!r}, only {known}. Load its library with jax_ops.load, or "
        "add it with jax_ops.graph.register_backend"
    )
