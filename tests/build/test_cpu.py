import shlex
import subprocess

import pytest

from jax_ops._build import best_variant, cpu, cpu_features


def test_features_agree_with_the_compiler(project):
    words = [*shlex.split(project.real_compiler), *cpu.native_flags(), "-dM", "-E", "-xc++", "-"]
    macros = subprocess.check_output(words, input="", text=True).split()
    names = {
        "avx2": "__AVX2__",
        "avx512f": "__AVX512F__",
        "sse2": "__SSE2__",
        "asimd": "__ARM_NEON",
    }
    assert cpu_features() & set(names) == {name for name in names if names[name] in macros}


@pytest.mark.parametrize(
    ("features", "cap", "shipped", "expected"),
    [
        (cpu._V4, "", ["avx2", "avx512"], "libf.avx512.so"),
        (cpu._V4, "avx2", ["avx2", "avx512"], "libf.avx2.so"),
        (cpu._V4, "baseline", ["avx2", "avx512"], "libf.so"),
        (cpu._V4, "", ["avx2"], "libf.avx2.so"),
        (cpu._V4, "", [], "libf.so"),
        (cpu._V4 - {"avx512vl"}, "avx512", ["avx2", "avx512"], "libf.avx2.so"),
        (cpu._V3 - {"fma"}, "", ["avx2", "avx512"], "libf.so"),
        ({"fp", "asimd"}, "", ["avx2", "avx512"], "libf.so"),
    ],
)
def test_best_variant(tmp_path, monkeypatch, features, cap, shipped, expected):
    monkeypatch.setattr(cpu, "cpu_features", lambda: features)
    monkeypatch.setenv("JAX_OPS_ISA", cap)
    for level in shipped:
        (tmp_path / f"libf.{level}.so").touch()
    assert best_variant(tmp_path / "libf.so") == tmp_path / expected


def test_unknown_cap_lists_the_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_OPS_ISA", "sse")
    with pytest.raises(ValueError, match="baseline, avx2, avx512"):
        best_variant(tmp_path / "libf.so")
