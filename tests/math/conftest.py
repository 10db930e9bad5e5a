"""Builds the C++ programs of this folder for each target, and talks to them."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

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
    "avx512": ["g++", "-O1", "-march=x86-64-v4"],
}


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def run_compiler(command):
    require(command[0])
    command = [*command, "-std=c++17", f"-I{INCLUDE}"]
    return subprocess.run(command, capture_output=True, text=True)


def has_avx512():
    macros = run_compiler(["g++", NATIVE, "-dM", "-E", "-xc++", "/dev/null"]).stdout
    return "__AVX512VL__" in macros


class Program:
    """The other end of harness.h."""

    def __init__(self, source, target, folder):
        runner = ["qemu-aarch64"] if target == "neon" else []
        require(*runner)
        if target == "avx512" and not has_avx512():
            pytest.skip("this CPU has no AVX-512; test_compile.py compiles for it")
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
