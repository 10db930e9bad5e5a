"""Attention on a real GPU, in a process where that is JAX's default device, as cuDNN needs."""

import jax
import pytest
from support import needs_gpu, run_python

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
import jax_ops as jo

for dtype in (jnp.float16, jnp.bfloat16):
    for length, heads, options in [
        (128, 4, {}),
        (100, 2, dict(is_causal=True)),
        (256, 4, dict(is_causal=True, local_window_size=(31, 0))),
        (1, 4, {}),
    ]:
        rng = np.random.default_rng(length)
        q, k, v = (rng.standard_normal((2, length, n, 64)).astype(dtype) for n in (4, heads, heads))

        def step(attend, *arrays):
            f = lambda *xs: attend(*xs, **options)
            y, pull = jax.vjp(f, *arrays)
            return y, *pull(y), jax.jvp(f, arrays, arrays)[1]

        ours = jax.jit(lambda *xs: step(jo.nn.dot_product_attention, *xs)).lower(q, k, v).compile()
        with jax.default_matmul_precision("highest"):
            due = step(jax.nn.dot_product_attention, *(x.astype(np.float32) for x in (q, k, v)))
        for a, b in zip(ours(q, k, v), due):
            np.testing.assert_allclose(np.float32(a), b, atol=0.04 * float(max(1, abs(b).max())))
        print(length, "__cudnn$fmha" in ours.as_text())
"""


@needs_gpu
def test_attention_reaches_cudnn_and_agrees_with_float32():
    if float(jax.devices("cuda")[0].compute_capability) < 8:
        pytest.skip("cuDNN's attention needs compute capability 8.0")
    lines = run_python(PROGRAM, JAX_PLATFORMS="cuda,cpu").splitlines()
    assert lines == ["128 True", "100 True", "256 True", "1 False"] * 2
