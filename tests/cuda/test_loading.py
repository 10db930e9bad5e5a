"""Code that a GPU cannot load costs a warning, and an error only where nothing can stand in."""

import contextlib
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from simulator import fresh_builtins, simulated
from sparse.cases import FAILED
from support import ROOT, assert_close, lowered, needs_gpu, needs_nvcc, normal, run_python

import jax_ops as jo
from jax_ops import _build
from jax_ops._build import nvrtc
from jax_ops._cli import main
from jax_ops._frontends.strings import body
from jax_ops._native import builtin

pytestmark = pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed")

OLD_DRIVER, OLD_GPU = dict(driver=(11, 8), arch=80), dict(driver=(99, 0), arch=61)
# No compiler knows this GPU, so it gets PTX, which is all that the simulator takes.
FUTURE = dict(driver=(99, 0), arch=990)
X = normal(8, 64)


@pytest.fixture
def device():
    with simulated() as device:
        yield device


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1


def twice():
    source = "__global__ void twice(const float* x, float* out) { *out = 2 * *x; }"
    return jo.cuda_kernel("twice(x: float32) -> float32", source, grid=1, block=1)


@pytest.mark.parametrize(
    "driver, arch, requested, problem",
    [
        ((13, 2), 90, "", None),
        ((14, 0), 120, "", None),
        ((13, 0), 90, "", None),
        ((13, 0), 120, "", "the driver is for CUDA 13.0, and refuses code from NVRTC 13.2"),
        ((12, 9), 90, "", "the driver is for CUDA 12.9, .* install the NVRTC of CUDA 12.9"),
        ((13, 2), 61, "", "architecture 61, .* need at least 70"),
        ((13, 2), 86, "80", None),
        ((13, 2), 90, "80;90a", None),
        ((13, 2), 90, "80", "JAX_OPS_CUDA_ARCHS lacks 90"),
        ((13, 2), 80, "86", "JAX_OPS_CUDA_ARCHS lacks 80"),
        ((13, 2), 103, "100a", "JAX_OPS_CUDA_ARCHS lacks 103"),
    ],
)
def test_nvrtc_is_held_against_the_driver_and_the_gpu(
    device, monkeypatch, driver, arch, requested, problem
):
    described = replace(nvrtc.find_nvrtc(), version=(13, 2), archs=(60, 70, 80, 86, 90, 100))
    monkeypatch.setattr(nvrtc, "find_nvrtc", lambda: described)
    with device.reporting(driver, arch), monkeypatch.context() as inside:
        inside.setenv("JAX_OPS_CUDA_ARCHS", requested)
        reason = nvrtc.obstacle()
    assert reason is None if problem is None else re.search(problem, reason)


def test_the_switch_a_missing_nvrtc_and_a_machine_with_no_gpu(monkeypatch):
    monkeypatch.setattr(nvrtc, "present_archs", tuple)
    monkeypatch.setenv("JAX_OPS_CUDA", "")
    assert nvrtc.obstacle() is None
    monkeypatch.setenv("JAX_OPS_CUDA", "0")
    assert "JAX_OPS_CUDA is 0" in nvrtc.obstacle()
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    monkeypatch.setattr(nvrtc, "find_nvrtc", lambda: None)
    assert nvrtc.obstacle() == nvrtc.MISSING


def test_info_says_why_nvrtc_is_not_used(device, capsys):
    with device.reporting(**OLD_DRIVER):
        main(["info"])
    assert "not used: the driver is for CUDA 11.8" in capsys.readouterr().out


def test_a_gpu_that_suits_gets_the_kernel(device):
    with device.reporting(**FUTURE):
        assert twice()(1.5) == 3
    assert len(device.activity().launches) == 1


@pytest.mark.parametrize("machine", [OLD_DRIVER, OLD_GPU])
@pytest.mark.parametrize("compiled_before", [False, True])
def test_a_reference_stands_in_and_else_the_error_says_why(device, machine, compiled_before):
    before = twice(), twice()
    with device.reporting(**machine):
        bare, op = before if compiled_before else (twice(), twice())
        cause = f"CUDA 11.8|architecture {machine['arch']}"
        with pytest.raises(NotImplementedError, match=f"twice: .*({cause}).*def_reference"):
            lowered(bare, X)
        op.def_reference(lambda x: 2 * x)
        with one_warning(f"twice: XLA's operations stand in .*({cause})"):
            assert_close((op(X), op(X[0]), jax.grad(op)(1.0)), (2 * X, 2 * X[0], 2))
    assert not device.activity().launches


def test_an_elementwise_body_runs_as_jax_code(device, monkeypatch):
    def cube():
        return jo.elementwise("cube(x: float32) -> float32", "return x * x * x;")

    with device.reporting(**OLD_DRIVER):
        with one_warning("cube: .* CUDA 11.8"):
            assert_close(jax.value_and_grad(cube())(2.0), (8, 12))
        monkeypatch.setattr(body, "_has_host_compiler", lambda: False)
        with pytest.raises(jo.BuildError, match=r"cube: .* CUDA 11.8"):
            cube()
    assert not device.activity().launches


def test_a_program_that_insists_fails_with_the_cause(device, monkeypatch):
    op = twice()
    with device.reporting(**OLD_DRIVER), monkeypatch.context() as inside:
        inside.setenv("JAX_OPS_CUDA", "1")
        assert nvrtc.obstacle() is None
        with pytest.raises(FAILED, match=r"twice: code from NVRTC does not load: .* CUDA 11.8"):
            op(X).block_until_ready()


def test_sparse_needs_no_cuda_compiler_at_all(device, monkeypatch):
    a = jo.sparse.CSR([1.0, 2.0], [1, 0], [0, 1, 2], (2, 2))
    with monkeypatch.context() as inside, fresh_builtins():
        inside.setenv("JAX_OPS_CUDA", "0")
        assert_close(jax.vmap(a.__matmul__)(X[:, :2]), X[:, 1::-1] * [1, 2])
        bad = jax.vmap(lambda at: jo.sparse.CSR([1.0], at, [0, 1], (1, 2)) @ X[0, :2])
        with pytest.raises(FAILED, match="csr_matmul: an index is out of range"):
            bad(np.int32([[1], [2]])).block_until_ready()
    assert not device.activity().launches


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(
    "machine, cause", [(OLD_DRIVER, "driver version is insufficient"), (OLD_GPU, "no kernel image")]
)
def test_the_built_in_ops_fall_back_with_one_warning(device, monkeypatch, machine, cause):
    monkeypatch.setattr(builtin, "locate", {n: builtin.locate(n) for n in ("rows", "sparse")}.get)
    w, dense = normal(64), np.triu(normal(8, 8))

    def model(rms_norm, softmax, matrix):
        return jax.value_and_grad(lambda x: (matrix @ softmax(rms_norm(x, w)) * X).sum())(X)

    due = model(lambda x, w: x * (x * x).mean(-1, keepdims=True) ** -0.5 * w, jax.nn.softmax, dense)
    with device.reporting(**machine), fresh_builtins(), one_warning(f"nvcc .*{cause}"):
        found = model(jo.nn.rms_norm, jo.nn.softmax, jo.sparse.CSR.from_dense(dense))
        assert_close(found, due, 1e-4)
    assert not device.activity().launches
    with device.reporting(**FUTURE), fresh_builtins():
        found = model(jo.nn.rms_norm, jo.nn.softmax, jo.sparse.CSR.from_dense(dense))
        assert_close(found, due, 1e-4)
    assert len(device.activity().launches) >= 6


@needs_nvcc
@pytest.mark.slow
def test_a_library_of_the_users(device):
    ops = jo.load(ROOT / "tests/kernels/device.cu")
    with device.reporting(**OLD_GPU):
        with pytest.raises(NotImplementedError, match=r"device: .* architecture 61.*def_reference"):
            ops.device(1.0, block=32)
        with one_warning("rotate: .*no kernel image"):
            assert_close(ops.rotate(X + 1j), np.exp(X + 1j))


@needs_nvcc
@pytest.mark.slow
def test_the_simulator_fails_code_that_loads_while_a_program_runs(device):
    # Without jax_ops' headers, a file has nothing by which to find its kernels.
    host = """#include <jax_ops/op.h>
    void launch(void* stream);
    void late(jo::Context& ctx, jo::Batch<jo::In<float>>, jo::Batch<jo::Out<float>>) {
      launch(ctx.stream());
    }
    JO_LIBRARY(m) { m.op("late(x: T) -> T").cuda(late); }"""
    plain = """__global__ void nothing() {}
    void launch(void* stream) { nothing<<<1, 1, 0, cudaStream_t(stream)>>>(); }"""
    with pytest.raises(FAILED, match=r"late: .*loaded while a program runs"):
        jo.load_inline(host, plain).late(1.0).block_until_ready()


@needs_gpu
def test_a_real_gpu_is_not_refused():
    code = """
    import warnings, jax, jax_ops as jo
    warnings.filterwarnings("error", module="jax_ops")
    cube = jo.elementwise("cube(x: float32) -> float32", "return x * x * x;")
    step = jax.jit(lambda x: cube(jo.nn.softmax(x)))
    print(step.lower(jax.numpy.ones((8, 64))).as_text().count("custom_call @jax_ops"))
    """
    kernels = int(run_python(code, JAX_PLATFORMS="cuda,cpu", JAX_OPS_CUDA=""))
    assert kernels == (2 if _build.find_nvcc() else 1)
