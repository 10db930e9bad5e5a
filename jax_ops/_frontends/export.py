"""jax.export for programs that hold ops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_ops._frontends.ffi import TARGETS
from jax_ops._native import targets


def export(
    jitted: jax.stages.Wrapped,
    *,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
    **options: Any,
) -> Callable[..., jax.export.Exported]:
    """`jax.export.export`, with the custom calls of ops allowed.

        stored = jo.export(jax.jit(model))(x).serialize()

    The program names its libraries, so a process that runs it must have loaded them.
    """
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, (*targets.ALL, *TARGETS))
    return jax.export.export(jitted, disabled_checks=(*disabled_checks, *allowed), **options)
