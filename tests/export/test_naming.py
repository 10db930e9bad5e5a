"""A stored program runs an op that computes what its own did, or refuses."""

import ctypes
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest
from support import run_python

import jax_ops as jo
from jax_ops._base import source_digest as digests
from jax_ops._frontends.python import identity
from jax_ops._native import registry

SOURCE = """#include <jax_ops/op.h>
#include "factor.h"
void scale(jo::In<float> x, jo::Out<float> y) { *y = FACTOR * *x; }
JO_LIBRARY(m) { m.op("named_scale(x: T) -> T").each(scale); }
"""


def project(folder, factor=2, source=SOURCE):
    folder.mkdir()
    (folder / "factor.h").write_text(f"#define FACTOR {factor}\n")
    (folder / "scale.cc").write_bytes(source.encode())
    return folder / "scale.cc"


def run(stored):
    return jax.export.deserialize(stored).call(np.float32(1))


@contextmanager
def refused(message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        yield


@pytest.mark.slow
def test_programs_of_another_process_find_only_what_computes_the_same(tmp_path):
    python = "jo.op('named_shift(x: T) -> T')(lambda x: x + SHIFT)"
    body = "jo.elementwise('named_twice(x: T) -> T', 'return 2 * x;', dtypes=['float32'])"
    code = f"""
        import sys, jax, jax_ops as jo, numpy as np
        ops = [jo.load(sys.argv[1]).named_scale, {python}, {body}]
        SHIFT = 5
        for op in ops:
            print(jo.export(jax.jit(op))(np.float32(1)).serialize().hex())
    """
    scale, shift, twice = map(bytearray.fromhex, run_python(code, project(tmp_path / "a")).split())

    with refused("'scale' is not loaded.* Open it with jo.load"):
        run(scale)
    # Another folder, flag and line ending, and then an edit, which is loaded last.
    same = project(tmp_path / "b", source=SOURCE.replace("\n", "\r\n"))
    edited = project(tmp_path / "c", factor=3)
    jo.load(edited, cflags=["-O0"])
    with refused("'scale' is loaded, but is not known to compute"):
        run(scale)
    jo.load(same, cflags=["-O0"])
    jo.load(edited, cflags=["-O0"])
    assert run(scale) == 2

    eval(python, {"jo": jo, "SHIFT": 6})
    with refused("is not known to compute .* Define the function"):
        run(shift)
    eval(python, {"jo": jo, "SHIFT": 5})
    assert run(shift) == 6

    eval(body.replace("2 * x", "x - 100"))
    with refused("is not known to compute .* from its source text"):
        run(twice)


@pytest.mark.slow
def test_a_marked_library_stands_in_for_its_sources_and_an_unmarked_one_does_not(tmp_path):
    source = project(tmp_path / "a", factor=7)
    code = """
        import sys, jax, jax_ops as jo, numpy as np
        print(jo.export(jax.jit(jo.load(sys.argv[1]).named_scale))(np.float32(1)).serialize().hex())
    """
    stored, marker = bytearray.fromhex(run_python(code, source)), tmp_path / "marker.cc"
    subprocess.run([sys.executable, "-I", digests.__file__, marker, source, "--"], check=True)
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{jo.include_dir()}", source]
    subprocess.run([*command, "-o", tmp_path / "libscale.so"], check=True)
    jo.load(tmp_path / "libscale.so")
    with refused("is not known to compute"):
        run(stored)
    subprocess.run([*command, marker, "-o", tmp_path / "libother.so"], check=True)
    jo.load(tmp_path / "libother.so")
    assert run(stored) == 7


def test_a_finder_may_load_what_a_program_wants(monkeypatch):
    def define():
        return jo.op("found(x: float32) -> float32")(lambda x: x + 1)

    stored = jo.export(jax.jit(define()))(np.float32(1)).serialize()
    # As if it came from another process.
    origin = next(
        iter(
            registry._loaded.pop(
                ("found(x: float32) -> float32", "; scratch rank; scratch mapped", "cpu")
            )
        )
    )
    stored = stored.replace(origin.hash.encode(), b"0" * len(origin.hash))
    seen = []
    finders = [lambda wanted: (seen.append(wanted), define()), *registry.FINDERS]
    monkeypatch.setattr(registry, "FINDERS", finders)
    assert run(stored) == 2
    assert [(w.library, w.op, w.platform) for w in seen] == [(origin.library, "found", "cpu")]


@pytest.mark.parametrize(
    ("flags", "is_same"),
    [
        (
            ["-O3", "-march=native", "-g", "-Wall", "-fno-math-errno", "-DNDEBUG", "-I", "/none"],
            True,
        ),
        (["-Wl,-rpath,/none", "-Wl,--as-needed,-soname,libscale.so"], True),
        (["-Wl,--no-as-needed,-lblas"], False),
        (["-DFAST"], False),
        (["-D", "FAST=2"], False),
        (["-Wp,-DFAST"], False),
        (["-funsigned-char"], False),
        (["-lblas"], False),
    ],
)
def test_which_flags_change_a_digest(tmp_path, flags, is_same):
    sources = [project(tmp_path / "a")]
    assert (digests.source_digest(sources, flags) == digests.source_digest(sources, [])) == is_same


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("#include <other.h>", ["-I."]),
        ("#ifdef NEVER\n  # include <other.h>\n#endif", ["-isystem", "."]),
        ('#define NAME "../other.h"\n#include NAME', []),
        ("#include NAME", ['-DNAME="other.h"', "-I."]),
        ("", ["-include", "other.h"]),
        ("", ["@other.h"]),
    ],
)
def test_a_digest_follows_every_file_that_is_read(tmp_path, monkeypatch, text, flags):
    monkeypatch.chdir(tmp_path)
    sources, found = [project(tmp_path / "a", source=text)], set()
    for contents in ('#include "other.h"', "int a;"):
        (tmp_path / "other.h").write_text(contents)
        found.add(digests.source_digest(sources, flags))
    assert len(found) == 2


@pytest.mark.parametrize(
    "flags", [["libk.a"], ["-L.", "-lk"], ["-L.", "-l:libk.a"], ["-Wl,--whole-archive,libk.a"]]
)
def test_a_digest_follows_a_linked_file_however_it_is_named(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    sources, found = [project(tmp_path / "a")], set()
    for contents in ("one", "another"):
        (tmp_path / "libk.a").write_text(contents)
        found.add(digests.source_digest(sources, flags))
    assert len(found) == 2


def test_a_digest_knows_which_header_hides_another(tmp_path):
    sources = [project(tmp_path / "source", source="#include <k.h>")]
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "k.h").write_text(f"int {name};")

    def digest(*folders):
        return digests.source_digest(sources, [f"-I{tmp_path / name}" for name in folders])

    assert digest("a", "b") != digest("b", "a")
    assert digest("a", "b") == digest("none", "a", "a", "b")


def test_a_computed_include_has_no_digest(tmp_path):
    assert digests.source_digest([project(tmp_path / "a", source="#include OF(x)")], []) is None


def meaning(text, **names):
    exec(textwrap.dedent(text), scope := {"np": np, "ctypes": ctypes, "partial": partial, **names})
    return set(identity.origin("", scope["f"], False).meaning)


def test_a_package_in_any_folder_counts_by_name_if_pip_put_it_there(tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/RECORD").write_text("theirs.py,sha256=0,5\n")
    monkeypatch.syspath_prepend(tmp_path)

    def named(name, k):
        module = type(np)(name)
        module.__file__, module.K = str(tmp_path / f"{name}.py"), k
        monkeypatch.setitem(sys.modules, name, module)
        return meaning("f = lambda x: m.K", m=module)

    assert named("theirs", 1) == named("theirs", 2)
    assert named("mine", 1).isdisjoint(named("mine", 2))


def test_a_function_that_reaches_a_whole_library_serves_only_its_process():
    text = "g = [lambda: 0 for _ in range(%d)]; f = lambda x: g"
    assert meaning(text % 100) == meaning(text % 100)
    assert meaning(text % 2001).isdisjoint(meaning(text % 2001))


@pytest.mark.parametrize(
    "text",
    [
        "f = lambda x: x * %d",
        "f = lambda x, k=%d: x * k",
        "f = partial(np.multiply, %d)",
        "f = lambda x: g(x)\ndef g(x): return f(x) * %d",
        "big = np.zeros(5000); big[-1] = %d; f = lambda x: x * big",
        "class A:\n  def __call__(self, x): return x * self.k\nf = A(); f.k = %d",
        "class A:\n  @staticmethod\n  def g(x): return x * %d\nf = lambda x: A.g(x)",
        "m = type(np)('mine'); m.K = {'a', %d}; f = lambda x: m.K",
        "m = type(np)('mine'); m.K = %d; f = lambda x, config=m: config.K",
        "m = type(np)('mine'); m.K = %d; f = lambda x, *, config=m: config.K",
        "m = type(np)('mine'); m.K = %d; f = lambda x: getattr(m, 'K')",
        "u = np.frompyfunc(lambda x: x * %d, 1, 1); f = lambda x: u(x)",
        "f = lambda x: x * f.k; f.k = %d",
        "c = ctypes.CDLL(None); r = np.random.default_rng(%d); f = lambda x: c.abs(r.random())",
    ],
)
def test_a_python_op_is_named_by_all_that_it_reads(text):
    assert meaning(text % 2, unread=1) == meaning(text % 2, unread=2)
    assert meaning(text % 2).isdisjoint(meaning(text % 3))


@pytest.mark.parametrize("lookup", ["globals()[name]", "eval(name)"])
def test_a_function_that_computes_the_names_it_reads_is_like_no_other(lookup):
    text = f"f = lambda x: x * {lookup}"
    assert meaning(text, name="K", K=2).isdisjoint(meaning(text, name="K", K=3))


def test_naming_follows_a_late_import_and_leaves_iterators_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found, items = [], iter([1, 2])
    for factor in (2, 3):
        (tmp_path / "late.py").write_text(f"K = {factor}")
        found.append(meaning("def f(x):\n  import late\n  return late.K, items", items=items))
    assert found[0].isdisjoint(found[1]) and list(items) == [1, 2]


def test_a_function_in_a_file_is_named_by_its_text_too(tmp_path):
    def of_file(name, text, on_disk=None):
        (tmp_path / name).write_text(on_disk or text)
        exec(compile(text, str(tmp_path / name), "exec", dont_inherit=True), scope := {})
        return identity.origin("", scope["f"], False).meaning

    text = "def f(x):\n    return x * 2\n"
    first = of_file("a.py", text)
    assert len(first) == 2 and first == of_file("b.py", "# A note.\ndef f(x): return x*2")
    assert set(first).isdisjoint(of_file("stale.py", text.replace("2", "3"), on_disk=text))
