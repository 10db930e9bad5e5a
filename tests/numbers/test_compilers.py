"""A body on every number type compiles without warnings. Nothing here runs on a GPU."""

import ctypes
import shutil

import pytest

from .conftest import compile_harness


@pytest.mark.parametrize(
    "command",
    [
        ["clang++", "-Wall", "-Wextra", "-shared", "-fPIC"],
        ["nvcc", "-x", "cu", "-shared", "-Xcompiler", "-fPIC"],
    ],
    ids=lambda command: command[0],
)
def test_compiles(tmp_path, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on PATH")
    library = compile_harness(tmp_path, command, only={"masks", "quotient", "swish"})
    assert ctypes.CDLL(str(library)).real_swish_text
