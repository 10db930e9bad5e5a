"""Keeps the build cache within its size, and never removes what a live process uses.

A process lists each folder that it uses in a file of its own, `claims/RANDOM`, on which it holds a
lock until it ends. After a build, `trim` removes the folders that have gone unused for longest,
except those in a list that is still locked.

A claim is written under a shared lock on `claims.lock`, and `trim` reads the claims and removes
folders under an exclusive one. So a folder that exists after it was claimed will stay.
"""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_ops._base.errors import BuildError

_DEFAULT_LIMIT = "1G"
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_HASH = "[0-9a-f]" * 24
_PATTERNS = (f"libraries/*-{_HASH}/{_HASH}", f"inline/{_HASH}")

# For each cache, the descriptor of this process's list, and what that holds.
_own_lists: dict[Path, tuple[int, set[Path]]] = {}


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("JAX_OPS_CACHE_SIZE") or _DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG])I?B?", text.strip().upper())):
        raise BuildError(f"JAX_OPS_CACHE_SIZE is {text!r}. Set it to a size such as 500M or 4G.")
    return int(float(match[1]) * _UNITS[match[2]])


def claim(root: Path, folder: Path) -> None:
    """Keeps `folder`, which need not exist yet, in the cache at `root` while this process lives."""
    # A read-only cache takes no claims, and still serves.
    with suppress(OSError):
        descriptor, listed = _own_list(root)
        if folder not in listed:
            with _gate(root, fcntl.LOCK_SH):
                os.write(descriptor, os.fsencode(f"{folder.relative_to(root)}\n"))
            listed.add(folder)
            os.utime(folder)


def trim(root: Path, limit: int) -> None:
    """Removes unclaimed folders, the least recently used first, until `limit` bytes are left."""
    folders = []
    for folder in (folder for pattern in _PATTERNS for folder in root.glob(pattern)):
        with suppress(OSError):  # Another process may be removing it.
            size = sum(file.stat().st_size for file in folder.iterdir())
            folders.append((folder.stat().st_mtime_ns, size, folder))
    excess = sum(size for _, size, _ in folders) - limit
    with _gate(root, fcntl.LOCK_EX):
        claimed = _live_claims(root)
        parents = {folder.parent for folder in claimed}
        for _, size, folder in sorted(folders):
            if excess > 0 and folder not in claimed:
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
                if folder.parent not in parents:
                    with suppress(OSError):  # It holds other versions.
                        folder.parent.rmdir()


@contextmanager
def _gate(root: Path, mode: int) -> Iterator[None]:
    with open(root / "claims.lock", "a+b") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a fork shares the file.


def _own_list(root: Path) -> tuple[int, set[Path]]:
    # The user may have deleted the cache since the list was made.
    if root not in _own_lists or not os.fstat(_own_lists[root][0]).st_nlink:
        (root / "claims").mkdir(parents=True, exist_ok=True)
        with _gate(root, fcntl.LOCK_EX):
            _live_claims(root)  # Or lists would pile up where nothing is ever built.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            descriptor = os.open(root / "claims" / uuid.uuid4().hex, flags, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _own_lists[root] = descriptor, set()
    return _own_lists[root]


def _live_claims(root: Path) -> set[Path]:
    """Also removes the lists of processes that have ended."""
    claimed: set[Path] = set()
    for path in root.glob("claims/*"):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                claimed.update(root / line for line in os.fsdecode(file.read()).splitlines())
            else:
                path.unlink()
    return claimed
