"""jax.export for programs that hold ops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax

from jax_ops._builtin import load_builtin
from jax_ops._errors import LoadError
from jax_ops._from_ffi import TARGETS
from jax_ops._library import BUILTIN_FOLDER
from jax_ops._native.kernel import TARGET, TILED_TARGET


def export(
    jitted: Any, *, disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (), **options: Any
) -> Callable[..., jax.export.Exported]:
    """`jax.export.export`, with the custom calls of ops allowed.

    The program names its libraries, so a process that runs it must have loaded them. Importing
    jax_ops loads the built-in ones.
    """
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, (TARGET, TILED_TARGET, *TARGETS))
    return jax.export.export(jitted, disabled_checks=(*disabled_checks, *allowed), **options)


def _load_builtins() -> None:
    """A stored program may call built-in ops, whose libraries users have no way to load."""
    for name in sorted({path.name.split(".")[0] for path in BUILTIN_FOLDER.glob("lib*.so")}):
        # Whatever goes wrong here is raised again by the first function that needs the library.
        with suppress(LoadError, OSError, ValueError):
            load_builtin(name.removeprefix("lib"))


_load_builtins()
