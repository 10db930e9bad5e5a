"""The leapfrog steps of `programs/posteriors.py` in plain C++, called through ctypes."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# With -ffast-math, glibc gives the compiler vector forms of exp and log.
FLAGS = "-std=c++17 -O3 -march=native -mprefer-vector-width=512 -ffast-math -fopenmp-simd"
_BLOCK = 128  # As in densities.cc.


def _library(dtype: np.dtype) -> ctypes.CDLL:
    real = {"float32": "float", "float64": "double"}[dtype.name]
    compiler, source = os.environ.get("CXX", "c++"), Path(__file__).with_name("densities.cc")
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(f"{compiler} {FLAGS} -DREAL={real} -shared -fPIC"), source]
        subprocess.run([*command, "-o", f"{folder}/densities.so", "-lm"], check=True)
        return ctypes.CDLL(f"{folder}/densities.so")


def _aligned(x: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy that begins on a cache line."""
    size = x.size * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _laid_out(name: str, data: Mapping[str, np.ndarray], size: int, dtype: np.dtype) -> list[Any]:
    """The last arguments of that function of densities.cc."""
    y = data["y"]
    if name == "logistic":
        spare = -len(y) % _BLOCK
        x = np.pad(data["x"], ((0, spare), (0, 0))).reshape(-1, _BLOCK, size).swapaxes(1, 2)
        return [len(x), _aligned(x, dtype), _aligned(np.pad(y, (0, spare)), dtype)]
    if name == "radon":
        starts = np.searchsorted(data["county"], np.arange(size - 3))
        return [_aligned(starts, np.int32), _aligned(data["floor"], dtype), _aligned(y, dtype)]
    return [len(y), _aligned(y, dtype)]


def contender(
    name: str, data: Mapping[str, np.ndarray], start: np.ndarray, steps: int
) -> Callable[[], Any]:
    """`start` holds the position and the momentum. Returns their last values, and the energies."""
    state, energies = start.copy(), np.empty(steps, start.dtype)
    size, function = start.shape[1], _library(start.dtype)[name]
    arguments = [size, steps, *state, energies, *_laid_out(name, data, size, start.dtype)]
    raw = [x if isinstance(x, int) else x.ctypes.data_as(ctypes.c_void_p) for x in arguments]

    def run() -> Any:
        state[...] = start
        function(*raw)
        return state, energies

    return run
