import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from support import EXAMPLES, inline

import jax_ops as jo

ADD = """
#include <jax_ops/op.h>
struct Add {
  static float amount() { static float value = %s; return value; }
  void operator()(jo::In<float> x, jo::Out<float> y) const { *y = *x + amount(); }
};
JO_LIBRARY(m) { m.op("add(x: T) -> T").each(Add{}).doc("Adds a number."); }
"""


def compile_plainly(folder, name, text, *flags):
    source, library = folder / f"{name}.cc", folder / f"lib{name}.so"
    source.write_text(text)
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{jo.include_dir()}", *flags]
    subprocess.run([*command, source, "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def prebuilt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prebuilt")
    return [
        compile_plainly(folder, f"add{k}", ADD % k, "-fvisibility=hidden" * (k - 1) or "-O0")
        for k in (1, 2)
    ]


def test_an_edit_runs_in_new_ops_while_compiled_functions_keep_the_old_code(tmp_path):
    source, header = tmp_path / "add.cc", tmp_path / "amount.h"
    source.write_text('#include "amount.h"' + ADD % "AMOUNT")
    header.write_text("#define AMOUNT 1\n")
    old = jo.load(source).add
    compiled = jax.jit(old).lower(0.0).compile()
    header.write_text("#define AMOUNT 2\n")
    new = jo.load(source).add
    assert (new(0.0), compiled(0.0), old(jnp.zeros(1))) == (2, 1, 1)


def test_two_libraries_may_share_the_names_of_an_op_and_a_class(prebuilt):
    one, two = (jo.load(path).add for path in prebuilt)
    assert jax.jit(lambda x: (one(x), two(x)))(0.0) == (1, 2)


def test_a_prebuilt_library_may_be_overwritten_while_in_use(prebuilt, tmp_path):
    path, ops = tmp_path / "libmine.so", []
    for k, version in enumerate(prebuilt):
        path.write_bytes(version.read_bytes() + b"%d" % k)
        ops.append(jo.load(path).add)
    assert [op(0.0) for op in ops] == [1, 2]


def test_a_changed_library_is_never_served_by_its_old_code(prebuilt, tmp_path):
    path = tmp_path / "libmine.so"
    path.write_bytes(prebuilt[0].read_bytes() + b"$ORIGIN")  # So it is opened where it lies.
    jo.load(path)
    with path.open("ab") as file:
        file.write(b"changed")
    with pytest.raises(jo.LoadError, match=r"has changed.*another name"):
        jo.load(path)


def patched(library, offset, replacement):
    contents = bytearray(library.read_bytes())
    at = contents.index(b"\x89jax_ops library") + offset
    contents[at : at + len(replacement)] = replacement
    return bytes(contents)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: b"", "is not a jax_ops library"),
        (lambda path: b"\x7fELF and no more", "is not a jax_ops library"),
        (lambda path: path.read_bytes()[:-100], "is cut short"),
        (lambda path: patched(path, 20, b"\x63"), "has ABI version 99, but .* up to version 3"),
        (lambda path: patched(path, 24, b" avx9000\0"), "needs avx9000, which this CPU lacks"),
        (lambda path: b"text" + path.read_bytes(), "cannot load"),
    ],
)
def test_a_library_that_cannot_run_is_refused(prebuilt, tmp_path, damage, message):
    (tmp_path / "libbad.so").write_bytes(damage(prebuilt[0]))
    with pytest.raises(jo.LoadError, match=message):
        jo.load(tmp_path / "libbad.so")


def test_a_foreign_library_is_refused_before_any_of_it_runs(tmp_path):
    text = "#include <stdlib.h>\nstatic int x = (abort(), 0);"
    with pytest.raises(jo.LoadError, match="is not a jax_ops library"):
        jo.load(compile_plainly(tmp_path, "foreign", text))


def test_an_undefined_function_is_named_readably(tmp_path):
    with pytest.raises(jo.LoadError, match=r"undefined symbol: helper\(int\)"):
        jo.load(compile_plainly(tmp_path, "undefined", "float helper(int);" + ADD % "helper(1)"))


def test_a_compile_error_has_the_compilers_words_and_the_users_line():
    with pytest.raises(jo.BuildError, match=r":2:\d+: error: .*oops"):
        jo.load_inline("\nint x = oops;")


def test_a_missing_compiler_or_file_is_named(monkeypatch, tmp_path):
    for name in ("nothing.cc", "libnothing.so"):
        with pytest.raises(FileNotFoundError, match=name):
            jo.load(tmp_path / name)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(jo.BuildError, match="no-such-compiler"):
        jo.load(EXAMPLES / "swish.cc")


def test_cuda_sources_are_left_out_where_cuda_is_off(monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA", "0")
    assert jo.load([EXAMPLES / "relu.cc", EXAMPLES / "relu.cu"]).relu.platforms == ("cpu",)


def test_a_library_gives_its_ops_by_name_and_in_order():
    library = jo.load(str(EXAMPLES / "relu.cc"))
    assert [op.name for op in library] == ["relu", "relu_grad", "relu_grad_grad"]
    assert library["relu"] is library.relu
    with pytest.raises(AttributeError, match="has no op 'rule', only relu, relu_grad"):
        library.rule  # noqa: B018


# The schema and more are read when the library opens, so one build serves every case.
CONFIGURED = """
#include <stdlib.h>
void kernel(jo::In<float, 1>, int, jo::Out<float, 1>) {}
JO_LIBRARY(m) {
  const std::string extra = getenv("EXTRA");
  auto op = m.op(getenv("SCHEMA"));
  if (extra == "throw") throw std::runtime_error("no licence");
  if (extra == "body") op.elementwise<float>([](auto x) { return x; }, jo::no_autodiff);
  if (extra != "body" && extra != "none") op.each(kernel);
  if (extra == "vjp") op.vjp("g");
  if (extra == "rule") op.vjp("g"), m.op("g(z: T[n], *, k: int) -> T[n]").each(kernel);
  if (extra == "twice") m.op("f(y: T[n], *, k: int) -> T[n]");
  if (extra == "parallel") op.parallel("n");
  if (extra == "scratch") op.scratch("n");
}
"""
GOOD = "f(x: T[n], *, k: int) -> T[n]"


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    text = "#include <jax_ops/op.h>" + CONFIGURED
    return compile_plainly(tmp_path_factory.mktemp("configured"), "configured", text)


@pytest.mark.parametrize(
    ("schema", "extra", "message"),
    [
        ("f(x T)", "", "expected ':'"),
        ("f(x: T[n], y: T, *, k: int) -> T[n]", "", "has 1 array arguments, but the schema has 2"),
        ("f(x: T[n], k: int32) -> T[n]", "", "a scalar array is a view of rank 0"),
        ("f(x: T[n]) -> T[n]", "", "has 1 attributes, but the schema has 0"),
        ("f(x: T[n, n], *, k: int) -> T[n]", "", "must take x, which is T[n, n], as jo::In<T, 2>"),
        ("f(x: T[n] | None, *, k: int) -> T[n]", "", "as jo::Optional<jo::In<T, 1>>"),
        ("f(x: T[n], *, k: int) -> like x", "", "as jo::Acc<T, 1>"),
        ("f(x: T[n], *, k: int) -> int32[n]", "", "takes out as float32, but the schema makes it"),
        ("f(x: T[n], *, k: float) -> T[n]", "", "takes k as int, but the schema makes it float"),
        ("f(x: T[n]) -> T[n]", "body", "takes plain numbers, but x is T[n]"),
        ("f(x: int32) -> int32", "body", "compute in int32, which its .elementwise<...> does not"),
        ("f", "", "no m.op of the library"),
        (GOOD, "none", "it has no kernel"),
        (GOOD, "vjp", "its .vjp rule g is none of the library's ops"),
        (GOOD, "rule", "takes z, which is none of out, x, dout"),
        (GOOD, "twice", "also declares it as"),
        (GOOD, "scratch", "takes 0 jo::Scratch, but .scratch sizes 1"),
        ("f(x: T[n], *, k: int) -> T[2]", "parallel", "out lacks it"),
        (GOOD, "throw", "its JO_LIBRARY block threw: no licence"),
    ],
)
def test_a_declaration_that_disagrees_is_refused_at_load(
    configured, tmp_path, monkeypatch, schema, extra, message
):
    monkeypatch.setenv("SCHEMA", schema)
    monkeypatch.setenv("EXTRA", extra)
    copy = shutil.copy(configured, tmp_path)
    with open(copy, "a") as file:
        file.write(schema + extra)
    with pytest.raises(
        jo.LoadError if extra == "throw" else jo.SchemaError, match=re.escape(message)
    ):
        jo.load(copy)


def test_a_branch_on_a_vector_is_told_to_use_select():
    with pytest.raises(jo.BuildError, match="jo::select"):
        inline("""JO_LIBRARY(m) {
          m.op("f(x: T) -> T").elementwise([](auto x) { return x > 0 ? x : -x; });
        }""")


def test_the_call_has_the_ops_name_which_profiles_show(prebuilt):
    text = jax.jit(jo.load(prebuilt[0]).add).lower(1.0).compile().as_text()
    assert re.search(r"%jo_add[.\d]* = \S+ custom-call", text)


def test_help_shows_the_schema_and_the_doc(prebuilt):
    assert jo.load(prebuilt[0]).add.__doc__ == "add(x: T) -> T\n\nAdds a number."
