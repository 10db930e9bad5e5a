"""Finds nvcc, chooses GPU architectures, and drives nvcc safely.

nvcc pastes its arguments, and the real path of its source, into shell commands. So it never sees
a user's path or host flag. It compiles a stub that includes the source, in a folder with a plain
name, and its host compiler is a script that adds the flags, properly quoted.
"""

import ctypes
import functools
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build.process import Command, Deadline, NoCompilerError, run

_DRIVER = "libcuda.so.1"
_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_DEFAULT_ARCHS = ("75", "80", "90")
_FLAGS = (
    "--expt-relaxed-constexpr",
    "--extended-lambda",
    "-Werror=cross-execution-space-call",
)
_ARCH_OPTIONS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")
_COMPILER_OPTIONS = ("-ccbin", "--compiler-bindir")
_HOST_OPTION = re.compile(r"(-[DUI])(.*)|(-isystem|-include|-ccbin|--compiler-bindir)=?(.*)", re.S)


def find_nvcc() -> Path | None:
    """The CUDA compiler, or None where there is none."""
    if chosen := os.environ.get("CUDACXX"):
        if program := shutil.which(os.path.expanduser(chosen)):
            return Path(program).absolute()
        raise NoCompilerError(f"CUDACXX is {chosen!r}, which is no program. Set it to nvcc's path.")
    homes = map(os.path.expanduser, filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))))
    for candidate in (*(f"{h}/bin/nvcc" for h in homes), "nvcc", f"{_SYSTEM_TOOLKIT}/bin/nvcc"):
        if program := shutil.which(candidate):
            return Path(program).absolute()
    for folder in sys.path:
        for wheel in sorted(Path(folder, "nvidia").glob("cu*/bin/nvcc"), reverse=True):
            if shutil.which(wheel):
                return wheel.absolute()
    return None


def named_host_compiler(cuda_cflags: Sequence[str]) -> list[str]:
    """The compiler that `-ccbin` names, if any. It takes the place of CXX for the whole library."""
    for flag, following in zip(cuda_cflags, [*cuda_cflags[1:], ""]):
        option, _, value = flag.partition("=")
        if option in _COMPILER_OPTIONS:
            value = value or following
            return [os.path.join(value, "g++") if os.path.isdir(value) else value]
    return []


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver is for. Ask only where there are `present_archs`."""
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def present_archs() -> tuple[str, ...]:
    """The compute capabilities of the visible GPUs, from the driver."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return ()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    archs = set()
    for ordinal in range(count.value):
        if not (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        ):
            archs.add(f"{major.value}{minor.value}")
    return tuple(sorted(archs, key=int))


def requested_archs() -> tuple[str, ...]:
    text = os.environ.get("JAX_OPS_CUDA_ARCHS", "")
    archs = set(re.findall(r"[^;,\s]+", text.replace(".", "").replace("sm_", "")))
    if not all(re.fullmatch(r"\d{2,3}[af]?", arch) for arch in archs):
        raise BuildError(
            f'JAX_OPS_CUDA_ARCHS is {text!r}. Set it to compute capabilities, such as "80;90".'
        )
    return tuple(sorted(archs, key=lambda arch: (int(arch.rstrip("af")), arch)))


@dataclass(frozen=True)
class Nvcc:
    """One way to run nvcc. Making it starts no process, and every field is in the cache key."""

    program: str
    flags: tuple[str, ...]
    host_compiler: tuple[str, ...]
    host_flags: tuple[str, ...]
    forced_includes: tuple[str, ...]
    archs: tuple[str, ...]  # Empty where the user's flags choose.
    gpus: tuple[str, ...]  # Those present, where the choice depends on them.

    @classmethod
    def configure(
        cls, compiler: Sequence[str], host_flags: Sequence[str], cuda_cflags: Sequence[str]
    ) -> "Nvcc":
        program = find_nvcc()
        if program is None:
            raise NoCompilerError(
                "CUDA sources need nvcc, and none was found. Install the CUDA toolkit, or run "
                "`pip install 'cuda-toolkit[nvcc,cudart,cccl]'`, or set CUDACXX to nvcc's path."
            )
        # Each group keeps its other flags; options that can hold any text go to the host script.
        own: list[str] = []
        host: list[str] = []
        includes: list[str] = []
        standard = "-std=c++17"
        for group, others in ((host_flags, host), (cuda_cflags, own)):
            flags = iter(group)
            for flag in flags:
                if flag.startswith(("-std=", "--std=")):
                    standard = flag.replace("gnu++", "c++")
                elif match := _HOST_OPTION.fullmatch(flag):
                    option, value = match[1] or match[3], match[2] or match[4] or next(flags, "")
                    if option == "-include":
                        includes.append(os.path.abspath(value) if os.path.isfile(value) else value)
                    elif option not in _COMPILER_OPTIONS:
                        host += [option, value]
                else:
                    others.append(flag)
        for flag in own:
            if re.search(r"[$`;&|<>()\n]", flag):
                raise BuildError(
                    f"cuda_cflags has {flag!r}, which nvcc would hand to a shell. "
                    "Pass flags for the host compiler in cflags."
                )
        chooses = any(flag.startswith(_ARCH_OPTIONS) for flag in own)
        requested = () if chooses else requested_archs()
        asks_driver = any(f.endswith("native") for f in own) if chooses else not requested
        gpus = present_archs() if asks_driver else ()
        archs = () if chooses else requested or gpus or _DEFAULT_ARCHS
        return cls(
            str(program),
            (standard, *_FLAGS, *own),
            tuple(compiler),
            tuple(host),
            tuple(includes),
            archs,
            gpus,
        )

    def command(self, source: Path, folder: Path) -> Command:
        """Compiles `source` to `folder`/unit.o, and lists what it read in `folder`/*.d."""
        start, stub = self._prepare(source, folder)
        # For the same bytes every time: nvcc makes private names from the stub's path and one
        # external symbol (else the time), and only kept files have no process id in their names.
        stable = [f"-X{tool}=--orig_src_path_name=/{stub.name}" for tool in ("cudafe", "cicc")]
        stable += ["--keep", "--keep-dir", str(folder)]
        words = [*start, *self._arch_flags(folder), *self.flags]
        words += [*stable, "-c", str(stub), "-o", str(folder / "unit.o")]
        return Command(f"compile {source}", words, folder)

    def preprocessor(self, source: Path, folder: Path) -> list[str]:
        """The words that preprocess `source`, which nvcc does for one architecture only."""
        start, stub = self._prepare(source, folder)
        own = [
            flag
            for flag, before in zip(self.flags, ["", *self.flags])
            if not flag.startswith(_ARCH_OPTIONS) and before not in _ARCH_OPTIONS
        ]
        return [*start, *own, "-E", str(stub)]

    def _prepare(self, source: Path, folder: Path) -> tuple[list[str], Path]:
        """Writes the stub and the script, and returns the words that start nvcc, and the stub."""
        stub, script = folder / f"{folder.name}.cu", folder / "host-c++"
        lines = [_include_line(path) for path in (*self.forced_includes, str(source))]
        lines.append(f"void jax_ops_{folder.name}() {{}}\n")
        stub.write_bytes(os.fsencode("".join(lines)))
        host = shlex.join([*self.host_compiler, *self.host_flags])
        script.write_bytes(
            os.fsencode(f'#!/bin/sh\nexec {host} -MD -MT unit -MF {folder}/$$.d "$@"\n')
        )
        script.chmod(0o700)
        return [self.program, "-ccbin", str(script)], stub

    def runtime_flags(self, folder: Path, deadline: Deadline) -> list[str]:
        """Links the CUDA runtime statically, so that the library loads with no driver."""
        script = next(folder.glob("*/host-c++"))
        words = [self.program, "-ccbin", str(script), "--dryrun", "-E", "-x", "cu", os.devnull]
        (settings,) = run([Command("find the CUDA runtime", words, folder)], deadline=deadline)
        # The program may be a wrapper, so only nvcc itself knows where its toolkit is.
        folders = re.findall(r'"-L([^"]+)"', settings)
        for here in re.findall(r"^#\$ _HERE_=(.*)", settings, re.M):
            folders.append(f"{here}/../lib")  # pip's layout, which nvcc.profile does not know.
        archives = (os.path.join(folder, "libcudart_static.a") for folder in folders)
        return [next(filter(os.path.isfile, archives), "-lcudart_static"), "-ldl", "-lrt"]

    def _arch_flags(self, folder: Path) -> list[str]:
        if not self.archs:
            return []
        real, virtual = list(self.archs), self.archs[-1]
        if self.gpus:
            # A GPU that is newer than nvcc runs the newest PTX that nvcc can write. One that is
            # older runs nothing, which lowering finds out; the library must still serve the CPU.
            words = [self.program, "--list-gpu-arch"]
            (listing,) = run([Command("list GPU architectures", words, folder)])
            known = re.findall(r"compute_(\d+)", listing)
            real = [arch for arch in real if arch in known]
            older = [arch for arch in known if int(arch) <= int(virtual)]
            virtual = max(older, key=int, default=min(known, key=int))
        flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in real]
        return [*flags, f"-gencode=arch=compute_{virtual},code=compute_{virtual}"]


def plain_folder(scratch: Path) -> Path:
    """A folder whose path a shell reads as it is, and which is removed along with `scratch`."""
    if _is_plain(real := os.path.realpath(scratch)):
        return Path(real)
    link = scratch / scratch.name
    if not link.is_symlink():
        link.symlink_to(tempfile.mkdtemp(prefix=scratch.name, dir=plain_temporary_folder()))
    return link.readlink()


def plain_temporary_folder() -> str:
    folder = os.path.realpath(tempfile.gettempdir())
    return folder if _is_plain(folder) else "/tmp"


def _is_plain(path: str) -> bool:
    return re.fullmatch(r"[\w/.+-]+", path, re.ASCII) is not None


def _include_line(path: str) -> str:
    if '"' not in path:
        return f'#include "{path}"\n'
    if ">" not in path:
        return f"#include <{path}>\n"
    raise BuildError(f'nvcc cannot compile {path}, whose path has both " and >. Rename it.')


def cuda_setting() -> bool | None:
    """What JAX_OPS_CUDA asks for."""
    text = os.environ.get("JAX_OPS_CUDA", "")
    if text not in ("", "0", "1"):
        raise ValueError(f"JAX_OPS_CUDA is {text!r}, but must be 0, 1 or unset")
    return text == "1" if text else None
