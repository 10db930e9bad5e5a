"""Names, paths and attribute strings stay data on their way through compilers and programs."""

import jax
import numpy as np
import pytest

import jax_ops as jo

# It would end a C++ string, a comment and a line, and has words for a shell, CMake and MLIR.
TEXT = "\"); */\n#error \\ ??/ $(touch x) `touch x` ${x}; %s {} \\22 é\u2028\0'"
SOURCE = """\ufeff#include <jax_ops/op.h>
#ifdef __FAST_MATH__
#error "NaN and subnormals would not survive"
#endif
void add(jo::Mut<float> total, jo::In<float, 1> x) {
  for (float value : x) *total += value;
}
JO_LIBRARY(m) {
  m.op(R"(add(total: mut T,
              x: T[n]))").each(add);
}
"""


def test_a_windows_file_with_an_awkward_name_loads_runs_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '-o it\'s "é" $(touch x) `touch x`;@\\n'
    (tmp_path / f"{name}.cc").write_bytes(SOURCE.replace("\n", "\r\n").encode())
    add, args = jo.load(f"{name}.cc").add, (np.float32(10), np.float32([1, 2, 3]))
    stored = jo.export(jax.jit(add))(*args).serialize()
    assert add.schema == "add(total: mut T, x: T[n]) -> ()"
    assert add(*args) == jax.export.deserialize(stored).call(*args) == 16
    assert [path.stem for path in tmp_path.iterdir()] == [name]


def test_a_string_arrives_as_it_is_whether_default_or_given():
    op = jo.elementwise(
        f"checksum(x: int32, *, text: str = {TEXT!r}) -> int32",
        "for (unsigned char c : text) x = (x * 31 + int(c)) % 65521; return x;",
    )
    for text, given in ((TEXT, {}), (TEXT[::-1], {"text": TEXT[::-1]})):
        due = 0
        for byte in text.encode():
            due = (due * 31 + byte) % 65521
        assert op(0, **given) == due


@pytest.mark.parametrize("name", ["a b", "a;b", "$(a)", "../a", 'a"', "é", "a\0"])
def test_a_name_is_an_ascii_identifier(name):
    for schema in (f"{name}(x: T) -> T", f"f({name}: T) -> T", f"f(x: T[{name}]) -> T"):
        with pytest.raises(jo.SchemaError):
            jo.elementwise(schema, "return 1;")
