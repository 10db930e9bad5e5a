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
    # The loader maps a file that was cut short, and the process dies at the first missing page.
    if contents.startswith(b"\x7fELF\x02\x01"):
        (table,), (size, count) = (
            struct.unpack_from("Q", contents, 0x28),
            struct.unpack_from("HH", contents, 0x3A),
        )
        if table + size * count > len(contents):
            raise LoadError(f"{path} is cut short. Build or copy it again")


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
    return _bridge.open_library(os.fsencode(f"{path.parent}/{'./' * version}{path.name}"))


def _demangle(message: str) -> str:
    library = ctypes.util.find_library("stdc++") or ctypes.util.find_library("c++")
    if not library:
        return message
    demangle = ctypes.CDLL(library)["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p

    def readable(match: re.Match[str]) -> str:
        name = demangle(match.group().encode(), None, None, None)
        return name.decode(errors="replace") if name else match.group()

    return re.sub(r"\b_Z\w+", readable, message)
