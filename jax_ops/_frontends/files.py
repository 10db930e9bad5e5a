"""Ops from C++ and CUDA files, from their text, or from a library that is built already."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from jax_ops import _build
from jax_ops._base import _jax
from jax_ops._base.errors import BuildError
from jax_ops._base.source_digest import marked_digest, source_digest
from jax_ops._build.cuda import cuda_setting
from jax_ops._core.pickling import Remake, picklable
from jax_ops._native import builtin, registry
from jax_ops._native.library import Library, open_library

PathLike = str | os.PathLike[str]

_SHARED = re.compile(r"(?:lib)?(.+?)(?:\.avx2|\.avx512)?(?i:\.so(?:\.\d+)*|\.dylib)")


class Flags(TypedDict):
    cflags: Sequence[str]
    cuda_cflags: Sequence[str]
    ldflags: Sequence[str]
    include_dirs: Sequence[PathLike]


def load(
    sources: PathLike | Sequence[PathLike],
    *,
    cflags: Sequence[str] = (),
    cuda_cflags: Sequence[str] = (),
    ldflags: Sequence[str] = (),
    include_dirs: Sequence[PathLike] = (),
    verbose: bool = False,
) -> Library:
    """Returns the ops of a built library, or of C++ and CUDA sources, which it builds and caches.

        swish = jo.load("examples/swish.cc").swish

    Each call returns new `Op` objects. After an edit they run the new code, and older ones the old.
    """
    paths = _paths("sources", sources)
    if not paths:
        raise ValueError("jax_ops.load needs a source file or a shared library")
    flags = _flags(cflags, cuda_cflags, ldflags, include_dirs)
    if not (shared := _SHARED.fullmatch(paths[0].name)):
        library = _from_sources(paths, paths[0].stem, flags, verbose)
    elif len(paths) > 1 or any(flags.values()):
        raise ValueError(f"{paths[0]} is built already, so it takes no other sources and no flags")
    else:
        library = _prebuilt(paths[0], shared[1])
    library._pickle_as(Remake(load, list(map(str, paths)), **flags))
    return library


@picklable
def load_inline(
    cpp: str | None = None,
    cuda: str | None = None,
    *,
    cflags: Sequence[str] = (),
    cuda_cflags: Sequence[str] = (),
    ldflags: Sequence[str] = (),
    include_dirs: Sequence[PathLike] = (),
    verbose: bool = False,
) -> Library:
    """As `load`, for the text of a C++ file, a CUDA file or both.

    Example:
        ops = jo.load_inline('''
            #include <jax_ops/op.h>
            void twice(jo::In<float> x, jo::Out<float> y) { *y = 2 * *x; }
            JO_LIBRARY(m) { m.op("twice(x: T) -> T").each(twice); }
        ''')
    """
    texts = {suffix: text for suffix, text in ((".cc", cpp), (".cu", cuda)) if text is not None}
    if not texts or not all(isinstance(text, str) for text in texts.values()):
        raise TypeError("jax_ops.load_inline needs source text as cpp=, cuda= or both")
    paths = [_build.stage(text, suffix, "inline") for suffix, text in texts.items()]
    flags = _flags(cflags, cuda_cflags, ldflags, include_dirs)
    return _from_sources(paths, "inline", flags, verbose)


def meaning_of(sources: Sequence[Path], flags: Flags) -> str | None:
    """The digest by which a stored program knows a rebuild of these sources."""
    words = [f"-I{folder}" for folder in flags["include_dirs"]]
    words += [*flags["cflags"], *flags["cuda_cflags"], *flags["ldflags"]]
    try:
        return source_digest(sources, words)
    except OSError:  # The build reports it.
        return None


def _words(argument: str, value: PathLike | Iterable[PathLike]) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"{argument} must hold strings or paths, but it has {item!r}.")
    return [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]


def _paths(argument: str, value: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(os.path.expanduser(word)).absolute() for word in _words(argument, value)]


def _flags(
    cflags: Sequence[str],
    cuda_cflags: Sequence[str],
    ldflags: Sequence[str],
    include_dirs: Sequence[PathLike],
) -> Flags:
    return Flags(
        cflags=_words("cflags", cflags),
        cuda_cflags=_words("cuda_cflags", cuda_cflags),
        ldflags=_words("ldflags", ldflags),
        include_dirs=list(map(str, _paths("include_dirs", include_dirs))),
    )


def _prebuilt(given: Path, name: str) -> Library:
    if given.parent == builtin.PREBUILT:  # As pickles of release 0.1.0 name the built-in ops.
        return builtin.load_builtin(name)
    path = _build.best_variant(given)
    if not path.is_file():
        raise FileNotFoundError(f"there is no library at {given}")
    if not (meaning := marked_digest(path.read_bytes())):
        # Its variants for other instruction sets are still known to be the same library.
        base = re.sub(r"\.avx(2|512)$", "", given.stem)
        variants = [given.with_stem(base + level) for level in ("", ".avx2", ".avx512")]
        contents = [each.read_bytes() for each in variants if each.is_file()]
        meaning = registry.digest(*(hashlib.sha256(each).digest() for each in contents))
    return open_library(path, name, immutable=False, meaning=(meaning,))


def _from_sources(given: list[Path], name: str, flags: Flags, verbose: bool) -> Library:
    meaning = meaning_of(given, flags)
    forced = cuda_setting()
    cuda = _jax.has_cuda_device() and bool(_build.find_nvcc()) if forced is None else forced
    paths, host = given, [path for path in given if path.suffix.lower() != ".cu"]
    if host and len(host) < len(paths) and not cuda and (forced is False or not _build.find_nvcc()):
        # One list of sources then serves machines with and without the toolkit.
        for path in paths:
            path.stat()
        paths = host
    try:
        built = _build.build(paths, name=name, cuda=cuda, verbose=verbose, **flags)
    except BuildError as error:
        if not cuda or forced or not host:
            raise
        built = _build.build(paths, name=name, cuda=False, verbose=verbose, **flags)
        message = f"nvcc refused the C++ sources of '{name}', so they serve the CPU only: {error}"
        warnings.warn(message, stacklevel=3)
    # A file may have been edited while it was compiled.
    known = (meaning,) if meaning and meaning == meaning_of(given, flags) else ()
    return open_library(built, name, immutable=True, meaning=known)
