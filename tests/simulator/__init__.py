"""Runs CUDA kernels in tests: on a GPU if there is one, and otherwise on a simulated one.

    def test_swish(gpu):
        swish = jo.load("swish.cc").swish
        assert_close(swish(x), x * jax.nn.sigmoid(x))

The simulator is a library that stands in for CUDA's driver and runtime, and interprets the PTX
that nvcc and NVRTC write. XLA's own operations run on the CPU. docs/gpu.md says what it checks.
"""

import contextlib
import ctypes
import functools
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import filelock
import jax
import pytest

from jax_ops import BuildError, _bridge, _build
from jax_ops._base import _jax
from jax_ops._build.cuda import present_archs
from jax_ops._core import primitive
from jax_ops._native import targets
from jax_ops.nn import _rows
from jax_ops.sparse import _kernels

HERE = Path(__file__).parent

# It writes plain PTX alone, and says that the CUDA runtime lies beside it.
NVCC = """#!/bin/sh
for word; do
  shift
  case $word in
    --dryrun) echo "\\"-L$(dirname "$0")\\""; exit ;;
    -gencode=*) ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec {nvcc} -gencode=arch=compute_80,code=compute_80 -Xfatbin=-compress=false "$@"
"""


class Launch(NamedTuple):
    kernel: str
    grid: tuple
    block: tuple


class Accesses(NamedTuple):
    """A launch's accesses of one kind to global memory, before any cache."""

    requests: int  # Executions of an instruction by a warp.
    sectors: int  # Of 32 bytes. Each request counts those that it touches.
    bytes: int  # Each request counts those that its lanes name, and a shared one once.

    @property
    def share_used(self):
        return self.bytes / (32 * self.sectors) if self.sectors else 1.0


class Traffic(NamedTuple):
    launch: Launch
    loads: Accesses
    stores: Accesses
    atomics: Accesses


class Activity(NamedTuple):
    launches: list
    waits: int  # For the stream.
    allocations: int
    traffic: list  # For each launch inside `Simulator.counting`.


class Simulator:
    def __init__(self):
        # As one file it builds in a third of the time.
        text = "".join(f'#include "{path.name}"\n' for path in sorted(HERE.glob("*.cc")))
        path = _build.build(
            _build.stage(text, ".cc", "simulator"),
            name="simulator",
            cflags=["-std=c++20", "-frounding-math", "-ffp-contract=off", "-fno-unswitch-loops"],
            include_dirs=[HERE, jax.ffi.include_dir()],
            # Under this name it is what the bridge finds when it opens the driver.
            ldflags=["-Wl,-soname,libcuda.so.1"],
        )
        self._library = ctypes.CDLL(str(path))
        self._library.simulator_take_log.restype = ctypes.c_char_p
        self._registered = set()
        self._register_targets()
        self.environment = {"JAX_OPS_CUDA": "1", "JAX_OPS_CUDA_ARCHS": ""}
        if nvcc := _build.find_nvcc():
            self.environment["CUDACXX"] = str(_toolkit(nvcc, path))

    def _register_targets(self):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        self._library.simulator_wrap.restype = ctypes.c_void_p
        for target, (tiled, in_graph) in targets.ALL.items():
            handlers = _bridge.handlers(2, in_graph)
            stages = (address_in(handlers.pop(stage), None) for stage in ("initialize", "execute"))
            wrapped = self._library.simulator_wrap(*map(ctypes.c_void_p, stages), in_graph)
            handlers["execute"] = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(wrapped))
            jax.ffi.register_ffi_target(f"{target}_simulated", handlers, platform="cpu")
            if tiled:
                jax.ffi.register_ffi_target_as_batch_partitionable(f"{target}_simulated")

    def activity(self):
        """What the device has done since the last call. Wait for a result before asking."""
        events = [line.split() for line in self._library.simulator_take_log().decode().splitlines()]
        launches, traffic = [], []
        for kind, *words in events:
            if kind == "launch":
                sizes = tuple(map(int, words[1:]))
                launches.append(Launch(words[0], sizes[:3], sizes[3:]))
            elif kind == "traffic":
                kinds = (Accesses(*map(int, words[k : k + 3])) for k in (0, 3, 6))
                traffic.append(Traffic(launches[-1], *kinds))
        self._registered |= {words[1] for words in events if words[0] == "register"}
        return Activity(launches, events.count(["wait"]), events.count(["allocate"]), traffic)

    def kernels(self, part):
        """Those of nvcc's kernels loaded before the last `activity` whose names have this part."""
        return {name for name in self._registered if part in name}

    @contextlib.contextmanager
    def backwards(self):
        """Runs blocks and threads in the opposite order, and __activemask() finds each lane alone.

        Wait for results inside.
        """
        self._library.simulator_run_backwards(True)
        try:
            yield
        finally:
            self._library.simulator_run_backwards(False)

    @contextlib.contextmanager
    def counting(self):
        """Launches inside add to the `traffic` of the next `activity`. Wait for results inside."""
        self._library.simulator_count_traffic(True)
        try:
            yield
        finally:
            self._library.simulator_count_traffic(False)

    @contextlib.contextmanager
    def reporting(self, driver, arch):
        """Inside, JAX has a GPU of an architecture such as 90, whose driver is for a CUDA such as
        (12, 4), and JAX_OPS_CUDA is unset. Wait for results inside.

        It refuses what such a GPU would, and cubins too: NVRTC writes those for a GPU it knows.
        """

        def report(version, arch):
            self._library.simulator_report(version, arch)
            present_archs.cache_clear()
            jax.clear_caches()

        report(1000 * driver[0] + 10 * driver[1], arch)
        try:
            with (
                mock.patch.dict(os.environ, JAX_OPS_CUDA=""),
                mock.patch.object(_jax, "has_cuda_device", lambda: True),
                mock.patch.object(primitive, "_warned", set()),
            ):
                yield
        finally:
            report(0, 0)


def _toolkit(nvcc, library):
    """The path of an nvcc whose libraries call the simulator. It outlasts edits to that."""
    folder = Path(_build.cache_dir(), "simulated-toolkit")
    folder.mkdir(exist_ok=True)
    files = {
        "nvcc": NVCC.format(nvcc=shlex.quote(str(nvcc))),
        "libcudart_static.a": f'INPUT("{library}")\n',  # A linker script.
    }
    with filelock.FileLock(folder / "lock"):
        for name, text in files.items():
            if not (folder / name).exists() or (folder / name).read_text() != text:
                (folder / "next").write_text(text)
                (folder / "next").chmod(0o700)
                (folder / "next").replace(folder / name)
    return folder / "nvcc"


@functools.cache
def _simulator():
    """A failed build is kept too, or every test would wait for it again."""
    try:
        return Simulator()
    except BuildError as error:
        return error


@contextlib.contextmanager
def simulated():
    """Ops that are made inside get CUDA kernels, and calls inside run those on the simulator."""
    if sys.platform != "linux" or _jax.has_cuda_device():
        pytest.skip("the simulator needs Linux, and a process with no CUDA driver")
    if isinstance(device := _simulator(), BuildError):
        raise device
    with mock.patch.dict(os.environ, device.environment), _jax.simulating_cuda(True):
        device.activity()
        yield device


@contextlib.contextmanager
def on_gpu():
    """As `simulated`, but on a real GPU if there is one."""
    if not _jax.has_cuda_device():
        with simulated():
            yield
        return
    with mock.patch.dict(os.environ, JAX_OPS_CUDA="1"), jax.default_device(jax.devices("cuda")[0]):
        yield


@contextlib.contextmanager
def on_cpu():
    """Inside `on_gpu`, goes back to the CPU's kernels."""
    with _jax.simulating_cuda(False), jax.default_device(jax.devices("cpu")[0]):
        yield


@contextlib.contextmanager
def fresh_builtins():
    """Inside, jo.nn and jo.sparse load their libraries anew: under `on_gpu`, with CUDA kernels."""

    def forget():
        _rows._load.cache_clear()
        _kernels.ops.cache_clear()
        jax.clear_caches()

    forget()
    try:
        yield
    finally:
        forget()


@pytest.fixture
def gpu():
    with on_gpu():
        yield


@pytest.fixture
def simulator():
    with simulated() as device:
        yield device
