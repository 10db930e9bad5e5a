import ctypes
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from jax_ops._base.errors import BuildError
from jax_ops._build import NoCompilerError, SourceError

LOOPS = """
void scale(float* y, const float* x, long n) { for (long i = 0; i < n; ++i) y[i] = 2 * x[i]; }
void gather(float* y, const float* x, long s, long n) { for (long i = 0; i < n; ++i) y[i] = x[i * s] * 3; }
"""  # noqa: E501


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_awkward_paths_build_and_are_tracked(project, awkward, compiler, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which(compiler) or pytest.skip(f"no {compiler}"))
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", f"{awkward}/cache")
    source = project.source("VALUE", "#include <value.h>", name=f"{awkward}/a $b.cc")
    for value in (1, 2):
        header = project.write(f"{awkward}/in: c/value.h", f"#define VALUE {value}\n")
        assert project.result([source], include_dirs=[header.parent]) == value


def test_bom_and_crlf(project):
    text = project.source("VALUE", "#define VALUE \\\n 3").read_text()
    project.write("f.cc", "\ufeff" + text.replace("\n", "\r\n"))
    assert project.result() == 3


def test_c_source_is_compiled_as_c(project):
    project.source("g()", 'extern "C" int g();')
    project.write("g.c", "int g(void) { int class = 6; return class; }")
    assert project.result(["f.cc", "g.c"], cflags=["-std=c++20"]) == 6


@pytest.mark.parametrize("name", ["OPS.CC", "ops.Cpp", "OPS.CXX", "ops.C"])
def test_a_suffix_may_have_any_case(project, name):
    assert project.result([project.source("sizeof('a')", name=name)]) == 1  # In C it is 4.


def test_a_tilde_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    monkeypatch.setenv("CXX", "~/wrapper")
    project.write("a/a.h", "#define A 1\n")
    project.write("b/b.h", "#define B 2\n")
    project.source("A + B", "#include <a.h>\n#include <b.h>")
    assert project.result("~/f.cc", include_dirs=["~/a"], cflags=["-I~/b"]) == 3


def test_bare_string_is_one_flag(project):
    project.source("VALUE")
    assert project.result("f.cc", cflags="-DVALUE=1 + 2") == 3


def test_flag_that_is_no_string_is_refused(project):
    with pytest.raises(TypeError, match="cflags must hold strings"):
        project.build([project.source(1)], cflags=[3])


def test_cxx_may_have_arguments(project, monkeypatch):
    monkeypatch.setenv("CXX", f"{shlex.quote(os.environ['CXX'])} '-DVALUE=4 + 4'")
    assert project.result([project.source("VALUE")]) == 8


def test_gcc_vectorises_plain_loops(project, monkeypatch, capfd):
    if sys.platform == "darwin" or not shutil.which("g++"):
        pytest.skip("GCC is not installed")
    monkeypatch.setenv("CXX", "g++")
    project.build([project.write("f.cc", LOOPS)], cflags=["-fopt-info-vec"], verbose=True)
    report = capfd.readouterr().err.splitlines()
    assert {line.split(":")[1] for line in report if "loop vectorized" in line} == {"2", "3"}


def test_symbols_are_hidden(project):
    library = project.build([project.source(1, 'extern "C" int helper() { return 2; }')])
    assert not hasattr(ctypes.CDLL(str(library)), "helper")


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast"])
def test_fast_math_leaves_the_process_its_subnormals(project, flag):
    library = project.build([project.source("__FAST_MATH__")], cflags=[flag], ldflags=[flag])
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).f(), sys.float_info.min / 2 > 0)"
    assert subprocess.check_output([sys.executable, "-c", code, library]).split() == [b"1", b"True"]


def test_shared_library_is_found_again_at_load(project):
    project.write("deps/g.cc", "int g() { return 9; }")
    words = ["-shared", "-fPIC", "deps/g.cc", "-o", "deps/libneeded.so"]
    subprocess.run([*shlex.split(project.real_compiler), *words], check=True)
    project.source("g()", "int g();")
    assert project.result(ldflags=["-Ldeps", "-lneeded"]) == 9


def test_sanitized_build_may_leave_symbols_to_the_runtime(project):
    project.source("*p", "int* p;")
    # Instrumented code with no runtime in the link, as Clang makes it.
    library = project.build(
        ["f.cc", project.write("g.cc", "")],
        cflags=["-fsanitize=address"],
        ldflags=["-fno-sanitize=address"],
    )
    assert b"__asan_report_load" in library.read_bytes()


@pytest.mark.parametrize(
    ("prelude", "ldflags", "kind", "message"),
    [
        ("int g(int); int h = missing;", [], SourceError, r"f\.cc:1:.*missing"),
        ('#include "absent.h"', [], SourceError, r"absent\.h.*include_dirs"),
        ("int h = missing; // Killed", [], SourceError, "Killed(?!.*memory)"),
        ("int g(int);", [], BuildError, r"g\(int\).*ldflags"),
        ("int g(int);", ["-labsent"], BuildError, r"absent.*-L<folder>"),
    ],
)
def test_errors_quote_the_compiler_and_give_the_fix(project, prelude, ldflags, kind, message):
    with pytest.raises(BuildError, match=f"(?s){message}") as caught:
        project.build([project.source("g(1)", prelude)], ldflags=ldflags)
    assert caught.type is kind
    assert not os.listdir(project.cache / "scratch")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        # GCC then fails to write its assembly, and names a source line as it does on a full disk.
        ("trap '' XFSZ; ulimit -f 8", "File too large.*disk space"),
        ("echo 'fatal error: No space left on device'; exit 1", "No space left.*disk space"),
        ("echo 'f.cc:1:1: fatal error: closing a.d: Disk quota exceeded'; exit 1", "disk space"),
        ("echo 'f.cc:1:1: fatal error: opening a.d: Permission denied'; exit 1", "writable"),
        ("echo 'f.cc:1:1: error: unable to build C object: NoSpaceLeft'; exit 1", "disk space"),
        ("echo 'cc1plus: out of memory allocating 9 bytes'; exit 1", "ran out of memory"),
        ("echo 'g++: fatal error: Killed signal terminated program cc1plus'; exit 1", "memory"),
        ("echo 'f.cc:1:1: error: cut off'; kill -s KILL $$", "signal 9.*memory"),
        ("echo 'f.cc:1:1: internal compiler error: Bus error'; exit 4", "status 4"),
    ],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_source(project, fault, message):
    project.wrap_compiler(before=fault)
    with pytest.raises(BuildError, match=f"(?s){message}") as caught:
        project.build([project.source("text[0]", f'char text[] = "{"x" * 20000}";')])
    assert caught.type is BuildError


def test_missing_compiler(project, monkeypatch):
    project.source(1)
    monkeypatch.setenv("CXX", "no-such-compiler -O1")
    with pytest.raises(NoCompilerError, match="no program 'no-such-compiler'"):
        project.build()
    monkeypatch.setenv("CXX", "true")
    with pytest.raises(BuildError, match="without writing a library"):
        project.build()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(project.folder))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(NoCompilerError, match=r"No C\+\+ compiler found.*`compiler` extra"):
        project.build()


@pytest.mark.parametrize(
    ("macros", "kind", "message"),
    [
        ("-D__GNUC__=10 -U__clang__", NoCompilerError, "is GCC 10, but .* GCC 11 or later.*oops"),
        ("-D__GNUC__=11", SourceError, "oops"),
        ("-D__GNUC__=4 -D__clang__=1", SourceError, "oops"),
    ],
)
def test_a_failure_of_an_old_gcc_names_the_oldest(project, monkeypatch, macros, kind, message):
    monkeypatch.setenv("CXX", f"{project.real_compiler} -U__GNUC__ {macros}")
    with pytest.raises(kind, match=f"(?s){message}"):
        project.build([project.source("oops")])


def test_bad_sources(project):
    with pytest.raises(FileNotFoundError, match=r"absent\.cc"):
        project.build(["absent.cc"])
    with pytest.raises(BuildError, match=r"suffix must be one of \.cc"):
        project.build([project.write("f.rs", "")])
    with pytest.raises(BuildError, match="is a folder"):
        project.build([project.folder])
    with pytest.raises(ValueError, match="sources is empty"):
        project.build([])


def test_only_verbose_shows_commands_and_warnings(project, capfd, monkeypatch):
    monkeypatch.setenv("JAX_OPS_PROGRESS", "0")
    project.build([project.source(1, "#warning careful")])
    assert capfd.readouterr() == ("", "")
    project.build([project.source(2, "#warning careful")], verbose=True)
    printed = capfd.readouterr().err
    assert "-std=c++17" in printed
    assert "careful" in printed
