import os
import shlex
import subprocess

import pytest

from jax_ops import _build
from jax_ops._base.errors import BuildError
from jax_ops._build import cache, cpu, folders


def test_cached_load_starts_no_process(project, monkeypatch):
    project.source(1)
    library = project.build()
    monkeypatch.delattr(subprocess, "Popen")
    assert project.build() == library
    assert len(project.runs) == 1


@pytest.mark.parametrize("edited", ["f.cc", "value.h"])
def test_edit_gives_a_new_library_and_revert_the_old(project, edited):
    project.write("value.h", "#define VALUE 1\n")
    project.source("VALUE + 1", '#include "value.h"')
    first, text = project.build(), (project.folder / edited).read_text()
    project.write(edited, text.replace("1", "2"))
    assert (project.result(), project.call(first)) == (3, 2)
    project.write(edited, text)
    assert project.build() == first
    assert len(project.runs) == 2


def test_edit_that_keeps_size_and_time_is_seen(project, monkeypatch):
    monkeypatch.setattr(cache, "COARSEST_STAMP_NS", 0)  # Trust even fresh stamps.
    header = project.write("value.h", "#define VALUE 1\n")
    project.source("VALUE", '#include "value.h"')
    project.build()
    status = header.stat()
    header.write_text("#define VALUE 2\n")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.result() == 2


def test_relative_include_flag_follows_the_working_folder(project, monkeypatch):
    source = project.source("VALUE", "#include <value.h>")
    for value in (1, 2):
        monkeypatch.chdir(project.write(f"{value}/value.h", f"#define VALUE {value}\n").parent)
        assert project.result([source], cflags=["-I."]) == value


def test_include_path_variable_is_in_the_key(project, monkeypatch):
    project.source("VALUE", "#include <value.h>")
    for value in (1, 2):
        header = project.write(f"{value}/value.h", f"#define VALUE {value}\n")
        monkeypatch.setenv("CPATH", str(header.parent))
        assert project.result() == value


def test_flags_compiler_and_cpu_are_in_the_key(project, monkeypatch):
    project.source(1)
    libraries = {project.build(), project.build(cflags=["-DA"]), project.build(ldflags=["-lm"])}
    project.wrap_compiler(before="# upgraded")
    libraries.add(project.build())
    features = cpu.cpu_features() | {"another"}
    monkeypatch.setattr(cpu, "cpu_features", lambda: features)
    libraries.add(project.build())
    assert len(libraries) == len(project.runs) == 5


@pytest.mark.parametrize("ldflags", [["g.o"], ["-L.", "-lg2"], ["-L", ".", "-l:libg2.a"]])
def test_linked_files_are_in_the_key(project, ldflags):
    project.source("g()", "int g();")
    for value in (1, 2):
        project.write("g.cc", f"int g() {{ return {value}; }}")
        subprocess.run([*shlex.split(project.real_compiler), "-fPIC", "-c", "g.cc"], check=True)
        subprocess.run(["ar", "rcs", "libg2.a", "g.o"], check=True)
        assert project.result(ldflags=ldflags) == value


@pytest.mark.parametrize("edited", ["f.cc", "value.h"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_edit_during_a_build_does_not_poison_the_cache(project, edited, moment):
    project.write("value.h", "#define VALUE 1\n")
    project.source("VALUE + 1", '#include "value.h"')
    text = (project.folder / edited).read_text()
    project.write("next", text.replace("1", "2"))
    project.wrap_compiler(**{moment: f"if [ -e next ]; then sleep 0.02; mv next {edited}; fi"})
    assert project.result() == 3
    project.write(edited, text)
    assert project.result() == 2


def test_header_that_never_rests_is_an_error(project):
    project.write("value.h", "")
    project.source(1, '#include "value.h"')
    project.wrap_compiler(after="echo >> value.h")
    with pytest.raises(BuildError, match=r"value\.h changed"):
        project.build()


@pytest.mark.parametrize("victim", ["libf.so", "manifest.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_damaged_entry_is_rebuilt(project, victim, damage):
    project.source(7)
    damage(project.build().with_name(victim))
    assert project.result() == project.result() == 7
    assert len(project.runs) == 2


def test_builds_are_reproducible(project, monkeypatch):
    sources = [project.source("g()", "int g();"), project.write("g.cc", "int g() { return 1; }")]
    first = project.build(sources)
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", "elsewhere")
    second = project.build(sources)
    assert first != second
    assert first.read_bytes() == second.read_bytes()


def test_cache_defaults_to_the_xdg_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_OPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _build.cache_dir() == tmp_path / "jax_ops"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _build.cache_dir() == tmp_path / ".cache/jax_ops"


def test_unwritable_cache_names_the_variable(project, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", str(project.source(1) / "under a file"))
    for action in (_build.cache_dir, project.build, lambda: _build.stage("", ".cc", "f")):
        with pytest.raises(BuildError, match="Set JAX_OPS_CACHE_DIR"):
            action()


def test_staged_text_is_addressed_by_content(project):
    first = _build.stage("int a;", ".cc", "../my op")
    assert first.read_text() == "int a;"
    assert first.resolve().is_relative_to(project.cache)
    assert first == _build.stage("int a;", ".cc", "../my op")
    assert first != _build.stage("int b;", ".cc", "../my op")
    first.write_text("int")
    assert _build.stage("int a;", ".cc", "../my op").read_text() == "int a;"


def test_staged_text_keeps_its_line_numbers(project):
    with pytest.raises(BuildError, match=r"mine\.cc:3:"):
        project.build([_build.stage("\nint a;\nint b = missing;\n", ".cc", "mine")])


def test_data_folders_follow_the_layout(tmp_path, monkeypatch):
    assert os.path.isfile(f"{_build.include_dir()}/jax_ops/config.h")
    assert os.path.isfile(f"{_build.cmake_dir()}/jax_ops-config.cmake")
    monkeypatch.setattr(folders, "_PACKAGE", tmp_path / "jax_ops")
    assert _build.include_dir() == str(tmp_path / "jax_ops/include")
    assert _build.cmake_dir() == str(tmp_path / "jax_ops/cmake")
