"""An `.autodiff()` library of release 0.1.0, with C ABI 2, keeps its derivatives and its guard.

The archive has Newton's square root of a sum, from the guess 1: its source, the library that
`jax-ops build` made of it, and exported programs of both modes. It may not change.
"""

import os
import platform
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from support import assert_close, run_python

import jax_ops as jo

needs_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the library is for those"
)


@pytest.mark.parametrize("file", [pytest.param("libsolver.so", marks=needs_x86_linux), "solver.cc"])
@pytest.mark.slow
def test_new_and_stored_programs_are_right_or_refused(file, tmp_path):
    with tarfile.open(Path(__file__).with_name("autodiff2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    # In one process, either build would serve the stored programs of both cases.
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['check'](sys.argv[2])"
    run_python(code, __file__, tmp_path / file, PYTHONPATH=os.pathsep.join(sys.path))


def check(path):
    root = jo.load(path).stored_root
    a = np.float32([[1, 2, 3, 2, 1], [1, 1, 1, 0.5, 0.5], [4, 3, 2, 3, 4]])
    guessed = np.float32([a[0], [0.25, 0.25, 0.25, 0.125, 0.125], a[2]])
    roots = np.sqrt(a.sum(1))
    for name, new, due in [
        ("jvp", lambda a: jax.jvp(root, (a,), (a,))[1], roots / 2),
        ("grad", jax.grad(lambda a: root(a).sum()), np.outer(0.5 / roots, np.ones(5))),
    ]:
        stored = jax.export.deserialize(Path(path).with_name(f"{name}.jaxexport").read_bytes())
        for derivative in new, stored.call:
            assert_close(derivative(a), due, 1e-3)
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="is wrong here"):
                np.asarray(derivative(guessed))
