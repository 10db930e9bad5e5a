import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_ops as jo
from jax_ops._cli import main

SOURCE = """
#include <jax_ops/op.h>
#include <base.h>
void shift(jo::In<float> x, jo::Out<float> y) { *y = *x + BASE * FACTOR; }
JO_LIBRARY(m) { m.op("shift(x: float32) -> float32").each(shift, jo::cpu_only); }
"""


@pytest.mark.slow
def test_a_folder_is_all_that_its_option_prints():
    words = [sys.executable, "-m", "jax_ops", "info", "--include-dir"]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert Path(printed.removesuffix("\n"), "jax_ops/op.h").is_file()


def test_info_reports_a_broken_compiler_and_goes_on(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("JAX_OPS_SECRET", "hidden")
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    for text in (f"jax {jax.__version__}", "no program 'no-such-compiler'", "CXX=no-such-compiler"):
        assert text in report
    assert "hidden" not in report


def test_build_writes_a_library_and_fills_the_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA", "0")
    source, library = tmp_path / "shift.cc", tmp_path / "new folder/libshift.so"
    source.write_text(SOURCE)
    (tmp_path / "base.h").write_text("#define BASE 3")
    words = ["build", str(source), "-I", str(tmp_path), "--cflags=-O0 -DFACTOR=2"]
    assert main([*words, "-o", str(library)]) == 0
    assert capsys.readouterr().out == "shift(x: float32) -> float32  [cpu]\n"
    with jax.default_device(jax.devices("cpu")[0]):
        assert jo.load(library).shift(1.0) == 7
    assert main(words) == main([*words, "--verbose"]) == 0
    assert "using the cached" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "status"), [("x + 1", 0), ("x + next(calls)", 1)])
def test_check_exits_with_the_verdict(value, status, tmp_path, capsys):
    (tmp_path / "ops.py").write_text(
        "import itertools, jax_ops as jo\n"
        "calls = itertools.count()\n"
        f"f = jo.op('f(x: int32) -> int32')(lambda x: {value})\n"
    )
    assert main(["check", str(tmp_path / "ops.py")]) == status
    assert f"{status} of 1 ops failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "absent.cc"], "no source file"),
        (["build", "bad.cc"], "bad.cc:1"),
        (["build", "bad.cc", "-o", "bad.cc"], "must end in .so"),
        (["check", "absent.py"], "absent.py"),
        (["new", "2fast"], "cannot name a package"),
        (["new", "class"], "cannot name a package"),
        (["new", "jax-ops"], "another package"),
        (["new", "full"], "exists already"),
    ],
)
def test_a_mistake_is_a_message(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.cc").write_text("not C++")
    Path("full/work").mkdir(parents=True)
    assert main(words) == 1
    assert message in capsys.readouterr().err
    assert sorted(map(str, Path().rglob("*"))) == ["bad.cc", "full", "full/work"]
