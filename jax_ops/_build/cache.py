"""The build cache.

A build's headers are known only once it has run, so a look-up has two steps. What is known
beforehand (sources, flags, compiler, CPU) names an entry. The entry holds one version for each
state of the other inputs that has been built, with a manifest of their contents:

    libraries/NAME-KEY/VERSION/libNAME.so
    libraries/NAME-KEY/VERSION/manifest.json
    locks/NAME-KEY              held by the one process that builds this entry
    scratch/NAME-KEY.RANDOM/    a build in progress

Readers take no lock, since files arrive by rename and the manifest arrives last. The locks are
the kernel's, so they end with their process.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from jax_ops._build.folders import cache_dir, cache_location

# The coarsest time stamps among file systems in use.
COARSEST_STAMP_NS = 2_000_000_000


class FileState(NamedTuple):
    digest: str | None  # None where there is no such file.
    stamp: list[int] | None  # Size, inode, modification time and change time.
    settled: bool  # Whether the stamp is old enough that any further edit must alter it.


def file_state(path: str) -> FileState:
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Taken second, so that an edit during the read shows as a recent stamp.
        stamp = _stamp(path)
    except OSError:
        return FileState(None, None, False)
    return FileState(digest, stamp, stamp[-1] < time.time_ns() - COARSEST_STAMP_NS)


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _unchanged(path: str, recorded: FileState) -> bool:
    with suppress(OSError):
        if recorded.settled and _stamp(path) == recorded.stamp:
            return True
    return file_state(path).digest == recorded.digest


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


class Entry:
    """All the versions of one library that differ only in headers and linked files."""

    def __init__(self, name: str, recipe: object, suffix: str = ".so") -> None:
        self._key = f"{name}-{_hash(recipe)}"
        self._folder = cache_location() / "libraries" / self._key
        self._library_name = f"lib{name}{suffix}"

    def find(self) -> Path | None:
        """The intact library that was built from the files as they are now."""
        try:
            versions = sorted(os.scandir(self._folder), key=lambda v: -v.stat().st_mtime_ns)
        except OSError:
            return None
        for version in versions:
            library = Path(version, self._library_name)
            with suppress(OSError, ValueError, TypeError, KeyError):  # Damage is a miss.
                manifest = json.loads(Path(version, "manifest.json").read_bytes())
                files = [*manifest["inputs"], (str(library), manifest["library"])]
                if all(_unchanged(path, FileState(*state)) for path, state in files):
                    return library
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for the sole right to build this entry."""
        root = cache_dir()
        for folder in ("locks", "scratch"):
            (root / folder).mkdir(exist_ok=True)
        with FileLock(root / "locks" / self._key):
            yield
        _sweep(root)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder with a new name: a killed build's compiler may still be writing."""
        folder = cache_location() / "scratch" / f"{self._key}.{uuid.uuid4().hex[:12]}"
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove_scratch(folder)

    def publish(self, built: Path, inputs: Mapping[str, FileState]) -> Path:
        """Moves a finished library from its scratch folder into the cache."""
        state = file_state(str(built))
        version = self._folder / _hash([state.digest, {p: s.digest for p, s in inputs.items()}])
        version.mkdir(parents=True, exist_ok=True)
        library = version / self._library_name
        if file_state(str(library)).digest != state.digest:
            built.replace(library)
        # Recent files come first: they are the likeliest to differ, which ends a comparison.
        recent_first = sorted(inputs.items(), key=lambda item: -(item[1].stamp or [0])[-1])
        draft = built.with_name("manifest.json")
        draft.write_text(json.dumps({"library": state, "inputs": recent_first}))
        draft.replace(version / draft.name)
        return library


def _sweep(root: Path) -> None:
    """Removes the scratch folders of killed builds: those whose lock is free."""
    for folder in (root / "scratch").iterdir():
        with suppress(Timeout, OSError), FileLock(root / "locks" / folder.stem, timeout=0):
            _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    # A build that has to work outside the cache leaves a link to that place, of the same name.
    outside = folder / folder.name
    if outside.is_symlink() and outside.readlink().name.startswith(folder.name):
        shutil.rmtree(outside.readlink(), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
