"""What users stored with an earlier release. The files beside this one never change."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EXAMPLES, assert_close, normal, run_python

import jax_ops as jo

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = tmp_path_factory.mktemp("abi1") / "libsquare.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "square.c", "-o", library], check=True)
    return library


def test_a_library_on_the_first_abi_runs(library):
    square = jo.load(library).square
    assert square(jnp.array([3.0, 4.0]), scale=2).tolist() == [18, 32]
    with pytest.raises(jax.errors.JaxRuntimeError, match="square: x is NaN"):
        square(jnp.nan).block_until_ready()


def program(square, x, w):
    """What format1.jaxexport holds, for x of shape (rows, 5)."""
    rms_norm, swish = (
        jo.load(EXAMPLES / "rms_norm.cc").rms_norm,
        jo.load(EXAMPLES / "swish.cc").swish,
    )
    dropout, key = jo.load(EXAMPLES / "noise.cc").dropout, jax.random.PRNGKey(1)
    slope = jax.grad(lambda w: swish(rms_norm(x, w), beta=2.0).sum())(w)
    return square(x, scale=0.5), slope, dropout(jnp.ones(16), key)


def test_a_program_of_the_first_format_runs_on_todays_builds(library):
    # That format names an op by its schema alone, and other tests load another swish.
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['run_first_format'](sys.argv[2])"
    run_python(code, __file__, library, PYTHONPATH=os.pathsep.join(sys.path))


def run_first_format(library):
    x, w = normal(3, 5), normal(5)
    program(jo.load(library).square, x, w)  # Loads the libraries.
    stored = jax.export.deserialize((HERE / "format1.jaxexport").read_bytes())
    squares, slope, kept = stored.call(x, w)
    plain = lambda w: (
        jax.nn.silu(2 * w * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) / 2
    ).sum()
    assert_close((squares, slope), (x * x / 2, jax.grad(plain)(w)))
    assert "".join(str(int(value)) for value in kept) == "2202202220002020"


def test_a_program_without_digests_runs_only_where_one_op_fits():
    def call(scale):

        stored = jax.export.deserialize((HERE / "python1.jaxexport").read_bytes())
        return jax.jit(lambda x: scale * stored.call(x))(1.0)

    def define(function):
        function.__qualname__ = "<lambda>"
        jo.op("stored_shift(x: T) -> T")(function)

    for _ in range(2):
        define(lambda x: x + 1)
    assert call(1) == 2
    define(lambda x: x - 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not say which of 3 loaded versions"):
        call(2)  # Another program, since JAX has cached the first.
