"""Kernels in other processes: from the cache, in exported programs, and with no compiler."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from support import run_python

import jax_ops as jo

pytestmark = pytest.mark.slow

MODEL = """
import sys, jax, numpy as np, jax_ops as jo

def decay(rate, ys):
    return jax.lax.scan(lambda x, y: (rate * x + y, None), 0.0, ys)[0] * SCALE

def batched(f):
    return jax.jit(jax.value_and_grad(lambda r, ys: jax.vmap(f, (None, 0))(r, ys).sum()))

def run(function, items):
    args = np.float32(0.5), np.arange(items * 30, dtype="f").reshape(items, 30)
    np.testing.assert_allclose(function(*args), batched(decay)(*args), rtol=1e-5)

SCALE = 3
step = batched(jo.kernel(decay, strict=True))
"""
STORED = "stored = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read())).call\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has an exported program, the cache that its export filled, and the kernels as a library."""
    folder = tmp_path_factory.mktemp("stored")
    export = """
types = np.float32(0), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 30"), "float32")
open(sys.argv[1], "wb").write(jo.export(step)(*types).serialize())
"""
    run_python(MODEL + export, folder / "program", JAX_OPS_CACHE_DIR=str(folder / "cache"))
    (folder / "model.py").write_text(MODEL + "if __name__ == '__main__':\n    run(step, 9)\n")
    command = [sys.executable, "-m", "jax_ops", "build", "model.py", "-o", "libdecay.so"]
    listed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert [line.rsplit("_", 1)[0] for line in listed.splitlines()] == ["decay", "decay_vjp"]
    return folder


def test_a_second_process_builds_nothing(folder):
    libraries = set((folder / "cache").rglob("*.so"))
    code = MODEL + STORED + "run(stored, 5); run(stored, 40); run(step, 70_000)"
    run_python(code, folder / "program", JAX_OPS_CACHE_DIR=str(folder / "cache"))
    assert len(libraries) == 2
    assert set((folder / "cache").rglob("*.so")) == libraries


def test_a_built_library_serves_a_machine_with_no_compiler(folder, tmp_path):
    code = f"""{MODEL}{STORED}
jo.load(sys.argv[2])
run(stored, 5); run(step, 9); run(step, 500)
SCALE = 4
try:
    run(batched(jo.kernel(decay, strict=True)), 9)
except jo.BuildError as error:
    print(error)
"""
    env = {"CXX": "no-such-compiler", "JAX_OPS_CACHE_DIR": str(tmp_path)}
    assert "no-such-compiler" in run_python(code, folder / "program", folder / "libdecay.so", **env)


def test_a_program_never_runs_another_kernel_of_its_name(folder):
    def decay(rate, ys):
        return jax.lax.scan(lambda x, y: (rate * x - y, None), 0.0, ys)[0] * 3

    args = np.float32(0.5), np.ones((9, 30), "f")
    jax.value_and_grad(lambda *a: jax.vmap(jo.kernel(decay), (None, 0))(*a).sum())(*args)
    stored = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
    due = 9 * 3 * (2 - 0.5**29)
    np.testing.assert_allclose(stored.call(*args)[0], due, rtol=1e-5)


def test_a_wheel_carries_kernels(folder, tmp_path):
    def call(*words, cwd):
        subprocess.run([sys.executable, "-m", *map(str, words)], cwd=cwd, check=True)

    call("jax_ops", "new", "mine", cwd=tmp_path)
    project = tmp_path / "mine"
    call("jax_ops", "build", folder / "model.py", "-o", "kernels.cc", cwd=project)
    lists = project / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("SOURCES ops.cc", "SOURCES ops.cc kernels.cc", 1))
    options = ["--no-deps", "--no-build-isolation", "-Ccmake.define.JAX_OPS_CUDA=OFF"]
    options.append(f"-Ccmake.define.jax_ops_DIR={jo.cmake_dir()}")
    call("pip", "install", *options, "--target", tmp_path / "site", ".", cwd=project)
    code = f"{MODEL}\nsys.path.insert(0, sys.argv[1])\nimport mine\nrun(step, 9)"
    for isa in ("baseline", "avx2"):
        env = {"CXX": "no-such-compiler", "JAX_OPS_CACHE_DIR": str(tmp_path / "cache")}
        run_python(code, tmp_path / "site", JAX_OPS_ISA=isa, **env)
