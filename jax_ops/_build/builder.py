"""Finds a library in the cache, or builds it exactly once."""

import math
import os
import sys
import time
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build import zig
from jax_ops._build.cache import (
    COARSEST_STAMP_NS,
    Entry,
    FileState,
    file_stamp,
    file_state,
    folder_states,
)
from jax_ops._build.folders import plain_name, writing_to_cache
from jax_ops._build.notices import progress
from jax_ops._build.process import Deadline
from jax_ops._build.recipe import Recipe, Words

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
    freestanding: bool = False,
    verbose: bool = False,
    timeout: float | None = None,
) -> Path:
    """The path of a shared library built from `sources`. A changed input gives a new path.

    `.cu` files go to nvcc, and with `cuda=True` so do the C++ files. After `timeout` seconds, with
    any wait for another process's build, the compiler is killed and `BuildTimeoutError` is raised.
    A missing compiler raises `NoCompilerError`, and one that rejects a line of the sources raises
    `SourceError`. Any other failure, such as a full disk, raises their base class, `BuildError`.

    `freestanding` promises that the sources use neither exceptions nor the C++ library.
    """
    deadline = Deadline(math.inf if timeout is None else timeout)
    recipe = Recipe(sources, cflags, cuda_cflags, ldflags, include_dirs, cuda, freestanding)
    name = plain_name(name)
    source_paths = [str(source) for source in recipe.sources]
    watched = {*source_paths, *recipe.named_files()}

    def current_entry() -> tuple[Entry, dict[str, FileState], bool]:
        """The entry, the sources that named it, and whether their preprocessed text did too."""
        states = {path: file_state(path) for path in source_paths}
        key = [recipe.key(), [state.digest for state in states.values()]]
        if not (entry := Entry(name, key)).asks_preprocessor:
            return entry, states, False
        return Entry(name, [key, recipe.preprocessed(deadline)]), states, True

    entry, sources_before, preprocessed = current_entry()
    if library := entry.find():
        if verbose:
            print(f"jax_ops: using the cached {library}", file=sys.stderr)
        return library

    with progress(name) as stage, writing_to_cache():
        for _ in range(_ATTEMPTS):
            stage("waiting for the cache")
            with entry.locked(deadline), entry.scratch() as scratch:
                if library := entry.find():
                    return library
                stage(zig.SLOW_STAGE if recipe.needs_zigs_runtimes else "compiling")
                before = {path: file_state(path) for path in watched} | sources_before
                started = time.time_ns()
                built = scratch / f"lib{name}.so"
                read = recipe.make(built, verbose, deadline)
                search = recipe.search(read, scratch, deadline)
                folders = folder_states(search.places)
                watched = {*source_paths, *read, *recipe.named_files()}
                after = {path: file_state(path) for path in watched}
                doubtful = [
                    path
                    for path, state in after.items()
                    if _edited(before.get(path), state, started)
                    or (path in read and state.digest is None)
                ]
                # The compiler may have looked for these before they appeared.
                doubtful += [
                    path
                    for path in filter(os.path.isfile, search.places - watched)
                    if _changed_since(file_stamp(path), started)
                ]
                if not (search.is_complete or preprocessed):
                    entry.ask_preprocessor()
                    doubtful += source_paths
                if not doubtful:
                    return entry.publish(built, after, folders)
            entry, sources_before, preprocessed = current_entry()
    raise BuildError(
        f"Could not build {name}: {doubtful[0]} changed or went missing during each of "
        f"{_ATTEMPTS} attempts. Load it again once nothing is writing to that file."
    )


def _edited(before: FileState | None, after: FileState, started: int) -> bool:
    """Whether the compiler may have read something other than what the file now holds."""
    if before is not None:
        return (before.digest, before.stamp) != (after.digest, after.stamp)
    # A header first heard of from the compiler can be judged only by its change time.
    return _changed_since(after.stamp, started)


def _changed_since(stamp: list[int] | None, started: int) -> bool:
    if stamp is None:
        return False
    changed = stamp[-1]
    whole_seconds = changed % 1_000_000_000 == 0
    return changed + (COARSEST_STAMP_NS if whole_seconds else 0) >= started
