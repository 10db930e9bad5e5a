import pytest

from jax_ops import _build
from jax_ops._base.errors import BuildError


def built_by_a_child(project, value):
    child = project.build_in_child(project.source(value, name=f"{value}.cc"))
    return child, project.folder / child.stdout.readline().strip()


def built_earlier(project, value):
    child, library = built_by_a_child(project, value)
    child.communicate()
    return library


def test_the_least_recently_used_go_first(project, monkeypatch):
    first, second, third = (built_earlier(project, value) for value in (1, 2, 3))
    assert built_earlier(project, 1) == first
    size = sum(path.stat().st_size for path in first.parent.iterdir())
    monkeypatch.setenv("JAX_OPS_CACHE_SIZE", f"{3.5 * size / 1024}K")
    fourth = built_earlier(project, 4)
    assert [path.exists() for path in (first, second, third, fourth)] == [True, False, True, True]
    assert not second.parent.parent.exists()
    assert project.call(built_earlier(project, 2)) == 2


def test_what_a_live_process_uses_stays(project, monkeypatch):
    built_earlier(project, 1)
    reader, found = built_by_a_child(project, 1)
    builder, built = built_by_a_child(project, 2)
    staged = _build.stage("int a;", ".cc", "a")
    monkeypatch.setenv("JAX_OPS_CACHE_SIZE", "0K")
    built_earlier(project, 3)
    assert [path.exists() for path in (found, built, staged)] == [True, True, True]

    for child in (reader, builder):
        child.kill()
        child.communicate()
    own = project.build([project.source(4)])
    assert list(project.cache.glob("libraries/*/*/*.so")) == [own]
    assert len(list(project.cache.glob("claims/*"))) == 1


def test_other_files_in_the_cache_folder_stay(project, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CACHE_SIZE", "0K")
    mine = project.write("cache/libraries/mine/1.0/notes.txt", "text")
    project.build([project.source(1)])
    assert mine.exists()


def test_a_size_needs_a_unit(project, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CACHE_SIZE", "500")
    with pytest.raises(BuildError, match=r"JAX_OPS_CACHE_SIZE is '500'.*500M"):
        project.build([project.source(1)])
