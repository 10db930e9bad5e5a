"""Compiles CUDA text with NVRTC, which needs no toolkit, host compiler or GPU."""

import ctypes
import functools
import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build.cache import Entry, file_state
from jax_ops._build.cuda import cuda_setting, driver_version, present_archs, requested_archs
from jax_ops._build.folders import include_dir, plain_name, writing_to_cache

MISSING = (
    "NVRTC was not found. It comes with JAX's CUDA extra, and with `pip install nvidia-cuda-nvrtc`"
)

_OLDEST_ARCH = 70  # A kernel's arguments stay in place only from this one on.

# NVRTC does not tell which files it read, so a source that names one by its path is never cached.
_OWN_HEADER = re.compile(r'#\s*include\s*("|<[/.])')

_NEEDS_CCCL = re.compile(r"#\s*include\s*<(cooperative_groups|cuda/|cub/|thrust/)")
_PARTS_OF_CUDA = ("cudart", "cccl", "nvcc")
# NVRTC has none of these, and a source that includes one gets the file that stands for them all.
_C_HEADERS = [
    header.encode()
    for name in ("math", "float", "limits", "stdint", "stddef")
    for header in (f"{name}.h", f"c{name}")
]
_C_LIBRARY = b"#include <jax_ops/nvrtc/c_library.h>"
_NO_HEADERS = (
    "NVRTC has no C++ library, but <cuda/std/...> stands for much of it. That and CUDA's other "
    "headers come with JAX's CUDA extra, and with `pip install 'cuda-toolkit[cudart,cccl,crt]'`."
)


@dataclass(frozen=True)
class Nvrtc:
    library: ctypes.CDLL
    path: str
    version: tuple[int, int]
    archs: tuple[int, ...]
    cuda_headers: tuple[str, ...]  # The folders of cuda_fp16.h, mma.h and what they include.

    @property
    def oldest_arch(self) -> int:
        return min(arch for arch in self.archs if arch >= _OLDEST_ARCH)


@functools.cache
def find_nvrtc() -> Nvrtc | None:
    """The copy that the process has loaded, or else that of pip, conda or the toolkit."""
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")  # Only Linux has it.
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        folders = [pathfinder.find_nvidia_header_directory(part) for part in _PARTS_OF_CUDA]
    except (ImportError, RuntimeError):
        return None
    library = ctypes.CDLL(path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    major, minor, count = (ctypes.c_int() for _ in range(3))
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(archs)
    headers = tuple(dict.fromkeys(filter(None, folders)))
    return Nvrtc(library, str(path), (major.value, minor.value), tuple(archs), headers)


def obstacle() -> str | None:
    """Why NVRTC's kernels cannot serve this process, and what to do about it. None if they can.

    Where there is no GPU, or with JAX_OPS_CUDA=1, the code may be meant for another machine.
    """
    if (forced := cuda_setting()) is False:
        return "JAX_OPS_CUDA is 0. Unset it to compile CUDA code"
    if (nvrtc := find_nvrtc()) is None:
        return MISSING
    if forced:
        return None
    return next(filter(None, (_mismatch(nvrtc, int(arch)) for arch in present_archs())), None)


def _mismatch(nvrtc: Nvrtc, arch: int) -> str | None:
    """Why a GPU of this machine would refuse the code for `_targets`."""
    version, driver = "{}.{}".format(*nvrtc.version), driver_version()
    if arch < nvrtc.oldest_arch:
        return (
            f"a GPU has the architecture {arch}, and kernels from NVRTC {version} need at least "
            f"{nvrtc.oldest_arch}. Hide that GPU with CUDA_VISIBLE_DEVICES, or use an NVRTC that "
            "knows it"
        )
    targets = [target for target in _targets(nvrtc) if _runs_on(target, arch)]
    if not targets:
        return f"JAX_OPS_CUDA_ARCHS lacks {arch}, the architecture of a GPU. Add it, or unset that"
    # A driver takes the cubins of any NVRTC of its major version, but no PTX from a newer one.
    has_cubin = any(target.startswith("sm_") for target in targets)
    if nvrtc.version[0] > driver[0] or (nvrtc.version > driver and not has_cubin):
        newest = "{}.{}".format(*driver)
        return (
            f"the driver is for CUDA {newest}, and refuses code from NVRTC {version}. Update the "
            f"driver, or install the NVRTC of CUDA {newest}"
        )
    return None


def _runs_on(target: str, arch: int) -> bool:
    """PTX runs on any later GPU, and a cubin on those of its major version, unless it ends in a."""
    kind, _, name = target.partition("_")
    built = int(name.rstrip("af"))
    if name.endswith("a"):
        return built == arch
    return built <= arch and (kind == "compute" or built // 10 == arch // 10)


def compile_cuda(
    source: str, name: str, *, may_fuse: bool = True, targets: Sequence[str] = ()
) -> tuple[bytes, ...]:
    """A cubin or PTX for each target, such as sm_90 or compute_90. The default suits the GPUs.

    Without `may_fuse` every product is rounded, unless the source calls fma.
    """
    nvrtc = find_nvrtc()
    if nvrtc is None:
        raise BuildError(f"Could not compile {name}: {MISSING}.")
    return tuple(_cached(nvrtc, source, name, t, may_fuse) for t in targets or _targets(nvrtc))


def _targets(nvrtc: Nvrtc) -> list[str]:
    """The newest first. A cubin where NVRTC can write one: a driver refuses a newer NVRTC's PTX."""
    if requested := requested_archs():
        return [f"sm_{arch}" for arch in reversed(requested)]
    targets = []
    for arch in map(int, reversed(present_archs())):
        older = max((known for known in nvrtc.archs if known <= arch), default=arch)
        targets.append(f"sm_{arch}" if older == arch else f"compute_{older}")
    return targets or [f"compute_{nvrtc.oldest_arch}"]  # With no GPU in sight, any will do.


def _cached(nvrtc: Nvrtc, source: str, name: str, target: str, may_fuse: bool) -> bytes:
    options = ["--std=c++17", "--device-as-default-execution-space", f"--gpu-architecture={target}"]
    options += [f"--include-path={folder}" for folder in (include_dir(), *nvrtc.cuda_headers)]
    if not may_fuse:
        options.append("--fmad=false")
    if _NEEDS_CCCL.search(source):
        options.append("-DJO_DETAIL_WITH_CCCL")
    if _OWN_HEADER.search(source):
        return _compile(nvrtc, source, name, options, target)
    status = os.stat(nvrtc.path)
    recipe = [source, options, nvrtc.path, nvrtc.version, status.st_size, status.st_mtime_ns]
    entry = Entry(plain_name(name), recipe, ".cubin" if target.startswith("sm_") else ".ptx")
    if image := entry.find():
        return image.read_bytes()
    with writing_to_cache(), entry.locked():
        if image := entry.find():
            return image.read_bytes()
        headers = {str(path): file_state(str(path)) for path in Path(include_dir()).rglob("*.h")}
        with entry.scratch() as scratch:
            built = scratch / "image"
            built.write_bytes(_compile(nvrtc, source, name, options, target))
            return entry.publish(built, headers).read_bytes()


def _strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def _compile(nvrtc: Nvrtc, source: str, name: str, options: list[str], target: str) -> bytes:
    api, program = nvrtc.library, ctypes.c_void_p()

    def check(status: int, log: bytes = b"") -> None:
        if not status:
            return
        version = ".".join(map(str, nvrtc.version))
        heading = f"Could not compile {name} for {target}: NVRTC {version} says"
        words = log.decode(errors="replace").strip("\0\n")
        if "--gpu-architecture" in words:
            known = ", ".join(map(str, nvrtc.archs))
            words += f"\n\nThis NVRTC knows {known}. Set JAX_OPS_CUDA_ARCHS, or install another."
        if re.search("(cannot|could not) open source file", words):
            words += f"\n\n{_NO_HEADERS}"
        raise BuildError(f"{heading} {api.nvrtcGetErrorString(status).decode()}.\n\n{words}")

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(api[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(api[f"nvrtcGet{what}"](program, buffer))
        return buffer.raw

    text, label = source.encode(), f"{plain_name(name)}.cu".encode()
    count = len(_C_HEADERS)
    headers = count, _strings([_C_LIBRARY] * count), _strings(_C_HEADERS)
    check(api.nvrtcCreateProgram(ctypes.byref(program), text, label, *headers))
    try:
        words = _strings([os.fsencode(option) for option in options])
        check(api.nvrtcCompileProgram(program, len(options), words), read("ProgramLog"))
        return read("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        api.nvrtcDestroyProgram(ctypes.byref(program))
