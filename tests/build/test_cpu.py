import platform
import shlex
import subprocess
import sys

import pytest

from jax_ops._build import best_variant, cpu, cpu_features


def test_features_agree_with_the_compiler(project, monkeypatch):
    monkeypatch.delenv("JAX_OPS_ISA", raising=False)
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


@pytest.mark.skipif(not cpu_features() >= cpu._V3, reason="needs AVX2")
def test_the_cap_holds_for_what_is_compiled_here(project, monkeypatch):
    levels = "#if __AVX512F__\n#define L 3\n#elif __AVX2__\n#define L 2\n#else\n#define L 1\n#endif"
    project.source("L", levels)
    for level, cap in enumerate(["baseline", "avx2"], start=1):
        monkeypatch.setenv("JAX_OPS_ISA", cap)
        assert project.result() == level


def test_unknown_cap_lists_the_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_OPS_ISA", "sse")
    with pytest.raises(ValueError, match="baseline, avx2, avx512"):
        best_variant(tmp_path / "libf.so")


@pytest.mark.parametrize(
    ("system", "machine", "info", "more", "flags"),
    [
        ("linux", "aarch64", {"Features": "fp asimd sve"}, {"sve"}, ["-mcpu=native"]),
        ("linux", "aarch64", {"flags": "avx2 fma"}, set(), ["-mcpu=native"]),  # An emulator's host.
        ("darwin", "arm64", {}, set(), []),
    ],
)
def test_arm(monkeypatch, system, machine, info, more, flags):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: info)
    assert cpu_features.__wrapped__() == {"fp", "asimd", *more}
    assert cpu.native_flags() == flags
