"""Compiles with JAX's CUDA plugin for GPUs that are described, and need not be present.

That runs XLA's partitioner for GPUs, and the handlers' registration and first stage, which finds
each call's kernel. It launches nothing.
"""

import importlib.util

import pytest
from support import needs_nvcc, run_python

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
needs_plugin = pytest.mark.skipif(not HAS_PLUGIN, reason="JAX's CUDA plugin is not installed")
pytestmark = [needs_plugin, needs_nvcc, pytest.mark.slow]

PRELUDE = """
import re, jax, numpy as np, pytest
import jax_ops as jo
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P

H100 = '''platform_name: "CUDA" device_description_str: "NVIDIA H100" dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 l2_cache_size: 52428800
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 device_memory_size: 80000000000 memory_bandwidth: 3000000000000
}'''
gpus = get_topology_desc("gpus", "cuda", target_config=H100, topology="1x1x4").devices
one = jax.sharding.SingleDeviceSharding(gpus[0])

def array(*shape, dtype=np.float32, on=one):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on)

def compiled(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()

def ops_in(function, *args):
    return set(re.findall(r' op = "(\\w+)"', compiled(function, *args)))
"""


def check(code):
    settings = dict(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_OPS_CUDA="1", JAX_OPS_CUDA_ARCHS="90")
    run_python(PRELUDE + code, **settings)


def test_every_kind_of_kernel_is_found():
    check("""
def rows(x, w, labels):
    y = jo.nn.gelu(jo.nn.layer_norm(jo.nn.rms_norm(x, w), w, w))
    return jo.nn.softmax_cross_entropy(jo.nn.softmax(y) + jo.nn.log_softmax(y), labels).sum()

found = ops_in(jax.grad(rows), array(64, 128), array(128), array(64, dtype=np.int32))
assert {"rms_norm_grad", "layer_norm_grad", "softmax_grad", "log_softmax_grad"} <= found, found

a = jo.sparse.CSR.from_dense(np.eye(6, dtype=np.float32))
a = jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype), a)
found = ops_in(jax.grad(lambda x, a: ((a @ x) ** 2).sum()), array(6, 5), a)
assert {"csr_matmul", "csr_matmul_transposed"} <= found, found

cube = jo.elementwise("cube(x: T) -> T", "return x * x * x;")
assert "cube" in ops_in(cube, array(8))

with pytest.raises(jax.errors.JaxRuntimeError, match="attributes are malformed"):
    compiled(lambda x: jax.ffi.ffi_call("jax_ops", x)(x), array(8))
""")


def test_a_kernel_joins_a_cuda_graph_only_on_request():
    check("""
import os

cube = jo.elementwise("cube(x: float32) -> float32", "return x * x * x;")
split = NamedSharding(Mesh(gpus, ("rows",)), P("rows"))
for setting in "01":
    os.environ["JAX_OPS_CUDA_GRAPHS"] = setting
    jax.clear_caches()
    for on in one, split:
        text = compiled(cube, array(64, on=on))
        assert ('_graph"' in text) == (setting == "1") and "all-gather" not in text
""")


def test_a_weights_gradient_costs_only_its_all_reduce():
    check("""
step = jax.grad(lambda x, w: jo.nn.rms_norm(x, w).sum(), (0, 1))
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = Mesh(gpus, ("rows",), axis_types=(kind,))
    split, whole = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    text = compiled(step, array(64, 128, on=split), array(128, on=whole))
    assert 'op = "rms_norm_grad"' in text
    assert set(re.findall(r"(all-gather|all-reduce|all-to-all)[-a-z]*\\(", text)) == {"all-reduce"}
""")
