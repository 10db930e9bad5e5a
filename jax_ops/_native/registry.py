"""How a program names a kernel, and which loaded kernel may serve it.

The bridge finds the exact build that a program was lowered with. Where that is not loaded, as for a
program from another machine, it asks `_resolve`.
"""

import atexit
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import jax

from jax_ops import _bridge
from jax_ops._native import abi

# The built-in ops never change their meaning.
BUILTIN = ("builtin",)
# An op that jo.kernel generated has the digest in its name, whichever library holds it. In a
# program two more parts follow: its description, and for how many items it was planned.
IN_NAME = ("generated",)


@dataclass(frozen=True)
class Origin:
    """Where a kernel comes from."""

    library: str
    hash: str  # Of this build. No two builds that one process has loaded share it.
    meaning: tuple[str, ...] = ()  # Digests of what it computes. Builds that share one are alike.

    @property
    def version(self) -> str:
        """As a program holds it. Programs of release 0.1.0 have only the hash."""
        return f"{self.hash}:{','.join(self.meaning)}"

    def is_like(self, other: "Origin") -> bool:
        return self.hash == other.hash or not set(self.meaning).isdisjoint(other.meaning)


@dataclass(frozen=True)
class Wanted:
    """A kernel that a program names."""

    library: str
    schema: str
    variant: str
    platform: str
    meaning: tuple[str, ...]

    @property
    def op(self) -> str:
        return self.schema.partition("(")[0]


# Each may load what is wanted. They run inside XLA's compiler, so must run no JAX computation.
FINDERS: list[Callable[[Wanted], object]] = []

_loaded: dict[tuple[str, str, str], dict[Origin, None]] = defaultdict(dict)


def digest(*parts: object) -> str:
    """For an Origin. The parts must be plain values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def register(
    origin: Origin, schema: str, variant: str, kernel: _bridge.Kernel, dtypes: Sequence[int]
) -> None:
    _bridge.register_kernel(origin.library, schema, variant, origin.version, kernel, dtypes)
    _loaded[schema, variant, abi.PLATFORMS[kernel.platform]][origin] = None


def _resolve(library: str, schema: str, variant: str, version: str, code: int) -> tuple[str, str]:
    """The library and version that serve. Raises LookupError if none may."""
    build, has_meaning, digests = version.partition(":")
    stored = Origin(library, build, tuple(filter(None, digests.split(","))))
    wanted = Wanted(library, schema, variant, abi.PLATFORMS[code], stored.meaning)
    loaded = _loaded[schema, variant, wanted.platform]
    if not any(map(stored.is_like, list(loaded))):
        for find in FINDERS:
            find(wanted)
    namesakes = [origin for origin in list(loaded) if origin.library == library]
    alike = [origin for origin in list(loaded) if stored.is_like(origin)]
    if not alike and not has_meaning and all(o.is_like(namesakes[0]) for o in namesakes):
        alike = namesakes
    if alike:
        chosen = max(reversed(alike), key=lambda origin: origin.hash == build)
        return chosen.library, chosen.version

    if not namesakes:
        problem = (
            f"the library '{library}' is not loaded, or has no {wanted.platform.upper()} kernel "
            f"({variant}) for this op. {_advice(stored)} before running the program"
        )
    elif has_meaning:
        problem = (
            f"the library '{library}' is loaded, but is not known to compute what the program was "
            f"stored with. {_advice(stored)} as it was then, or export the program again"
        )
    else:
        problem = (
            f"the program does not say which of {len(namesakes)} loaded versions of '{library}' it "
            "was stored with. Load only that one, or export the program again"
        )
    raise LookupError(f"{problem}. Schema: {schema}")


def _advice(stored: Origin) -> str:
    if stored.meaning[:1] == IN_NAME:
        return (
            "Call the jo.kernel function once with these shapes, or open the library that "
            "`jax-ops build` made of it with jo.load,"
        )
    if stored.library.startswith("@jax_ops.op"):
        return "Define the function, with the values that it reads,"
    if stored.library.startswith(("inline", "elementwise", "cuda_kernel-")):
        return "Define the op from its source text"
    return "Open it with jo.load, from its built file or its sources, headers and -D flags,"


_bridge.set_resolver(_resolve)


@atexit.register
def _close() -> None:
    try:
        # JAX promises to finish programs that print or call back, and they may hold Python ops.
        with suppress(jax.errors.JaxRuntimeError, ValueError):
            jax.effects_barrier()
    finally:
        _bridge.close_python_kernels()
