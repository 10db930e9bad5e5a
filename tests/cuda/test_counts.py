"""The figures that need no GPU: sectors from the simulator, and registers from ptxas."""

import importlib.util

import pytest
from simulator import simulated
from support import ROOT, normal

import jax_ops as jo
from jax_ops._build import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed")

spec = importlib.util.spec_from_file_location("ptxas", ROOT / "benchmarks/ptxas.py")
ptxas = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ptxas)

LOOP = '_Pragma("unroll 1") for'
# Each is what a warp does, and its requests, sectors and bytes of loads. Lane t adds to `sum`.
PATTERNS = {
    "coalesced": ("sum = x[t];", (1, 4, 128)),
    "shifted": ("sum = x[t + 1];", (1, 5, 128)),
    "every other": ("sum = x[2 * t];", (1, 8, 128)),
    "a row each": ("sum = x[32 * t];", (1, 32, 128)),
    "broadcast": ("sum = x[7];", (1, 1, 4)),
    "vectors": ("float4 v = ((const float4*)x)[t]; sum = v.x + v.y + v.z + v.w;", (1, 16, 512)),
    "half the lanes": ("if (t < 16) sum = x[t];", (1, 2, 64)),
    "two branches": ("if (t % 2) sum = x[t]; else sum = 2 * load(x + t);", (2, 8, 128)),
    "a function called twice": ("sum = load(x + t) + load(x + 32 + t);", (2, 8, 256)),
    "a function called from two branches": (
        "if (t % 2) sum = load(x + t) + load(x + 32 + t); else sum = 2 * load(x + t);",
        (3, 12, 192),
    ),
    "a loop": (f"{LOOP} (int k = 0; k < four; ++k) sum += x[32 * k + t];", (4, 16, 512)),
    "a turn for each quarter": (
        f"{LOOP} (int k = 0; k < four; ++k) if (t % 4 == k) sum += load(x + t);",
        (4, 16, 128),
    ),
    # Lanes 8 q to 8 q + 7 take q + 1 inner turns, and all meet again for the next outer one.
    "ragged loops": (
        f"{LOOP} (int j = 0; j < four; ++j) "
        f"{LOOP} (int k = 0; k <= t / 8; ++k) sum += x[128 * j + 32 * k + t];",
        (16, 40, 1280),
    ),
    "a rare branch in a loop": (
        f"{LOOP} (int k = 0; k < four; ++k) {{"
        "  if (__builtin_expect(t == k, 0)) sum = sinf(sum);"
        "  sum += x[32 * k + t]; }",
        (4, 16, 512),
    ),
    "barriers": (
        f"{LOOP} (int k = 0; k < four; ++k) {{ sum += x[32 * k + t]; __syncthreads(); }}",
        (4, 16, 512),
    ),
    "shared memory": (
        "tile[threadIdx.x] = t; __syncwarp(); sum = tile[threadIdx.x ^ 1];",
        (0, 0, 0),
    ),
}
WARPS = 6


@pytest.fixture(scope="module")
def patterns():
    cases = "\n".join(
        f"case {k}: {{ {body} }} break;" for k, (body, _) in enumerate(PATTERNS.values())
    )
    source = f"""
    __device__ __noinline__ float load(const volatile float* at) {{ return *at; }}
    __global__ void f(const float* x, float* out, float* total, int which, int four) {{
      __shared__ float tile[64];
      const int t = threadIdx.x % 32;
      float sum = 0;
      switch (which) {{ {cases} }}
      out[2 * (blockIdx.x * 64 + threadIdx.x)] = sum;
      atomicAdd(total + t % 2, sum);
    }}"""
    results = "(out: float32[384], total: float32[2] = 0)"
    schema = f"f(x: float32[n], *, which: int, four: int = 4) -> {results}"
    with simulated():
        return jo.cuda_kernel(schema, source, grid=3, block=64)


@pytest.mark.parametrize("name", PATTERNS)
def test_the_sectors_of_known_patterns(patterns, name):
    with simulated() as device, device.counting():
        patterns(normal(1024), which=list(PATTERNS).index(name)).out.block_until_ready()
        (traffic,) = device.activity().traffic
    assert traffic.loads == tuple(WARPS * count for count in PATTERNS[name][1])
    assert traffic.stores == (WARPS, 8 * WARPS, 128 * WARPS) and traffic.stores.share_used == 0.5
    assert traffic.atomics == (WARPS, WARPS, 8 * WARPS)
    assert (traffic.launch.grid, traffic.launch.block) == ((3, 1, 1), (64, 1, 1))


def test_nothing_is_counted_unless_asked(patterns):
    with simulated() as device:
        patterns(normal(1024), which=0).out.block_until_ready()
        activity = device.activity()
    assert activity.launches and not activity.traffic


@pytest.mark.skipif(not ptxas.find_ptxas(), reason="ptxas is not installed")
def test_registers_and_spills():
    # A block of 1,024 threads leaves each 64 registers.
    body = """(float* x, int n) {
      float held[80];
      _Pragma("unroll") for (int k = 0; k < 80; ++k) held[k] = x[1024 * k + threadIdx.x];
      _Pragma("unroll 1") for (int turn = 0; turn < n; ++turn) {
        _Pragma("unroll") for (int k = 0; k < 80; ++k) held[k] *= held[(k + 7) % 80];
      }
      _Pragma("unroll") for (int k = 0; k < 80; ++k) x[1024 * k + threadIdx.x] = held[k];
    }"""
    source = f'extern "C" __global__ void roomy{body}'
    source += f'extern "C" __global__ void __launch_bounds__(1024, 1) tight{body}'
    found = ptxas.usage(source)
    assert found["roomy"].registers > 80 and found["roomy"][1:] == (0, 0, 0)
    assert found["tight"].registers <= 64 and min(found["tight"][1:]) >= 64
    (ptx,) = nvrtc.compile_cuda(source, "f", may_fuse=False, targets=["compute_90"])
    assert ptxas.usage(ptx.decode()) == found
    with pytest.raises(RuntimeError, match="ptxas refused"):
        ptxas.usage(".version 8.0\nnonsense")
