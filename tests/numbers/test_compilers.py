"""Optimised builds are free of warnings and agree with the plain one. Nothing runs on a GPU."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from .conftest import Harness, compile_harness


@pytest.mark.parametrize(
    "command",
    [
        ["clang++", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC"],
        ["nvcc", "-O2", "-x", "cu", "-shared", "-Xcompiler", "-fPIC"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.slow
def test_compiler(harness, tmp_path, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on PATH")
    built = Harness(compile_harness(tmp_path, command, only={"masks", "quotient"}))
    args = np.random.default_rng(0).normal(size=(3, 16))
    for name in ["masks", "quotient"]:
        assert_allclose(built.real(name, "vec", *args), harness.real(name, "vec", *args))
    assert built.text("long_loop") == harness.text("long_loop")
