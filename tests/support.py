"""What tests of every layer share."""

import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import _build
from jax_ops._base import _jax

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

needs_nvcc = pytest.mark.skipif(not _build.find_nvcc(), reason="nvcc is not installed")
needs_gpu = pytest.mark.skipif(not _jax.has_cuda_device(), reason="JAX has no CUDA device")


def inline(body, **options):
    """A library from the text that follows the include."""
    return jo.load_inline("#include <jax_ops/op.h>\n" + body, **options)


@functools.cache
def example(name):
    """Imports examples/<name>.py."""
    spec = importlib.util.spec_from_file_location(f"example_{name}", EXAMPLES / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(code, *args, timeout=300, **env):
    """Runs code in a new process, which must succeed, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env={**os.environ, **env}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tol=1e-5):
    """Equal pytrees and shapes, and values within `tol`, absolute and relative."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert [np.shape(x) for x in actual] == [np.shape(x) for x in expected]
    for a, b in zip(actual, expected):
        wide = np.complex128 if np.iscomplexobj(a) or np.iscomplexobj(b) else np.float64
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(b, wide), rtol=tol, atol=tol)


def lowered(function, *args, platform="cpu"):
    """The StableHLO text for a platform, which need not be present."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernels(name):
    """Fresh ops of tests/kernels/<name>.cc, so that a test may add rules to them."""
    return jo.load(ROOT / "tests" / "kernels" / f"{name}.cc")
