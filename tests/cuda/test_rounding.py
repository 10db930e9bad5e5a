"""No product of a built-in or generated kernel is rounded in one use and exact in another."""

import jax
import numpy as np
import pytest
from simulator import simulated
from support import normal

import jax_ops as jo
from jax_ops._build import nvrtc
from jax_ops._frontends.strings import cxx
from jax_ops._native import registry

pytestmark = pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed")

# PTX on the inputs a and b, which leaves its results in y and z.
SHARED = "mul.f32 p, a, b; sub.f32 y, p, a; max.f32 z, p, b;"
OPEN = [SHARED, "mul.f32 p, a, b; neg.f32 q, p; mov.f32 z, p; add.f32 y, a, q;"]
SETTLED = [
    SHARED.replace("mul", "mul.rn"),
    SHARED.replace("sub", "sub.rn"),
    "mul.f32 p, a, b; sub.f32 y, p, a; mov.f32 z, b;",
]


def run(ptx):
    source = f"""__global__ void f(const float* x, float* out) {{
      asm("{{ .reg .f32 a, b, p, q, y, z; mov.f32 a, %2; mov.f32 b, %3; {ptx}"
          "mov.f32 %0, y; mov.f32 %1, z; }}" : "=f"(out[0]), "=f"(out[1]) : "f"(x[0]), "f"(x[1]));
    }}"""
    with simulated():
        op = jo.cuda_kernel("f(x: float32[2]) -> float32[2]", source, grid=1, block=1)
        return op(np.float32([2, 3])).tolist()


@pytest.mark.parametrize("meaning, ptx", list(zip([registry.BUILTIN, registry.IN_NAME], OPEN)))
def test_the_simulator_fails_a_product_that_ptxas_may_round_two_ways(monkeypatch, meaning, ptx):
    monkeypatch.setattr(cxx, "meaning", lambda _: meaning)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a product may get two roundings"):
        run(ptx)


@pytest.mark.parametrize("ptx", SETTLED)
def test_a_rounding_mode_or_a_single_use_settles_it(monkeypatch, ptx):
    monkeypatch.setattr(cxx, "meaning", lambda _: registry.IN_NAME)
    assert run(ptx)[0] == 4


def test_a_users_kernel_may_leave_it_open():
    assert run(SHARED) == [4, 6]


def test_a_generated_softmax_of_masked_scores():
    scaled = lambda x, s: jax.nn.softmax(x * s)
    x, s = np.full((3, 64), -1e30, np.float32), 1 + normal(3) ** 2
    with simulated() as device:
        np.testing.assert_array_equal(jax.vmap(jo.kernel(scaled, strict=True))(x, s), 1 / 64)
        assert device.activity().launches
