"""Loads op libraries, from sources or prebuilt."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jax_ops import _bridge, _build
from jax_ops._base import _jax
from jax_ops._base.errors import BuildError, LoadError
from jax_ops._build.cuda import cuda_setting
from jax_ops._core.definition import Definition
from jax_ops._core.op import Op
from jax_ops._native import binary, declarations
from jax_ops._native.kernel import Origin

PathLike = str | os.PathLike[str]

# An editable install keeps the built-in libraries beside the bridge, away from this file.
BUILTIN_FOLDER = Path(_bridge.__file__).parent / "_kernels"

_SHARED = re.compile(r"(?:lib)?(.+?)(?:\.avx2|\.avx512)?\.(?:so(?:\.\d+)*|dylib)")

# The graph back ends of loaded libraries, by name: the ops that JO_BACKEND declares.
BACKENDS: dict[str, Op] = {}
_BACKEND_PREFIX = "jo_backend_"


class Library:
    """The ops of a library. Reach one as `lib.swish` or `lib["swish"]`, or iterate over them."""

    __module__ = "jax_ops"

    # No public attribute, since any name may be an op's.
    def __init__(self, name: str, ops: Mapping[str, Op]) -> None:
        self._name, self._ops = name, dict(ops)
        vars(self).update(ops)

    def __getitem__(self, name: str) -> Op:
        if name not in self._ops:
            raise KeyError(self._unknown(name))
        return self._ops[name]

    def __getattr__(self, name: str) -> Op:
        raise AttributeError(name if name.startswith("_") else self._unknown(name))

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops.values())

    def __len__(self) -> int:
        return len(self._ops)

    def __contains__(self, op: object) -> bool:
        return op in self._ops or op in self._ops.values()

    def __repr__(self) -> str:
        return f"<jax_ops.Library {self._name}: {', '.join(self._ops)}>"

    def _unknown(self, name: str) -> str:
        return f"the library '{self._name}' has no op {name!r}, only {', '.join(self._ops)}"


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

    Each call returns new `Op` objects. After an edit they run the new code, and older ones the old.
    """
    paths = [Path(p) for p in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not paths:
        raise ValueError("jax_ops.load needs a source file or a shared library")
    options: dict[str, Any] = dict(
        cflags=cflags, cuda_cflags=cuda_cflags, ldflags=ldflags, include_dirs=include_dirs
    )
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
    anywhere = {**options, "include_dirs": [Path(folder).absolute() for folder in folders]}
    again = partial(load, [path.absolute() for path in paths], **anywhere)
    shared = _SHARED.fullmatch(paths[0].name)
    if not shared:
        return _remade_by(again, _from_sources(paths, paths[0].stem, verbose=verbose, **options))
    if len(paths) > 1 or any(options.values()):
        raise ValueError(f"{paths[0]} is built already, so it takes no other sources and no flags")
    path = _build.best_variant(paths[0].absolute())
    if not path.is_file():
        raise FileNotFoundError(f"there is no library at {paths[0]}")
    # The package's own libraries change only with it. Opened in place, they show in profiles.
    ours = path.parent == BUILTIN_FOLDER
    return _remade_by(again, _open(path, shared.group(1), immutable=ours))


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
    """As `load`, for the text of a C++ file, a CUDA file or both."""
    texts = {suffix: text for suffix, text in ((".cc", cpp), (".cu", cuda)) if text is not None}
    if not texts or not all(isinstance(text, str) for text in texts.values()):
        raise TypeError("jax_ops.load_inline needs source text as cpp=, cuda= or both")
    paths = [_build.stage(text, suffix, "inline") for suffix, text in texts.items()]
    options: dict[str, Any] = dict(
        cflags=cflags, cuda_cflags=cuda_cflags, ldflags=ldflags, include_dirs=include_dirs
    )
    again = partial(load_inline, cpp, cuda, **options)
    return _remade_by(again, _from_sources(paths, "inline", verbose=verbose, **options))


def _remade_by(again: Callable[[], Library], library: Library) -> Library:
    for op in library:
        op._remake = partial(_op_of, again, op.name)
    return library


def _op_of(again: Callable[[], Library], name: str) -> Op:
    return again()[name]


def _from_sources(paths: list[Path], name: str, **options: Any) -> Library:
    forced = cuda_setting()
    cuda = _jax.has_cuda_device() and bool(_build.find_nvcc()) if forced is None else forced
    host = [path for path in paths if path.suffix != ".cu"]
    if host and len(host) < len(paths) and not cuda and (forced is False or not _build.find_nvcc()):
        # One list of sources then serves machines with and without the toolkit.
        for path in paths:
            path.stat()
        paths = host
    try:
        built = _build.build(paths, name=name, cuda=cuda, **options)
    except BuildError as error:
        if not cuda or forced or not host:
            raise
        built = _build.build(paths, name=name, cuda=False, **options)
        message = f"nvcc refused the C++ sources of '{name}', so they serve the CPU only: {error}"
        warnings.warn(message, stacklevel=3)
    return _open(built, name, immutable=True)


def _open(path: Path, name: str, immutable: bool) -> Library:
    digest, declared = binary.open_library(path, immutable)
    if not declared:
        raise LoadError(f"the library '{name}' declares no op. Add m.op(...) in a JO_LIBRARY block")
    name = name.encode(errors="replace").decode()
    ops = declarations.define_overloads(Origin(name, digest), declared)
    library = Library(name, {name: _as_op(overloads) for name, overloads in ops.items()})
    for op in library:
        if op.name.startswith(_BACKEND_PREFIX):
            BACKENDS[op.name.removeprefix(_BACKEND_PREFIX)] = op
    return library


def _as_op(overloads: Sequence[Definition]) -> Op:
    if not any(definition.schema.is_sparse for definition in overloads):
        return Op(overloads[0])
    # The sparse types load their own kernels through this module.
    from jax_ops.sparse._overloads import from_definitions

    return from_definitions(overloads)
