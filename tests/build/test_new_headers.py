"""A cached library is what the preprocessor would give now, whichever file has come or gone."""

import shutil
import subprocess

import pytest

from jax_ops._build import cache

OPTIONAL = "#if {}\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n"
WRAPPER = "#define HAS(name) __has_include(name)\n"
QUOTE = "#define QUOTE_(x) #x\n#define QUOTE(x) QUOTE_(x)\n"


@pytest.fixture(params=[0, cache.COARSEST_STAMP_NS], ids=["old folders", "fresh folders"])
def stamps(request, monkeypatch):
    monkeypatch.setattr(cache, "COARSEST_STAMP_NS", request.param)


def check_appearance(project, path, text="#define VALUE 2\n", **options):
    assert project.result(**options) == 1
    header = project.write(path, text)
    assert project.result(**options) == 2
    header.unlink()
    builds = len(project.runs)
    assert project.result(**options) == 1
    assert len(project.runs) == builds


@pytest.mark.parametrize(
    ("config", "path"),
    [
        (OPTIONAL.format('__has_include("tuning.h")'), "sub/tuning.h"),
        (OPTIONAL.format("__has_include ( <deep/tuning.h> )"), "absent/deep/tuning.h"),
        ("\ufeff" + OPTIONAL.format('0 || \\\r\n __has_include("tuning")'), "absent/tuning"),
        (WRAPPER + OPTIONAL.format('HAS("../tuning.h")'), "tuning.h"),
    ],
)
def test_a_header_that_is_asked_for(project, stamps, config, path, monkeypatch):
    project.write("sub/config.h", config)
    project.source("VALUE", '#include "sub/config.h"')
    check_appearance(project, path, "", include_dirs=["absent"])
    monkeypatch.delattr(subprocess, "Popen")
    project.write("unrelated.h", "")
    assert project.result(include_dirs=["absent"]) == 1


@pytest.mark.parametrize(
    ("prelude", "cflags"),
    [
        (OPTIONAL.format("__has_include(NAME)"), ['-DNAME="gpu/tuning.h"']),
        (QUOTE + OPTIONAL.format("__has_include(QUOTE(KIND/tuning.h))"), ["-DKIND=gpu"]),
        (OPTIONAL.format("TUNED"), ['-DTUNED=__has_include("gpu/tuning.h")']),
    ],
)
def test_a_header_whose_name_a_macro_makes(project, prelude, cflags):
    project.source("VALUE", prelude)
    check_appearance(project, "gpu/tuning.h", "", cflags=cflags)


@pytest.mark.parametrize(
    ("include", "cflags", "path"),
    [
        ("<value.h>", ["-Ifirst", "-Ilast"], "first/value.h"),
        ("<value.h>", ["-isystem", "first", "-idirafter", "last"], "first/value.h"),
        ('"value.h"', ["-iquote", "first", "-isystem", "last"], "first/value.h"),
        ('"value.h"', ["-Ilast"], "sub/value.h"),
        ("NAME", ['-DNAME="value.h"', "-Ilast"], "sub/value.h"),
        ("<stddef.h>", ["-include", "value.h", "-Ilast"], "value.h"),
    ],
)
def test_a_header_that_hides_another(project, stamps, include, cflags, path):
    project.write("last/value.h", "#define VALUE 1\n")
    project.write("sub/config.h", f"#include {include}\n")
    project.source("VALUE", '#include "sub/config.h"')
    check_appearance(project, path, cflags=cflags)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_header_that_hides_one_of_the_system(project, compiler, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which(compiler) or pytest.skip(f"no {compiler}"))
    monkeypatch.setenv("CPATH", str(project.folder / "mine"))
    project.source("EXIT_FAILURE", "#include <stdlib.h>")
    check_appearance(project, "mine/stdlib.h", "#define EXIT_FAILURE 2\n")


def test_a_link_that_gains_its_target(project, stamps):
    (project.folder / "tuning.h").symlink_to("elsewhere/tuning.h")
    project.source("VALUE", OPTIONAL.format('__has_include("tuning.h")'))
    check_appearance(project, "elsewhere/tuning.h", "")


def test_a_header_that_appears_during_the_build(project):
    project.source("VALUE", OPTIONAL.format('__has_include("tuning.h")'))
    project.wrap_compiler(after="[ -e tuning.h ] || { sleep 0.02; touch tuning.h; }")
    assert project.result() == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["<tuning.h>", "NAME"])
def test_with_nvcc(project, nvcc, name):
    prelude = "#define NAME <tuning.h>\n" + OPTIONAL.format(f"__has_include({name})")
    source = project.source("VALUE", prelude, name="F.CU")
    flags = ["--include-path=first", "-gencode", "arch=compute_80,code=sm_80"]
    check_appearance(project, "first/tuning.h", "", sources=[source], cuda_cflags=flags)
