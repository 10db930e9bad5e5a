import ctypes
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ops._expression import evaluate

from . import bodies

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "xla_ffi" / "include"
TABLES = [
    ("REAL", "double", bodies.REAL),
    ("REAL", "float", bodies.REAL_FLOAT32),
    ("COMPLEX", "double", bodies.COMPLEX),
]
WIDEST_VEC = 16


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
        args = np.array(np.broadcast_arrays(np.atleast_1d(x), y, z), dtype)
        if form == "sym":
            value, pull = jax.vjp(self.function(f"real_{name}"), *args)
            return np.array([value, *pull(np.ones_like(value))])
        return self._call(f"real_{name}_{form}", args, rows=4)

    def complex(self, name, form, x, y=1.0, z=1.0):
        args = np.array(np.broadcast_arrays(np.atleast_1d(x), y, z), np.complex128)
        if form == "sym":
            return np.asarray(self.function(f"complex_{name}")(*args))
        return self._call(f"complex_{name}_{form}", args, rows=1)[0]

    def _call(self, symbol, args, rows):
        n = args.shape[1]
        args = np.pad(args, [(0, 0), (0, -n % WIDEST_VEC)])
        out = np.empty((rows, args.shape[1]), args.dtype)
        self.library[symbol](args.ctypes, out.ctypes, args.shape[1])
        return out[:, :n]


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    command = ["c++", "-O0", "-Wall", "-Wextra", "-shared", "-fPIC"]
    return Harness(compile_harness(tmp_path_factory.mktemp("numbers"), command))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield
