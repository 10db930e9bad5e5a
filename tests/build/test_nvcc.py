import os
import re
import subprocess
import sys

import pytest

from jax_ops._base.errors import BuildError
from jax_ops._build import cuda, find_nvcc
from jax_ops._build.recipe import Recipe

KERNEL = """\ufeff#include <value.h>\r
constexpr int twice(int x) { return 2 * x; }
namespace { template <class F> __global__ void kernel(int* y, F f) { *y = f(twice(*y)); } }
void launch(int* y) { kernel<<<1, 1>>>(y, [] __device__(int x) { return x + VALUE; }); }
"""


@pytest.fixture
def no_toolkit(project, monkeypatch):
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(project.folder / "path/bin"))
    monkeypatch.setattr(sys, "path", [str(project.folder / "site")])
    monkeypatch.setattr(cuda, "_SYSTEM_TOOLKIT", project.folder / "system")


def fake_nvcc(project, folder):
    """An nvcc that knows three architectures."""
    path = project.write(f"{folder}/bin/nvcc", "#!/bin/sh\necho compute_75 compute_80 compute_90\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_cuda_build_under_awkward_paths(project, nvcc, awkward, monkeypatch):
    header = project.write(f"{awkward}/include/value.h", "#define VALUE 2\n")
    source = project.source("VALUE * sizeof(TEXT) + g()", KERNEL + "int g();", f"{awkward}/$a.cu")
    sources = [source, project.write("g.cc", "int g() { return 100; }")]
    options = {"include_dirs": [header.parent], "cuda_cflags": ['-DTEXT="$a, `b`"']}
    elsewhere = project.build(sources, **options)

    monkeypatch.setenv("JAX_OPS_CACHE_DIR", f"{awkward}/cache")
    library = project.build(sources, **options)
    assert project.call(library) == 116
    assert library.read_bytes() == elsewhere.read_bytes()
    assert b"libcudart.so" not in library.read_bytes()
    assert not os.listdir(f"{awkward}/cache/scratch")

    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert project.build(sources, **options) == library
    header.write_text("#error edited\n")
    with pytest.raises(BuildError, match="edited"):
        project.build(sources, **options)


@pytest.mark.slow
def test_cuda_option_sends_cxx_to_nvcc_which_refuses_host_calls(project, nvcc):
    project.write("f.cc", "int host();\n__host__ __device__ int both() { return host(); }\n")
    with pytest.raises(BuildError, match=r"(?s)f\.cc\(2\): error.*__host__ function.*JO_FN"):
        project.build(cuda=True)


def test_search_order(project, no_toolkit, monkeypatch):
    assert find_nvcc() is None
    for folder in ("site/nvidia/cu13", "system", "path"):
        assert fake_nvcc(project, folder) == find_nvcc()
    for variable in ("CUDA_PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(project.folder / variable))
        assert fake_nvcc(project, variable) == find_nvcc()
    monkeypatch.setenv("CUDACXX", str(fake_nvcc(project, "chosen")))
    assert find_nvcc() == project.folder / "chosen/bin/nvcc"
    monkeypatch.setenv("CUDACXX", "absent")
    with pytest.raises(BuildError, match="CUDACXX is 'absent'"):
        find_nvcc()


def test_missing_nvcc(project, no_toolkit):
    with pytest.raises(BuildError, match=r"need nvcc.*CUDACXX"):
        project.build([project.source(1, name="f.cu")])


@pytest.mark.parametrize(
    ("variable", "flags", "gpus", "expected"),
    [
        ("", [], (), "sm_75 sm_80 sm_90 compute_90"),
        ("", [], ("80",), "sm_80 compute_80"),
        ("", [], ("80", "120"), "sm_80 compute_90"),
        ("", [], ("61", "80"), "sm_80 compute_80"),
        ("", [], ("61",), "compute_75"),
        ("100;8.0", [], ("75",), "sm_80 sm_100 compute_100"),
        ("80", ["-arch=sm_86"], ("75",), "sm_86"),
    ],
)
def test_architectures(project, no_toolkit, monkeypatch, variable, flags, gpus, expected):
    fake_nvcc(project, "path")
    monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", variable)
    monkeypatch.setattr(cuda, "present_archs", lambda: gpus)
    command = cuda.Nvcc.configure(["c++"], [], flags).command(project.source(1), project.folder)
    assert re.findall(r"(?:,code|-arch)=(\w+)", " ".join(command.words)) == expected.split()


def test_architectures_and_cuda_option_are_in_the_key(project, no_toolkit, monkeypatch):
    fake_nvcc(project, "path")
    sources = [project.source(1), project.write("g.cu", "")]

    def key(cuda):
        return repr(Recipe(sources, (), (), (), (), cuda).key())

    keys = {key(False), key(True)}
    monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "90")
    assert len(keys | {key(True)}) == 3


def test_bad_settings_are_refused(project, no_toolkit, monkeypatch):
    fake_nvcc(project, "path")
    project.source(1)
    with pytest.raises(BuildError, match="would hand to a shell"):
        project.build(cuda=True, cuda_cflags=["-Xcompiler=-DA=$B"])
    monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "hopper")
    with pytest.raises(BuildError, match="JAX_OPS_CUDA_ARCHS is 'hopper'"):
        project.build(cuda=True)
