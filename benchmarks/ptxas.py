"""The registers and spills of CUDA kernels, which ptxas reports with no GPU."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from jax_ops._build import find_nvcc, nvrtc


class Usage(NamedTuple):
    """For one thread. Sizes are in bytes, and count the kernel's own code without its calls."""

    registers: int
    spill_stores: int
    spill_loads: int
    stack: int  # Local memory: spills, and arrays that are indexed at run time.


_REPORT = re.compile(
    r"Compiling entry function '(?P<name>[^']+)'.*?Function properties for (?P=name)\s+"
    r"(?P<stack>\d+) bytes stack frame, (?P<spill_stores>\d+) bytes spill stores, "
    r"(?P<spill_loads>\d+) bytes spill loads.*?Used (?P<registers>\d+) registers",
    re.DOTALL,
)


def find_ptxas() -> str | None:
    nvcc = find_nvcc()
    return (nvcc and shutil.which(nvcc.with_name("ptxas"))) or shutil.which("ptxas")


def usage(code: str, arch: int = 90) -> dict[str, Usage]:
    """By kernel, for PTX, or for CUDA source, which is compiled as that of jo.kernel is."""
    if not (ptxas := find_ptxas()):
        raise FileNotFoundError("ptxas was not found. `pip install 'cuda-toolkit[nvcc]'` has it.")
    if not re.search(r"^\.version ", code, re.MULTILINE):
        (ptx,) = nvrtc.compile_cuda(code, "usage", may_fuse=False, targets=[f"compute_{arch}"])
        code = ptx.decode()

    def assemble(text: str) -> subprocess.CompletedProcess[str]:
        words = [ptxas, f"--gpu-name=sm_{arch}", "--verbose", "--output-file", os.devnull, "-"]
        return subprocess.run(words, input=text.rstrip("\0"), capture_output=True, text=True)

    done = assemble(code)
    # NVRTC may be the newer of the two, but what it writes for a GPU that both know seldom is.
    if known := re.search(r"Unsupported \.version .*current version is '(.+)'", done.stderr):
        done = assemble(re.sub(r"(?m)^\.version .*", f".version {known[1]}", code))
    if done.returncode:
        raise RuntimeError(f"ptxas refused the code for sm_{arch}:\n{done.stderr}")
    return {
        found["name"]: Usage(*(int(found[field]) for field in Usage._fields))
        for found in _REPORT.finditer(done.stderr)
    }
