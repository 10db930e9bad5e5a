"""The build cache.

A build's headers are known only once it has run, so a look-up has two steps. What is known
beforehand (sources, flags, compiler, CPU) names an entry. The entry holds one version for each
state of the other inputs that has been built. Its manifest has the contents of the files that were
read, and the places where a file that comes or goes would change what is read:

    libraries/NAME-KEY/VERSION/libNAME.so
    libraries/NAME-KEY/VERSION/manifest.json
    locks/LOCK              held by the one process that builds an entry whose KEY ends in LOCK
    scratch/LOCK.RANDOM/    a build in progress

Readers wait for no build, since files arrive by rename and the manifest arrives last. The locks
are the kernel's, so they end with their process.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from jax_ops._build import space
from jax_ops._build.folders import cache_dir, cache_location
from jax_ops._build.process import UNLIMITED, Deadline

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
        stamp = file_stamp(path)
    except OSError:
        return FileState(None, None, False)
    return FileState(digest, stamp, stamp is not None and _settled(stamp))


def file_stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _settled(stamp: list[int]) -> bool:
    return stamp[-1] < time.time_ns() - COARSEST_STAMP_NS


def _unchanged(path: str, recorded: FileState) -> bool:
    if recorded.settled and file_stamp(path) == recorded.stamp:
        return True
    return file_state(path).digest == recorded.digest


class FolderState(NamedTuple):
    """Which of some names are files in a folder. While its stamp holds, none has come or gone."""

    files: dict[str, bool]
    stamp: list[int] | None
    settled: bool


def folder_states(paths: Iterable[str]) -> dict[str, FolderState]:
    names = defaultdict(list)
    for folder, name in map(os.path.split, sorted(paths)):
        names[folder or "."].append(name)
    return {folder: _folder_state(folder, names[folder]) for folder in names}


def _folder_state(folder: str, names: list[str]) -> FolderState:
    stamp = file_stamp(folder)  # Taken first, so that a file that appears meanwhile alters it.
    if stamp is None:
        return FolderState(dict.fromkeys(names, False), None, True)
    paths = {name: os.path.join(folder, name) for name in names}
    # A link's target comes and goes in some other folder.
    settled = _settled(stamp) and not any(map(os.path.islink, paths.values()))
    return FolderState({name: os.path.isfile(path) for name, path in paths.items()}, stamp, settled)


def _same_files(folder: str, recorded: FolderState) -> bool:
    if recorded.settled and file_stamp(folder) == recorded.stamp:
        return True
    return all(os.path.isfile(f"{folder}/{name}") == was for name, was in recorded.files.items())


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


class Entry:
    """All the versions of one library that differ only in headers and linked files."""

    def __init__(self, name: str, recipe: object, suffix: str = ".so") -> None:
        key = _hash(recipe)
        self._root = cache_location()
        self._folder = self._root / "libraries" / f"{name}-{key}"
        self._note = self._folder / ("0" * len(key))  # Named as a version, to be trimmed as one.
        self._lock = key[-3:]  # A lock file cannot be removed safely, so their number is fixed.
        self._library_name = f"lib{name}{suffix}"

    @property
    def asks_preprocessor(self) -> bool:
        """Whether a build has found that no manifest can tell when these sources change."""
        return self._note.is_dir()

    def ask_preprocessor(self) -> None:
        space.claim(self._root, self._note)
        self._note.mkdir(parents=True, exist_ok=True)

    def find(self) -> Path | None:
        """The intact library that was built from the files as they are now."""
        versions = {folder: file_stamp(str(folder)) or [0] for folder in self._folder.glob("*")}
        for version in sorted(versions, key=lambda folder: -versions[folder][-1]):
            library = version / self._library_name
            with suppress(OSError, ValueError, TypeError, KeyError):  # Damage is a miss.
                manifest = json.loads((version / "manifest.json").read_bytes())
                if all(
                    _unchanged(path, FileState(*state)) for path, state in manifest["inputs"]
                ) and all(
                    _same_files(path, FolderState(*state)) for path, state in manifest["folders"]
                ):
                    space.claim(self._root, version)
                    if _unchanged(str(library), FileState(*manifest["library"])):
                        return library
        return None

    @contextmanager
    def locked(self, deadline: Deadline = UNLIMITED) -> Iterator[None]:
        """Waits for the sole right to build this entry, and tidies the cache afterwards."""
        root, limit = cache_dir(), space.size_limit()
        for folder in ("locks", "scratch"):
            (root / folder).mkdir(exist_ok=True)
        try:
            held = FileLock(root / "locks" / self._lock).acquire(timeout=deadline.seconds_left())
        except Timeout:
            raise deadline.missed(f"wait for another build of {self._library_name}") from None
        with held:
            yield
        _sweep(root)
        with suppress(OSError):  # In a shared cache, some files are other users'.
            space.trim(root, limit)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, for the holder of the lock to work in."""
        folder = self._root / "scratch" / f"{self._lock}.{uuid.uuid4().hex[:12]}"
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove_scratch(folder)

    def publish(
        self,
        built: Path,
        inputs: Mapping[str, FileState],
        folders: Mapping[str, FolderState] | None = None,
    ) -> Path:
        """Moves a finished library from its scratch folder into the cache."""
        state = file_state(str(built))
        version = self._folder / _hash([state.digest, {p: s.digest for p, s in inputs.items()}])
        space.claim(self._root, version)
        version.mkdir(parents=True, exist_ok=True)
        library = version / self._library_name
        if file_state(str(library)).digest != state.digest:
            built.replace(library)
        # Recent files come first: they are the likeliest to differ, which ends a comparison.
        recent_first = sorted(inputs.items(), key=lambda item: -(item[1].stamp or [0])[-1])
        manifest = {"library": state, "inputs": recent_first, "folders": [*(folders or {}).items()]}
        draft = built.with_name("manifest.json")
        draft.write_text(json.dumps(manifest))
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
