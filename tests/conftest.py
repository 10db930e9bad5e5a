import os
from pathlib import Path

# Set in the environment, so that the processes that tests start have it too.
os.environ.setdefault("JAX_OPS_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Tests of CUDA kernels name their device.
jax.config.update("jax_default_device", "cpu")
# A GPU's default would round the references of float32 tests to TF32.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=40, help="of loading and compiling, for leaks")
