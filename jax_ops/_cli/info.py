"""Print what a bug report needs, or one folder for a build to use."""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

import jax

from jax_ops import _bridge, _build
from jax_ops._build import cpu, folders, host, nvrtc, process

_FOLDERS: dict[str, Callable[[], object]] = {
    "include": _build.include_dir,
    "cmake": _build.cmake_dir,
    "cache": folders.cache_location,
}
_PACKAGES = ("jax-ops", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy", "flax")
_FEATURES = ("sse4_2", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "asimd", "sve")
# Named one by one: a report is public, and other variables may hold secrets.
_VARIABLES = (
    "JAX_OPS_CACHE_DIR",
    "JAX_OPS_CACHE_SIZE",
    "JAX_OPS_CUDA",
    "JAX_OPS_CUDA_ARCHS",
    "JAX_OPS_ISA",
    "JAX_OPS_PROGRESS",
    "JAX_PLATFORMS",
    "JAX_ENABLE_X64",
    "XLA_FLAGS",
    "CXX",
    "CUDACXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    for name in _FOLDERS:
        text = f"print the {name} folder alone"
        group.add_argument(
            f"--{name}-dir", dest="only", action="store_const", const=name, help=text
        )


def run(options: argparse.Namespace) -> int:
    if options.only:
        print(_FOLDERS[options.only]())
        return 0
    rows: dict[str, Callable[[], object]] = {
        "packages": _packages,
        "library ABI": lambda: _bridge.ABI_VERSION,
        "Python": lambda: f"{platform.python_version()} ({sys.executable})",
        "system": platform.platform,
        "CPU": _cpu,
        "devices": _devices,
        "C++ compiler": lambda: _version(host.find_compiler(), line=0),
        "nvcc": _nvcc,
        "NVRTC": _nvrtc,
        **{f"{name} folder": find for name, find in _FOLDERS.items()},
        "environment": _environment,
    }
    for label, find in rows.items():
        try:
            value = find()
        except Exception as error:  # A broken set-up is when the rest is needed most.
            value = f"{type(error).__name__}: {error}"
        print(f"{label:16}{value}")
    return 0


def _packages() -> str:
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in _PACKAGES)
    return ", ".join(f"{name} {package.version}" for name, package in found if package)


def _cpu() -> str:
    features = " ".join(name for name in _FEATURES if name in _build.cpu_features())
    return f"{cpu.model_name()}, {os.cpu_count()} threads, {features}"


def _devices() -> str:
    kinds = Counter(device.device_kind for device in jax.devices())
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def _version(words: Sequence[str], line: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        variables = process.environment(Path(folder))
        done = subprocess.run(
            [*words, "--version"], capture_output=True, text=True, timeout=30, env=variables
        )
    lines = (done.stdout or done.stderr).strip().splitlines() or [f"status {done.returncode}"]
    return f"{lines[line]} ({shlex.join(words)})"


def _nvcc() -> str:
    program = _build.find_nvcc()
    return _version([str(program)], line=-1) if program else "not found"


def _nvrtc() -> str:
    found = nvrtc.find_nvrtc()
    if not found:
        return "not found"
    described = f"{found.version[0]}.{found.version[1]} ({found.path})"
    return f"{described}, not used: {reason}" if (reason := nvrtc.obstacle()) else described


def _environment() -> str:
    given = (f"{name}={shlex.quote(os.environ[name])}" for name in _VARIABLES if name in os.environ)
    return " ".join(given) or "nothing set"
