"""Finds or builds the op libraries that come with the package.

A wheel has them prebuilt, and a checkout does not. Both have their sources. These are compiled on
first use, through the build cache, unless a prebuilt library suits the machine.
"""

import functools
import json
import warnings
from pathlib import Path

from jax_ops import _bridge, _build
from jax_ops._base import _jax
from jax_ops._base.errors import BuildError
from jax_ops._build import cpu, host
from jax_ops._build.cuda import cuda_setting
from jax_ops._build.folders import sources_dir
from jax_ops._core.pickling import picklable
from jax_ops._native import registry
from jax_ops._native.library import Library, open_library

# An editable install keeps what it builds beside the bridge, away from this file.
PREBUILT = Path(_bridge.__file__).parent / "_kernels"
_KERNELS = sources_dir() / "xla_ffi/kernels"
_SETTINGS = json.loads((_KERNELS / "builtins.json").read_bytes())

NAMES = tuple(_SETTINGS)


@picklable
def load_builtin(name: str) -> Library:
    """Loads the library whose sources are in xla_ffi/kernels/<name>."""
    return open_library(locate(name), name, immutable=True, meaning=registry.BUILTIN)


def _find(wanted: registry.Wanted) -> None:
    """Lets a stored program find the built-in ops, whose libraries no user can name."""
    if wanted.library in NAMES:
        _load_once(wanted.library)


_load_once = functools.cache(load_builtin)
registry.FINDERS.append(_find)


def locate(name: str) -> Path:
    """The best library that this machine has or can build."""
    if name not in NAMES:
        raise ValueError(f"there is no built-in library {name!r}, only {', '.join(NAMES)}")
    forced = cuda_setting()
    has_cuda = _cuda_source(name).is_file()
    if has_cuda and (forced or (forced is None and _jax.has_cuda_device())):
        if prebuilt := _prebuilt(name, holding=b".nv_fatbin"):
            return prebuilt
        try:
            return build(name, cuda=True)
        except BuildError as error:
            if forced:
                raise
            _warn(f"XLA's code stands in for the CUDA kernels of '{name}'", error)

    # A wheel that was made for AVX-512 has only its baseline to offer a CPU with AVX2.
    wanted = b"" if cpu.best_level() == "baseline" else b" avx2 "
    if prebuilt := _prebuilt(name, holding=wanted):
        return prebuilt
    try:
        return build(name, cuda=False)
    except BuildError as error:
        if not (prebuilt := _prebuilt(name)):
            raise
        _warn(f"the ops of '{name}' run without AVX2", error)
        return prebuilt


def build(name: str, *, cuda: bool) -> Path:
    """Compiles a library as xla_ffi/kernels/CMakeLists.txt does, or finds it in the cache."""
    folder = _KERNELS / name
    whole = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cc")))
    gcc_flags = _SETTINGS[name]["gcc_flags"].split() if host.is_gcc(host.find_compiler()) else []
    return _build.build(
        [_build.stage(whole, ".cc", f"all_of_{name}"), *([_cuda_source(name)] if cuda else [])],
        name=name,
        cflags=["-DNDEBUG", "-iquote", folder, *cpu.level_flags(), *gcc_flags],
        # A norm saves its rounded mean, so ptxas must not subtract the exact one by an FMA.
        cuda_cflags=["-Xcompiler=-O1", "--fmad=false"],
    )


def _cuda_source(name: str) -> Path:
    return sources_dir() / f"cuda/{name}.cu"


def _prebuilt(name: str, holding: bytes = b"") -> Path | None:
    """The best variant that the CPU runs, if it is there and holds these bytes."""
    path = _build.best_variant(PREBUILT / f"lib{name}.so")
    return path if path.is_file() and holding in path.read_bytes() else None


def _warn(consequence: str, error: BuildError) -> None:
    # A wheel needs no compiler, so the lack of one is no fault.
    if not isinstance(error, _build.NoCompilerError):
        warnings.warn(f"{consequence}, since it did not compile: {error}", stacklevel=2)
