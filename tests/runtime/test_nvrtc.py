from dataclasses import replace

import pytest

import jax_ops as jo
from jax_ops._build import nvrtc

SOURCE = '#include <value.h>\nextern "C" __global__ void f(int* y) { *y = VALUE; }'


@pytest.fixture
def header(compiles, tmp_path, monkeypatch):
    """Stands for the package's headers, beside an empty cache, in a folder with an awkward name."""
    folder = tmp_path / "it's $x é"
    folder.mkdir()
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(nvrtc, "include_dir", lambda: str(folder))
    monkeypatch.setattr(nvrtc, "present_archs", tuple)
    (folder / "value.h").write_text("#define VALUE 1234")
    return folder / "value.h"


def test_the_cache_follows_the_headers(header, monkeypatch):
    (first,) = nvrtc.compile_cuda(SOURCE, "f")
    header.write_text("#define VALUE 5678")
    assert b"1234" in first and b"5678" in nvrtc.compile_cuda(SOURCE, "f")[0]
    header.write_text("#define VALUE 1234")
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.compile_cuda(SOURCE, "f") == (first,)


def test_a_header_of_the_users_is_never_stale(header, tmp_path):
    own = tmp_path / "own.h"
    for value in ("1111", "2222"):
        own.write_text(f"#define VALUE {value}")
        (ptx,) = nvrtc.compile_cuda(SOURCE.replace("<value.h>", f'"{own}"'), "f")
        assert value.encode() in ptx


def test_a_known_gpu_gets_a_cubin_and_a_newer_one_ptx(header, found_nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "find_nvrtc", lambda: replace(found_nvrtc, archs=(75, 80)))
    monkeypatch.setattr(nvrtc, "present_archs", lambda: ("75", "90"))
    ptx, cubin = nvrtc.compile_cuda(SOURCE, "f")
    assert b".target sm_80" in ptx and cubin.startswith(b"\x7fELF")


def test_products_are_fused_unless_that_is_forbidden(header):
    source = 'extern "C" __global__ void f(float* y) { y[0] = y[1] * y[2] + y[3]; }'
    (fused,), (apart,) = (nvrtc.compile_cuda(source, "f", may_fuse=it) for it in (True, False))
    assert b"fma.rn.f32" in fused and b"mul.rn.f32" in apart and b"fma." not in apart


def test_an_unknown_architecture(header, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "11")
    with pytest.raises(jo.BuildError, match=r"This NVRTC knows .*80"):
        nvrtc.compile_cuda(SOURCE, "f")
