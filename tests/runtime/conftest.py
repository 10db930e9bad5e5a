import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from support import needs_gpu

from jax_ops import _bridge, _build
from jax_ops._base import _jax
from jax_ops._build import nvrtc
from jax_ops._core import primitive
from jax_ops._frontends.strings import body, device
from jax_ops._native import kernel

HERE = Path(__file__).parent
TARGET = "jax_ops_mock_cuda"


class Launch(NamedTuple):
    grid: tuple
    block: tuple
    shared_bytes: int


class MockDriver:
    def __init__(self, headers):
        folders = [headers, jax.ffi.include_dir()]
        sources = [HERE / "mock_driver.cc"]
        self.path = _build.build(sources, name="mock", include_dirs=folders, ldflags=["-ldl"])
        self._library = ctypes.CDLL(str(self.path))
        self._library.take_launches.restype = ctypes.c_char_p
        self.parameter_sizes = set()

        handlers = _bridge.handlers(2)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(handlers["execute"], None)
        ctypes.c_void_p.in_dll(self._library, "cuda_handler").value = address
        handlers["execute"] = jax.ffi.pycapsule(self._library.execute)
        jax.ffi.register_ffi_target(TARGET, handlers, platform="cpu")

    def launches(self):
        """Those since the last call. Each must have had the size of parameter that NVRTC gave."""
        lines = self._library.take_launches().splitlines()
        rows = [tuple(map(int, line.split())) for line in lines]
        assert {row[7] for row in rows} <= self.parameter_sizes
        return [Launch(row[:3], row[3:6], row[6]) for row in rows]


@pytest.fixture(scope="session")
def found_nvrtc():
    return nvrtc.find_nvrtc() or pytest.skip("NVRTC is not installed")


@pytest.fixture
def compiles(found_nvrtc, monkeypatch):
    """Ops get their NVRTC kernels, and no others, as on a GPU machine with no compiler."""
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    monkeypatch.delenv("JAX_OPS_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(body, "_has_host_compiler", lambda: False)


@pytest.fixture(scope="session")
def driver(found_nvrtc):
    return MockDriver(found_nvrtc.cuda_headers or pytest.skip("CUDA's headers are not installed"))


@pytest.fixture
def mock(driver, compiles, monkeypatch):
    """Calls take their CUDA lowering and the bridge's CUDA handler, and end in the mock driver."""
    compile_cuda, require_platform = nvrtc.compile_cuda, primitive.require_platform

    def compile_both(source, name):
        (ptx,) = compile_cuda(source, name)
        sizes = re.findall(rb"\.entry \w+\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]", ptx)
        driver.parameter_sizes.update(map(int, sizes))
        assert (b"jax_ops_error_record" in ptx) == ("JO_CHECK" in source)
        flags = ["-O0", "-include", HERE / "host_cuda.h"]
        library = _build.build(_build.stage(source, ".cc", name), name=name, cflags=flags)
        return b"an image for another GPU", os.fsencode(library)

    monkeypatch.setattr(nvrtc, "present_archs", tuple)
    monkeypatch.setattr(nvrtc, "compile_cuda", compile_both)
    monkeypatch.setattr(device, "DRIVER", str(driver.path))
    monkeypatch.setattr(kernel, "TARGET", TARGET)
    monkeypatch.setattr(primitive, "require_platform", lambda c, _: require_platform(c, "cuda"))
    _jax.lower_as(primitive.call_p, lambda _, *xs, **kw: primitive._expand("cuda", *xs, **kw))
    with jax.default_device(jax.devices("cpu")[0]):
        yield driver
    _jax.lower_as(primitive.call_p, primitive._expand)
    driver.launches()


@pytest.fixture
def gpu(compiles):
    with jax.default_device(jax.devices("cuda")[0]):
        yield


@pytest.fixture(params=["mock", pytest.param("gpu", marks=needs_gpu)])
def cuda(request):
    request.getfixturevalue(request.param)
