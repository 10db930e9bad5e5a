"""The compiler from pip. What needs its C++ library is in tests/platforms/without_compiler.py."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops._build import NoCompilerError, SourceError, cpu, host, zig
from jax_ops._compiler.operations import OPERATIONS

pytestmark = pytest.mark.skipif(not zig.find(), reason="ziglang is not installed")


@pytest.fixture
def no_compiler(project, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(project.folder))


def test_the_systems_compiler_is_preferred(project, no_compiler):
    assert host.find_compiler() == zig.find()
    project.write("clang++", "").chmod(0o755)
    assert host.find_compiler() == [str(project.folder / "clang++")]


def test_a_mac_without_developer_tools_has_no_compiler_of_its_own(project, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.delenv("DEVELOPER_DIR", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(host, "_APPLE_TOOLS", [project.folder / "tools"])
    assert host.find_compiler() == zig.find()
    (project.folder / "tools").mkdir()
    assert host.find_compiler() == ["/usr/bin/c++"]


@pytest.mark.filterwarnings("error")
def test_a_kernel_needs_no_runtime_and_zig_keeps_to_our_cache(project, no_compiler, monkeypatch):
    monkeypatch.setenv("HOME", str(home := project.folder / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    # A build that wanted them would take minutes.
    monkeypatch.setattr(zig, "runtime_flags", lambda _: pytest.fail("it needs zig's runtimes"))
    x = np.arange(50, dtype=np.float32) / 50
    kernel = jo.kernel(lambda w, x: jax.numpy.sin(w * x) / 7, strict=True)
    slopes = jax.vmap(jax.grad(kernel), (None, 0))(3.0, x)
    np.testing.assert_allclose(slopes, x * np.cos(3 * x) / 7, atol=1e-6)
    assert os.listdir(project.cache / "libraries")
    assert (project.cache / "zig").is_dir() and not home.exists()


@pytest.mark.skipif(not cpu.cpu_features() >= cpu._V3, reason="needs AVX2")
def test_zig_named_in_cxx_builds_as_others_do(project, awkward, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-m", "ziglang", "c++"]))
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", f"{awkward}/cache")
    monkeypatch.setenv("JAX_OPS_ISA", "avx2")
    prelude = "#include <value.h>\n#if NDEBUG || !__AVX2__ || __AVX512F__\n#error flags\n#endif"
    source = project.source("VALUE", prelude, name=f"{awkward}/a $b.cc")
    for value in (1, 2):
        header = project.write(f"{awkward}/in: c/value.h", f"#define VALUE {value}\n")
        assert project.result([source], include_dirs=[header.parent], freestanding=True) == value


def test_the_headers_of_generated_kernels_need_no_runtime(project, no_compiler):
    folder = Path(jo.include_dir(), "jax_ops/generated")
    headers = [path for path in sorted(folder.glob("*.h")) if path.name != "cuda.h"]
    headers += {operation.header for operation in OPERATIONS.values()} - {None}
    project.source(7, "".join(f"#include <{header}>\n" for header in headers))
    assert project.result(freestanding=True) == 7


def test_an_error_is_reported_without_building_the_runtimes(project, no_compiler):
    with pytest.raises(SourceError, match=r"f\.cc:2:.*oops"):
        project.build([project.source("oops")])
    assert not list(project.cache.rglob("libc++.a"))


def test_nvcc_cannot_use_zig(project, no_compiler):
    with pytest.raises(NoCompilerError, match="cannot use zig"):
        project.build([project.write("f.cu", "")])
