"""The cost of a call and of a build

Calls take 8 float32 elements. The peer of a jitted call, and of a build, is a minimal handler on
XLA's own ffi.h (benchmarks/minimal_handler.cc, at -O2). A cold load has an empty cache, and builds
swish for four dtypes with its derivative.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

import jax_ops as jo
from benchmarks.harness import OURS, Row, jitted, race

ROOT = Path(__file__).parents[2]


def run() -> Iterator[Row]:
    source = ROOT / "examples" / "swish.cc"
    with tempfile.TemporaryDirectory() as folder:
        handler = Path(folder, "handler.so")

        def build_handler() -> None:
            flags = ["-std=c++17", "-O2", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"]
            command = ["c++", *flags, ROOT / "benchmarks" / "minimal_handler.cc", "-o", handler]
            subprocess.run(command, check=True)

        def load_cold() -> None:
            settings = {"JAX_OPS_CACHE_DIR": tempfile.mkdtemp(dir=folder), "JAX_OPS_CUDA": "0"}
            with mock.patch.dict(os.environ, settings):
                jo.load(source)

        yield Row(
            "cold load of swish", race({OURS: load_cold, "ffi.h": build_handler}, turns=3), 1.0
        )
        jax.ffi.register_ffi_target("minimal", jax.ffi.pycapsule(ctypes.CDLL(handler).relu))

    swish, x = jo.load(source).swish, jnp.ones(8)
    raw = jax.ffi.ffi_call("minimal", jax.ShapeDtypeStruct(x.shape, x.dtype))
    contenders = {OURS: jitted(swish, x), "ffi_call": jitted(raw, x)}
    yield Row("jitted call", race(contenders, turns=21), 0.83)
    for work, attrs in (("eager call", {}), ("eager call with an attribute", {"beta": 2.0})):
        contenders = {
            OURS: lambda attrs=attrs: swish(x, **attrs).block_until_ready(),
            "jnp.add": lambda: jnp.add(x, x).block_until_ready(),
        }
        yield Row(work, race(contenders, turns=21), 1 / 2)
