"""Finds a library in the cache, or builds it exactly once."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build.cache import COARSEST_STAMP_NS, Entry, FileState, file_state
from jax_ops._build.folders import plain_name, writing_to_cache
from jax_ops._build.recipe import Recipe, Words

_QUIET_SECONDS = 3.0
_ATTEMPTS = 4


def build(
    sources: Words,
    *,
    name: str,
    cflags: Words = (),
    cuda_cflags: Words = (),
    ldflags: Words = (),
    include_dirs: Words = (),
    cuda: bool = False,
    verbose: bool = False,
) -> Path:
    """The path of a shared library built from `sources`. A changed input gives a new path.

    `.cu` files go to nvcc, and with `cuda=True` so do the C++ files.
    """
    recipe = Recipe(sources, cflags, cuda_cflags, ldflags, include_dirs, cuda)
    name = plain_name(name)
    source_paths = [str(source) for source in recipe.sources]
    watched = {*source_paths, *recipe.other_inputs(())}

    def current_entry() -> tuple[Entry, dict[str, FileState]]:
        states = {path: file_state(path) for path in source_paths}
        return Entry(name, [recipe.key(), [state.digest for state in states.values()]]), states

    entry, sources_before = current_entry()
    if library := entry.find():
        if verbose:
            print(f"jax_ops: using the cached {library}", file=sys.stderr)
        return library

    with _notice_if_slow(name), writing_to_cache():
        for _ in range(_ATTEMPTS):
            with entry.locked():
                if library := entry.find():
                    return library
                before = {path: file_state(path) for path in watched} | sources_before
                started = time.time_ns()
                with entry.scratch() as scratch:
                    built = scratch / f"lib{name}.so"
                    read = recipe.make(built, verbose)
                    watched = {*source_paths, *read, *recipe.other_inputs(read)}
                    after = {path: file_state(path) for path in watched}
                    doubtful = [
                        path
                        for path, state in after.items()
                        if _edited(before.get(path), state, started)
                        or (path in read and state.digest is None)
                    ]
                    if not doubtful:
                        return entry.publish(built, after)
            entry, sources_before = current_entry()
    raise BuildError(
        f"Could not build {name}: {doubtful[0]} changed or went missing during each of "
        f"{_ATTEMPTS} attempts. Load it again once nothing is writing to that file."
    )


def _edited(before: FileState | None, after: FileState, started: int) -> bool:
    """Whether the compiler may have read something other than what the file now holds."""
    if before is not None:
        return (before.digest, before.stamp) != (after.digest, after.stamp)
    if after.stamp is None:
        return False
    # A header first heard of from the compiler can be judged only by its change time.
    changed = after.stamp[-1]
    whole_seconds = changed % 1_000_000_000 == 0
    return changed + (COARSEST_STAMP_NS if whole_seconds else 0) >= started


@contextmanager
def _notice_if_slow(name: str) -> Iterator[None]:
    message = f"jax_ops: building {name}; later loads will use the cache."
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(message, file=sys.stderr, flush=True))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
