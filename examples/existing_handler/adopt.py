"""Gives the handler of a pybind11 module checks, batching and derivatives."""

import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pybind11

import jax_ops as jo


def build_smoothing() -> ModuleType:
    """Stands in for `import smoothing`, which a package's own build would make possible."""
    includes = pybind11.get_include(), sysconfig.get_path("include"), jax.ffi.include_dir()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "smoothing.so")
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
        command += [f"-isystem{path}" for path in includes]
        subprocess.run(
            [*command, Path(__file__).with_name("smoothing.cc"), "-o", built], check=True
        )
        spec = importlib.util.spec_from_file_location("smoothing", built)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


smooth = jo.from_ffi(
    "smooth(x: float32[n], *, decay: float = 0.9, reverse: bool = False) -> float32[n]",
    cpu=build_smoothing().handler(),
    attr_types={"decay": np.float32},
)


@smooth.def_transpose
def smooth_transpose(_: tuple, dy: jax.Array, *, decay: float, reverse: bool) -> jax.Array:
    # The op is a triangular Toeplitz matrix, whose transpose runs the other way.
    return smooth(dy, decay=decay, reverse=not reverse)


if __name__ == "__main__":
    print(jax.vmap(smooth, in_axes=1)(jnp.ones((4, 2))))
    print(jax.jacrev(smooth)(jnp.ones(4)))
