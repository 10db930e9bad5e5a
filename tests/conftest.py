import os
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

# Set in the environment, so that the processes that tests start have them too.
os.environ.setdefault("JAX_OPS_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
# The tests compile thousands of tiny programs, and optimising those would take most of their time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_OPS_VERIFY", "1")
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# The first platform is the default. Tests of CUDA kernels name their device.
if shutil.which("nvidia-smi") and any(find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
    os.environ.setdefault("JAX_PLATFORMS", "cpu,cuda")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# A GPU's default would round the references of float32 tests to TF32.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=40, help="of loading and compiling, for leaks")
    parser.addoption("--minutes", type=float, default=0, help="of drawing random programs")
    parser.addoption("--without-nnx", action="store_true", help="skip whatever uses flax.nnx")


# `make test` leaves these to `make test-slow`, to stay under ten minutes on two cores.
EXTENDED = ("build/", "compatibility/", "compiler/test_cuda", "cuda/", "examples/", "math/")
EXTENDED += ("ffi/", "loading/", "numbers/", "opcheck/", "python_ops/", "runtime/", "shipping/")
EXTENDED += ("compiler/test_linear_algebra", "test_docs")


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(EXTENDED):
        item.add_marker("extended")


class SkipsItsUser:
    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks into every name of a test module.
            raise AttributeError(name)
        pytest.skip("needs flax.nnx", allow_module_level=True)


def pytest_configure(config):
    # flax.nnx tends not to import under a JAX that is newer than it.
    if config.getoption("without_nnx"):
        import flax

        flax.nnx = SkipsItsUser()
