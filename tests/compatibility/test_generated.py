"""What jo.kernel wrote for `jax-ops build` must go on compiling, and serving its stored program.

Neither generated1 file may ever change.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
from support import assert_close, normal

import jax_ops as jo

HERE = Path(__file__).parent


def test_a_kept_source_serves_the_program_that_was_exported_with_it(tmp_path):
    jo.load(shutil.copy(HERE / "generated1.cc.txt", tmp_path / "kernels.cc"))
    program = jax.export.deserialize(bytearray((HERE / "generated1.jaxexport").read_bytes()))
    x, rows = 1 + abs(normal(9, 3)), normal(5, 1000)
    # It doubles each item until its first element reaches 100, and normalises each row.
    steps = np.ceil(np.log2(100 / x[:, :1]))
    value, slope = (x * 2**steps).sum(), (x * steps * 2 ** (steps - 1)).sum()
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert_close(program.call(np.float32(2), x, rows), (value, slope, units))
