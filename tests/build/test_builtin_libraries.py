"""Which library serves a built-in op: a wheel's prebuilt one, or one built on first use."""

import pytest

from jax_ops._base import _jax
from jax_ops._base.errors import BuildError
from jax_ops._build import NoCompilerError, cpu
from jax_ops._cli import main
from jax_ops._native import builtin

needs_avx2 = pytest.mark.skipif(not cpu.cpu_features() >= cpu._V3, reason="needs AVX2")
WIDTH = "#ifdef __AVX2__\nint width() { return 256; }\n#else\nint width() { return 128; }\n#endif\n"


@pytest.fixture(autouse=True)
def tiny_rows(project, monkeypatch):
    """Stands two short files in for the sources of `rows`, and leaves nothing prebuilt."""
    project.source("width()", "int width();", name="kernels/rows/rows.cc")
    project.write("kernels/rows/b.cc", WIDTH)
    project.write("cuda/rows.cu", "")
    monkeypatch.setattr(builtin, "sources_dir", lambda: project.folder)
    monkeypatch.setattr(builtin, "_KERNELS", project.folder / "kernels")
    monkeypatch.setattr(builtin, "PREBUILT", project.folder / "wheel")
    monkeypatch.setattr(_jax, "has_cuda_device", lambda: False)
    monkeypatch.delenv("JAX_OPS_CUDA", raising=False)
    monkeypatch.delenv("JAX_OPS_ISA", raising=False)


@pytest.fixture
def prebuilt(project):
    return project.write("wheel/librows.so", " avx avx2 fma")


@needs_avx2
def test_a_checkout_builds_on_first_use_and_after_an_edit(project, monkeypatch, capsys):
    assert main(["prepare", "rows"]) == 0
    assert str(builtin.locate("rows")) in capsys.readouterr().out
    assert (project.call(builtin.locate("rows")), len(project.runs)) == (256, 1)
    project.write("kernels/rows/b.cc", WIDTH.replace("256", "257"))
    assert project.call(builtin.locate("rows")) == 257
    monkeypatch.setenv("JAX_OPS_ISA", "baseline")
    assert project.call(builtin.locate("rows")) == 128


def test_a_checkout_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(NoCompilerError):
        builtin.locate("rows")


def test_a_library_that_suits_is_not_built_again(project, prebuilt, monkeypatch):
    assert builtin.locate("rows") == prebuilt
    monkeypatch.setattr(_jax, "has_cuda_device", lambda: True)
    prebuilt.write_text(".nv_fatbin")
    assert builtin.locate("rows") == prebuilt
    assert not project.runs


@needs_avx2
@pytest.mark.filterwarnings("error")
def test_a_baseline_serves_only_where_no_better_can_be_built(project, prebuilt, monkeypatch):
    prebuilt.write_text(" sse4_2")
    assert project.call(builtin.locate("rows")) == 256
    project.write("kernels/rows/b.cc", "#error broken")
    with pytest.warns(UserWarning, match="(?s)without AVX2.*broken"):
        assert builtin.locate("rows") == prebuilt
    monkeypatch.setenv("CXX", "absent")
    assert builtin.locate("rows") == prebuilt


@pytest.mark.filterwarnings("error")
def test_a_gpu_without_a_working_nvcc_gets_the_cpu_library(prebuilt, monkeypatch):
    monkeypatch.setattr(_jax, "has_cuda_device", lambda: True)
    monkeypatch.setenv("CUDACXX", "absent")
    assert builtin.locate("rows") == prebuilt
    monkeypatch.setenv("CUDACXX", "false")
    with pytest.warns(UserWarning, match="XLA's code stands in"):
        assert builtin.locate("rows") == prebuilt
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    with pytest.raises(BuildError, match="false exited"):
        builtin.locate("rows")


@pytest.mark.slow
def test_a_gpu_gets_cuda_kernels_that_the_wheel_lacks(project, prebuilt, nvcc, monkeypatch):
    monkeypatch.setattr(_jax, "has_cuda_device", lambda: True)
    project.write("cuda/rows.cu", "__global__ void particular() {}")
    contents = builtin.locate("rows").read_bytes()
    assert b".nv_fatbin" in contents
    assert b"particular" in contents


def test_an_unknown_name_lists_the_libraries(capsys):
    assert main(["prepare", "columns"]) == 1
    assert "only products, rows, sparse" in capsys.readouterr().err
