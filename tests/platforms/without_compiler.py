"""Uses jax_ops where the only compiler is that of its `compiler` extra.

.ci/install runs this on an installed wheel, with an empty PATH and an empty cache.
"""

import os
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo

warnings.simplefilter("error")  # A kernel that falls back to plain JAX warns.
cache = Path(os.environ["JAX_OPS_CACHE_DIR"])


def smooth(rate, ys):
    return jax.lax.scan(lambda level, y: (jnp.tanh(rate * level + y),) * 2, 0.0, ys)[1].sum()


def check(ours, plain, *args):
    assert "custom_call @jax_ops" in jax.jit(ours).lower(*args).as_text()
    np.testing.assert_allclose(ours(*args), plain(*args), rtol=1e-4, atol=1e-4)


def slopes(f):
    return jax.vmap(jax.grad(f), (None, 0))


ys = np.random.default_rng(0).standard_normal((300, 40), "f")
check(slopes(jo.kernel(smooth)), slopes(smooth), 0.5, ys)
batched = jax.vmap(smooth, (None, 0))
check(jo.optimize_for(batched), batched, 0.5, ys)
assert not list(cache.rglob("libc++.a")), "a generated kernel waited for the C++ library"

ops = jo.load_inline("""
    #include <jax_ops/op.h>
    #include <algorithm>
    #include <vector>
    void median(jo::In<float, 1> x, jo::Out<float> y) {
      JO_CHECK(x.size() % 2, "the length must be odd, and is ", x.size());
      std::vector<float> sorted(x.data(), x.data() + x.size());
      std::sort(sorted.begin(), sorted.end());
      *y = sorted.at(x.size() / 2);
    }
    JO_LIBRARY(m) { m.op("median(x: T[n]) -> T").each(median); }
""")
check(ops.median, lambda x: np.median(x, -1), ys[:, 1:])
with np.testing.assert_raises_regex(jax.errors.JaxRuntimeError, "must be odd, and is 40"):
    ops.median(ys).block_until_ready()

os.environ["JAX_OPS_ISA"] = "baseline"
swish = jo.load(Path(__file__).parents[2] / "examples/swish.cc", cflags=["-O1"]).swish
check(jax.vmap(jax.grad(swish)), jax.vmap(jax.grad(jax.nn.silu)), ys[0])
assert len(list(cache.rglob("libc++.a"))) == 1, "other flags built the C++ library again"
print("ok: with no compiler on PATH")
