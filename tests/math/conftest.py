"""Builds the C++ programs of this folder for each target, and talks to them."""

import importlib.util
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_ops._build import cpu

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "xla_ffi/include"
X86 = platform.machine() == "x86_64"
NATIVE = "-march=native" if X86 else "-mcpu=native"
TARGETS = {
    "native": ["g++", "-O2", NATIVE],
    "scalar": ["g++", "-O0", NATIVE, "-DSCALAR"],
    "clang": ["clang++", "-O1", NATIVE, "-DREGISTERS=2"],
    "baseline": ["g++", "-O1"],
    "neon": ["aarch64-linux-gnu-g++", "-O1", "-static"],
}
# Both wide instruction sets run everywhere: one as "native", and AVX-512 otherwise under Bochs.
if cpu.best_level() == "avx512":
    TARGETS["avx2"] = ["g++", "-O1", "-march=x86-64-v3"]
elif X86:
    TARGETS["avx512"] = ["g++", "-O1", "-march=x86-64-v4", "-static"]


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def run_compiler(command):
    require(command[0])
    command = [*command, "-std=c++17", f"-I{INCLUDE}"]
    return subprocess.run(command, capture_output=True, text=True)


def emulator(target, folder):
    """The words before the path of a program for this target."""
    if target == "neon":
        require("qemu-aarch64")
        return ["qemu-aarch64"]
    if target != "avx512":
        return []
    if not importlib.util.find_spec("bochscpu"):
        pytest.skip("bochscpu-python is not installed")
    command = [sys.executable, HERE / "bochs.py"]
    if tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 38):
        return command
    missing = folder / "newer_glibc.so"
    built = run_compiler(["g++", "-shared", "-fPIC", HERE / "newer_glibc.cc", "-o", missing])
    assert built.returncode == 0, built.stderr
    return ["env", f"LD_PRELOAD={missing}", *command]


class Program:
    """The other end of harness.h."""

    def __init__(self, source, target, folder):
        runner = emulator(target, folder)
        path = folder / target
        flags = ["-Wall", "-Wextra", "-Werror", HERE / source, "-o", path]
        built = run_compiler([*TARGETS[target], *flags])
        assert built.returncode == 0, built.stderr
        self.process = subprocess.Popen(
            [*runner, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __call__(self, name, a, b=None, *, shape=None, dtype=None, lanes=0, flush=False):
        out = np.empty(shape or a.shape, dtype or a.dtype)
        header = name.encode(), a.dtype.name.encode(), lanes, flush, a.size, a.nbytes, out.nbytes
        self.process.stdin.write(struct.pack("32s16s5i4x", *header))
        self.process.stdin.write(a.tobytes() + (a if b is None else b).tobytes())
        self.process.stdin.flush()
        size = self.process.stdout.readinto(out.reshape(-1).view(np.uint8))
        assert size == out.nbytes, f"the program ended with status {self.process.wait()}"
        return out


@pytest.fixture(scope="module", params=TARGETS)
def functions(request, tmp_path_factory):
    program = Program("functions.cc", request.param, tmp_path_factory.mktemp("functions"))
    with program.process:
        yield program


# vectors.cc has one-lane vectors on every target.
@pytest.fixture(scope="module", params=[target for target in TARGETS if target != "scalar"])
def vectors(request, tmp_path_factory):
    program = Program("vectors.cc", request.param, tmp_path_factory.mktemp("vectors"))
    with program.process:
        yield program


@pytest.fixture
def compiler():
    return run_compiler
