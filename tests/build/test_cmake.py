import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from jax_ops._base.source_digest import marked_digest, source_digest
from jax_ops._build import best_variant, cmake_dir, cpu_features, include_dir
from jax_ops._build.cpu import best_level

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")

LISTS = """
cmake_minimum_required(VERSION 3.20)
project(demo CXX)
find_package(jax_ops REQUIRED)
add_library(settings INTERFACE)
target_compile_definitions(settings INTERFACE BASE=1000)
jax_ops_add_library(f SOURCES f.cc CUDA_SOURCES g.cc LINK settings DESTINATION demo)
"""

# One inline function, which differs by instruction set, in the variants and in the CUDA object.
LEVEL = """
#include <jax_ops/config.h>
__attribute__((noinline)) inline int level() {
#if defined(__AVX512F__)
  return 512;
#elif defined(__AVX2__)
  return 256;
#else
  return 128;
#endif
}
"""
HOST = '#include "level.h"\n#if JAX_OPS_WITH_CUDA\nint g();\n#else\nint g() { return 0; }\n#endif'
DEVICE = """
#include "level.h"
__global__ void kernel(int* y) { *y = 1; }
void launch(int* y) { kernel<<<1, 1>>>(y); }
int g() { return level() ? 10 * BASE : 0; }
"""
OLD_GCC = "set(CMAKE_CXX_COMPILER_ID GNU)\nset(CMAKE_CXX_COMPILER_VERSION 10.4.0)\n"


def configure(project, package, *options, lists=LISTS):
    project.write("CMakeLists.txt", lists)
    project.write("level.h", LEVEL)
    project.source("BASE + level() + g()", HOST)
    project.write("g.cc", DEVICE)
    words = ["cmake", "-B", "out", f"-Djax_ops_DIR={package}", *options]
    return subprocess.run(words, capture_output=True, text=True)


def install(project, package, *options, **more):
    configured = configure(project, package, "-DCMAKE_INSTALL_PREFIX=prefix", *options, **more)
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", "out", "--target", "install"], check=True)
    return project.folder / "prefix/demo/libf.so"


def check_variants(project, baseline, monkeypatch, offset):
    on_x86 = platform.machine() == "x86_64"
    names = {"libf.so", "libf.avx2.so", "libf.avx512.so"} if on_x86 else {"libf.so"}
    assert {path.name for path in baseline.parent.iterdir()} == names
    levels = [("baseline", None, 128), ("avx2", "avx2", 256), ("avx512", "avx512vl", 512)]
    for cap, feature, level in levels:
        if feature is None or feature in cpu_features():
            monkeypatch.setenv("JAX_OPS_ISA", cap)
            assert project.call(best_variant(baseline)) == offset + level


@pytest.mark.slow
def test_installed_layout_without_cuda(project, monkeypatch):
    package = shutil.copytree(cmake_dir(), project.folder / "site packages/jax_ops/cmake")
    shutil.copytree(include_dir(), package.with_name("include"))
    baseline = install(project, package, "-DJAX_OPS_CUDA=OFF", "-DCMAKE_CXX_FLAGS=-ffast-math")
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); assert sys.float_info.min / 2 > 0"
    subprocess.run([sys.executable, "-c", code, baseline], check=True)
    check_variants(project, baseline, monkeypatch, 1000)


@pytest.mark.slow
def test_cuda_sources_are_compiled_once_for_all_variants(project, nvcc, monkeypatch):
    if shutil.which("ninja"):  # As wheels are built. It orders objects otherwise than Make does.
        monkeypatch.setenv("CMAKE_GENERATOR", "Ninja")
    baseline = install(project, cmake_dir(), f"-DCMAKE_CUDA_COMPILER={nvcc}")
    check_variants(project, baseline, monkeypatch, 11000)
    assert len(list(project.folder.glob("out/CMakeFiles/f*.dir/**/*.cu.o"))) == 1


@pytest.mark.slow
def test_a_file_in_both_lists_is_in_each_variant_once(project, nvcc, monkeypatch):
    project.source("BASE + level() + __CUDACC__", '#include "level.h"', name="both.cc")
    lists = LISTS.replace("f.cc CUDA_SOURCES g.cc", "both.cc CUDA_SOURCES ./both.cc")
    baseline = install(project, cmake_dir(), f"-DCMAKE_CUDA_COMPILER={nvcc}", lists=lists)
    check_variants(project, baseline, monkeypatch, 1001)


@pytest.mark.slow
def test_the_nvcc_that_pip_installs_is_found(project, monkeypatch):
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    package = shutil.copytree(cmake_dir(), project.folder / "site/jax_ops/cmake")
    nvcc = project.write("site/nvidia/cu99/bin/nvcc", "#!/bin/sh\nexit 1\n")
    nvcc.chmod(0o755)
    others = [f for f in (*os.get_exec_path(), "/usr/local/cuda/bin") if shutil.which(f"{f}/nvcc")]
    configure(project, package, f"-DCMAKE_IGNORE_PATH={';'.join(others)}")
    cache = (project.folder / "out/CMakeCache.txt").read_text()
    assert re.search(f"^CMAKE_CUDA_COMPILER:.*={re.escape(str(nvcc))}$", cache, re.M)


@pytest.mark.skipif(best_level() == "baseline", reason="needs AVX2")
@pytest.mark.slow
def test_the_native_variant_comes_with_a_baseline(project):
    baseline = install(project, cmake_dir(), "-DJAX_OPS_CUDA=OFF", "-DJAX_OPS_VARIANTS=native")
    assert {path.name for path in baseline.parent.iterdir()} == {
        "libf.so",
        f"libf.{best_level()}.so",
    }
    assert project.call(baseline) == 1128


@pytest.mark.slow
def test_a_library_says_which_sources_it_was_built_from(project):
    project.write("h.cc", "int h() { return 1; }")
    lists = LISTS.replace("LINK settings", "LINK settings helper") + "add_library(helper h.cc)"
    options = (
        "-DJAX_OPS_CUDA=OFF",
        "-DJAX_OPS_PORTABLE=OFF",
        f"-DPython_EXECUTABLE={sys.executable}",
    )
    library = install(project, cmake_dir(), *options, lists=lists)
    digests = set()
    for edited in ("level.h", "h.cc", None):
        digest = marked_digest(library.read_bytes())
        assert digest == source_digest(["f.cc", "g.cc"], ["-DBASE=1000", "out/libhelper.a"])
        digests.add(digest)
        if edited:
            with open(edited, "a") as file:
                file.write(f"\nint more{len(digests)} = 2;\n")
            library.unlink()  # CMake takes a file of the same second for up to date.
            subprocess.run(["cmake", "--build", "out", "--target", "install"], check=True)
    assert len(digests) == 3


@pytest.mark.slow
def test_a_build_for_this_machine_alone(project):
    stale = project.write("out/libf.avx2.so", "")
    project.write("prefix/demo/libf.avx2.so", "")
    library = install(project, cmake_dir(), "-DJAX_OPS_CUDA=OFF", "-DJAX_OPS_PORTABLE=OFF")
    assert [path.name for path in library.parent.iterdir()] == ["libf.so"]
    assert not stale.exists()
    features = cpu_features()
    level = 512 if "avx512vl" in features else 256 if "avx2" in features else 128
    assert project.call(library) == 1000 + level


def test_required_cuda_fails_without_nvcc(project, monkeypatch):
    monkeypatch.delenv("CUDACXX", raising=False)
    configured = configure(project, cmake_dir(), "-DJAX_OPS_CUDA=ON", "-DCMAKE_CUDA_COMPILER=")
    assert "nvcc was not found" in configured.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64's flags need GCC 11")
def test_an_old_gcc_is_refused(project):
    lists = LISTS.replace("find_package", OLD_GCC + "find_package")
    configured = configure(project, cmake_dir(), "-DJAX_OPS_CUDA=OFF", lists=lists)
    assert "GCC 10.4.0, but jax_ops needs GCC 11" in " ".join(configured.stderr.split())
