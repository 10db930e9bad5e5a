import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ops._core.recorded.evaluation import evaluate

from . import bodies

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "xla_ffi" / "include"
TABLES = [
    ("REAL", "double", bodies.REAL),
    ("REAL", "float", bodies.REAL_FLOAT32),
    ("COMPLEX", "double", bodies.COMPLEX),
]
# A multiple of every Vec's size. One shape throughout also spares JAX most of its compiling.
WIDTH = 16


def compile_harness(folder, command, only=None):
    """Compiles harness.cc, with all bodies or only the named ones, and allows no warning."""
    lines = [
        f"BODY({kind.lower()}_{name}, {body}) {kind}({kind.lower()}_{name}, {scalar})"
        for kind, scalar, table in TABLES
        for name, (body, _) in table.items()
        if only is None or name in only
    ]
    (folder / "bodies.inc").write_text("\n".join(lines) + "\n")
    flags = ["-std=c++17", f"-I{INCLUDE}", f"-I{folder}", "-o", folder / "harness.so"]
    done = subprocess.run([*command, *flags, HERE / "harness.cc"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return folder / "harness.so"


class Harness:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))

    def text(self, name):
        texts = []
        self.library[f"{name}_text"](ctypes.CFUNCTYPE(None, ctypes.c_char_p)(texts.append))
        return texts[0].decode()

    def function(self, name, **options):
        text = self.text(name)
        return lambda *inputs: evaluate(text, inputs, **options)[0]

    def real(self, name, form, x, y=1.0, z=1.0, dtype=np.float64):
        """Four rows: the value, and the partials by x, y and z."""
        args, out = _rows(x, y, z, dtype), np.empty((4, WIDTH), dtype)
        if form == "sym":
            value, pull = jax.vjp(self.function(f"real_{name}"), *args)
            out[:] = value, *pull(np.ones_like(value))
        else:
            self.library[f"real_{name}_{form}"](args.ctypes, out.ctypes, WIDTH)
        return out[:, : np.size(x)]

    def complex(self, name, form, x, y=1.0, z=1.0):
        args, out = _rows(x, y, z, complex), np.empty(WIDTH, complex)
        if form == "sym":
            out[:] = self.function(f"complex_{name}")(*args)
        else:
            self.library[f"complex_{name}_{form}"](args.ctypes, out.ctypes, WIDTH)
        return out[: np.size(x)]


def _rows(x, y, z, dtype):
    return np.array([np.resize(row, WIDTH) for row in (x, y, z)], dtype)


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    # Forced inlining would make this build several times slower. test_compilers.py keeps it on.
    command = ["c++", "-Dalways_inline=unused", "-Wall", "-Wextra", "-shared", "-fPIC"]
    return Harness(compile_harness(tmp_path_factory.mktemp("numbers"), command))


@pytest.fixture(autouse=True)
def float64(x64):
    pass
