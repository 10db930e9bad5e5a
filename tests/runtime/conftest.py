import pytest
from simulator import on_gpu, simulated

from jax_ops._build import nvrtc
from jax_ops._frontends.strings import body


@pytest.fixture(scope="session")
def found_nvrtc():
    return nvrtc.find_nvrtc() or pytest.skip("NVRTC is not installed")


@pytest.fixture
def compiles(found_nvrtc, monkeypatch):
    """Ops get their NVRTC kernels, and no others, as on a GPU machine with no compiler."""
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    monkeypatch.delenv("JAX_OPS_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(body, "_has_host_compiler", lambda: False)


@pytest.fixture
def cuda(compiles):
    with on_gpu():
        yield


@pytest.fixture
def simulator(compiles):
    with simulated() as device:
        yield device
