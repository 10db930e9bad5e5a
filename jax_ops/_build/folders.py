"""Where the headers, the CMake package, the cache and inline sources lie."""

import hashlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build import space

_PACKAGE = Path(__file__).resolve().parent.parent


def include_dir() -> str:
    """The folder to put on a compiler's include path for `<jax_ops/op.h>`.

    Example:
        flags = ["-std=c++17", "-shared", "-fPIC", "-I", jo.include_dir()]
        subprocess.run(["c++", *flags, "swish.cc", "-o", "libswish.so"])
    """
    return _data_folder(installed="include", checkout="xla_ffi/include")


def cmake_dir() -> str:
    """The folder that holds `jax_ops-config.cmake`, for `find_package(jax_ops)`.

    Example:
        subprocess.run(["cmake", "-B", "build", f"-Djax_ops_DIR={jo.cmake_dir()}"])
    """
    return _data_folder(installed="cmake", checkout="cmake")


def sources_dir() -> Path:
    """The folder that holds the built-in ops' sources, in `xla_ffi/kernels` and `cuda`."""
    return Path(_data_folder(installed="_sources", checkout=""))


def _data_folder(installed: str, checkout: str) -> str:
    in_checkout = (_PACKAGE.parent / "xla_ffi/include/jax_ops").is_dir()
    return str(_PACKAGE.parent / checkout if in_checkout else _PACKAGE / installed)


def cache_location() -> Path:
    """The cache folder, unchecked: a filled cache serves loads even when it is read-only."""
    if chosen := os.environ.get("JAX_OPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # The XDG specification says to ignore a relative path.
        base = os.path.expanduser("~/.cache")
    return Path(base, "jax_ops").absolute()


def cache_dir() -> Path:
    """The cache folder, created if need be and known to be writable."""
    folder = cache_location()
    with writing_to_cache():
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder


@contextmanager
def writing_to_cache() -> Iterator[None]:
    """Reports a failed write as the user's cache problem that it is."""
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"Cannot write to the build cache {cache_location()}: {error}. "
            "Set JAX_OPS_CACHE_DIR to a writable folder with free space."
        ) from error


def plain_name(name: str) -> str:
    """`name` as a short file name that no shell or tool reads as anything else."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:64] or "ops"


def _note_path(key: object) -> Path:
    folder = cache_location() / "inline" / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
    space.claim(cache_location(), folder)
    return folder / "sources.json"


def remember(key: object, sources: Sequence[Path]) -> None:
    """Notes which staged sources were written for a key of plain values."""
    path = _note_path(key)
    with writing_to_cache():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_text(json.dumps([source.parts[-2:] for source in sources]))
        draft.replace(path)


def recall(key: object) -> list[Path]:
    """What `remember` noted, if the cache still has all of it."""
    try:
        sources = [
            cache_location().joinpath("inline", *row)
            for row in json.loads(_note_path(key).read_text())
        ]
    except (OSError, ValueError):
        return []
    for source in sources:
        space.claim(cache_location(), source.parent)
    return sources if all(source.exists() for source in sources) else []


def stage(text: str, suffix: str, name: str) -> Path:
    """Stores inline source text in the cache, unchanged so that its line numbers hold."""
    content = text.encode()
    folder = cache_location() / "inline" / hashlib.sha256(content).hexdigest()[:24]
    path = folder / f"{plain_name(name)}.{suffix.removeprefix('.')}"
    space.claim(cache_location(), folder)
    with suppress(OSError):
        if path.read_bytes() == content:
            return path
    with writing_to_cache():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / uuid.uuid4().hex
        draft.write_bytes(content)
        try:
            # Unlike a rename, a link leaves alone a copy that another process is compiling.
            os.link(draft, path)
        except OSError:
            if not path.exists() or path.read_bytes() != content:
                draft.replace(path)
        draft.unlink(missing_ok=True)
    return path
