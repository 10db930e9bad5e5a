"""Targets that need not run here, and code that must not compile."""

import platform
from pathlib import Path

import pytest

PORTABLE = Path(__file__).parent / "portable.cu"
STRICT = ["-Wall", "-Wextra", "-Werror", "-xc++"]
COMMANDS = {
    "g++ avx512": ["g++", "-O1", "-march=x86-64-v4", *STRICT],
    "clang avx512": ["clang++", "-O1", "-march=x86-64-v4", *STRICT],
    "clang sse2": ["clang++", "-O0", *STRICT],
    "nvcc": ["nvcc", "-arch=sm_80", "-Werror=all-warnings", "-Xcompiler=-march=x86-64-v3,-O1"],
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86-64")
@pytest.mark.parametrize("target", COMMANDS)
@pytest.mark.slow
def test_compiles(compiler, tmp_path, target):
    built = compiler([*COMMANDS[target], "-c", PORTABLE, "-o", tmp_path / "portable.o"])
    assert built.returncode == 0, built.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86-64 instructions")
def test_bytes_widen_a_vector_at_a_time(compiler, tmp_path):
    source = tmp_path / "widen.cc"
    source.write_text(
        "#include <jax_ops/simd.h>\n"
        "auto f(const int8_t* p) { return jo::convert<float>(jo::Vec<int8_t, 8>::load(p)); }"
    )
    code = compiler(["g++", "-O2", "-march=haswell", "-S", source, "-o-"]).stdout
    assert "vpmovsxbd" in code and "movsbl" not in code


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("if (x > 0) x = 1;", "jo::select"),
        ("x = x > 0 ? x : 0;", "jo::select"),
        ("x = x % 2;", "needs a Vec of integers"),
        ("jo::exp(jo::Vec<int>(1));", "needs float or double"),
        ("x.store((double*)nullptr);", "use jo::convert"),
        ("x = jo::Vec<int8_t>(1) * x;", "jo::convert<float>"),
        ("jo::Vec<jo::half> h;", "use Vec<float>"),
    ],
)
def test_misuse_is_explained(compiler, tmp_path, statement, advice):
    source = tmp_path / "misuse.cc"
    source.write_text(f"#include <jax_ops/math.h>\nvoid f(jo::Vec<float> x) {{ {statement} }}")
    built = compiler(["g++", "-fsyntax-only", source])
    assert built.returncode != 0
    assert any("error" in line and advice in line for line in built.stderr.splitlines())
