"""Opens a shared library, once its file has shown that this process can run it."""

import ctypes
import ctypes.util
import hashlib
import os
import re
import struct
import tempfile
from pathlib import Path

from jax_ops import _bridge, _build
from jax_ops._base.errors import LoadError
from jax_ops._native import images

# The start of JoManifest in abi.h.
_MAGIC = b"\x89jax_ops library".ljust(20, b"\0")
_FIELDS = struct.Struct("I232s")

_opened: dict[str, list[_bridge.Declaration]] = {}  # By the hash of the file.
_opened_in_place: dict[Path, int] = {}


def read_ops(path: Path, immutable: bool) -> tuple[str, list[_bridge.Declaration]]:
    """Returns the hash of its contents, and its ops. An `immutable` file never changes."""
    contents = path.read_bytes()
    digest = hashlib.sha256(contents).hexdigest()[:32]
    if digest not in _opened:
        _handshake(path, contents)
        try:
            _opened[digest] = _open(path, contents, immutable)
        except RuntimeError as error:
            raise LoadError(f"cannot load {path}: {_demangle(str(error))}") from None
    return digest, _opened[digest]


def _handshake(path: Path, contents: bytes) -> None:
    contents = _own_image(path, contents)
    at = contents.find(_MAGIC) + len(_MAGIC)
    if at < len(_MAGIC) or at + _FIELDS.size > len(contents):
        raise LoadError(
            f"{path} is not a jax_ops library. Build it from sources that include <jax_ops/op.h> "
            "and have a JO_LIBRARY block"
        )
    version, features = _FIELDS.unpack_from(contents, at)
    if version > _bridge.ABI_VERSION:
        raise LoadError(
            f"{path} has ABI version {version}, but this jax_ops reads up to version "
            f"{_bridge.ABI_VERSION}. Upgrade jax-ops, or build the library again with this one"
        )
    needed = set(features.partition(b"\0")[0].decode(errors="replace").split())
    if missing := needed - _build.cpu_features():
        raise LoadError(
            f"{path} needs {', '.join(sorted(missing))}, which this CPU lacks. Build it on this "
            "machine, or with jax_ops_add_library, which picks an instruction set at run time"
        )


def _own_image(path: Path, contents: bytes) -> bytes:
    try:
        found = images.images_in(contents)
    except images.CutShortError:
        # The loader would map the file, and the process die at the first missing page.
        raise LoadError(f"{path} is cut short. Build or copy it again") from None
    for image in found:
        if image.platform == images.this_platform():
            return image.contents
    raise LoadError(
        f"{path} was built for {' and '.join(image.platform for image in found)}, but this Python "
        f"is for {images.this_platform()}. Build it again for this platform"
    )


def _open(path: Path, contents: bytes, immutable: bool) -> list[_bridge.Declaration]:
    if immutable:
        return _bridge.open_library(os.fsencode(path))
    if b"$ORIGIN" in contents or b"@loader_path" in contents:
        return _open_in_place(path)  # It finds its dependencies from its own folder.
    # A private copy lets the user rebuild or overwrite the file while compiled functions use it.
    with tempfile.TemporaryDirectory(prefix="jax_ops-") as folder:
        copy = Path(folder, path.name)
        copy.write_bytes(contents)
        try:
            return _bridge.open_library(os.fsencode(copy))
        except RuntimeError:
            # The temporary folder may forbid running code.
            return _open_in_place(path)


def _open_in_place(path: Path) -> list[_bridge.Declaration]:
    # The loader knows a library by the spelling of its path, so each version gets a new one.
    version = _opened_in_place[path] = _opened_in_place.get(path, -1) + 1
    spelling = f"{path.parent}/{'./' * version}{path.name}"
    # Linux also knows it by its inode, and macOS by its real path. They would serve the old code.
    if version and _is_loaded(spelling):
        raise LoadError(
            f"{path} has changed, but the system takes it for the version that this process has "
            "loaded. Give the new file another name, or start Python again"
        )
    return _bridge.open_library(os.fsencode(spelling))


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _demangle(message: str) -> str:
    library = ctypes.util.find_library("stdc++") or ctypes.util.find_library("c++")
    if not library:
        return message
    demangle = ctypes.CDLL(library)["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p

    def readable(match: re.Match[str]) -> str:
        name = demangle(match[1].encode(), None, None, None)
        return name.decode(errors="replace") if name else match[0]

    # Mach-O puts another underscore before each name.
    return re.sub(r"\b_?(_Z\w+)", readable, message)
