"""What release 0.1.0 stored of jo.kernel opens by each route that its manual gave.

An archive has what one version of JAX made of kernels2.py: the exported programs, a pickle, the
source and the library from `jax-ops build`, and the sources in the build cache. None may change.
"""

import os
import pickle
import platform
import sys
import tarfile
from functools import partial
from pathlib import Path

import jax
import pytest
from support import assert_close, run_python

import jax_ops as jo

HERE = Path(__file__).parent
# JAX reads the programs of older versions, but may trace a function to other operations.
OWN = HERE / f"kernels2-jax{jax.__version__}.tar.xz"
ARCHIVE = OWN if OWN.exists() else HERE / "kernels2-jax0.10.2.tar.xz"

needs_the_same_jax = pytest.mark.skipif(not OWN.exists(), reason="no archive has this JAX")
needs_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the library is for those"
)


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def in_new_process(route, folder, **env):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['follow'](*sys.argv[2:])"
    env = {"JAX_OPS_CACHE_DIR": str(folder / "empty"), **env}
    run_python(
        code, __file__, route, folder, PYTHONPATH=os.pathsep.join([str(HERE), *sys.path]), **env
    )


def follow(route, folder):
    import kernels2

    folder, same = Path(folder), lambda function: function
    plain = kernels2.programs(same, same, same)
    strict = partial(jo.kernel, strict=True)
    compiled = kernels2.programs(strict, strict(kernels2.GATED), jo.optimize_for)
    if route == "pickle":
        decay, gated = pickle.loads((folder / "kernels.pickle").read_bytes())
        for kernel, function, name in (
            (jax.vmap(decay, (None, 0)), jax.vmap(kernels2.decay, (None, 0)), "gradient"),
            (gated, kernels2.gated, "schema"),
        ):
            assert_close(kernel(*plain[name][1]), function(*plain[name][1]), 1e-4)
        return
    if route.startswith(("libkernels.so", "kernels.cc")):
        jo.load(folder / route.split()[0])
    for name, (function, args) in plain.items():
        due = function(*args)
        if route.endswith("call"):
            assert_close(jax.jit(compiled[name][0])(*args), due, 1e-3)
        stored = jax.export.deserialize(bytearray((folder / f"{name}.jaxexport").read_bytes()))
        if route == "call" and name in ("loop", "inner_vmap"):
            # optimize_for now cuts a function into other kernels.
            with pytest.raises(jax.errors.JaxRuntimeError, match="jax-ops build"):
                jax.block_until_ready(stored.call(*args))
        else:
            assert_close(stored.call(*args), due, 1e-3)


@needs_x86_linux
@pytest.mark.slow
def test_its_library_serves_its_programs_with_no_compiler(folder):
    in_new_process("libkernels.so", folder, CXX="no-such-compiler")


@pytest.mark.slow
@needs_x86_linux
@needs_the_same_jax
def test_its_library_serves_the_python_functions_with_no_compiler(folder):
    in_new_process("libkernels.so and call", folder, CXX="no-such-compiler")


@pytest.mark.slow
def test_its_source_for_a_wheel_serves_its_programs(folder):
    in_new_process("kernels.cc", folder)


@pytest.mark.slow
def test_its_cached_sources_serve_its_programs(folder):
    in_new_process("cache", folder, JAX_OPS_CACHE_DIR=str(folder / "cache"))


@pytest.mark.slow
@needs_the_same_jax
def test_a_call_of_each_function_serves_its_program(folder):
    in_new_process("call", folder)


@pytest.mark.slow
def test_its_pickled_kernels_run(folder):
    in_new_process("pickle", folder)
