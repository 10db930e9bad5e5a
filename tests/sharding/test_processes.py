"""A batch that is spread over two processes is compiled on each."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

PROCESS = """
import sys
import jax, jax.numpy as jnp, numpy as np

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), initialization_timeout=100)
import jax_ops as jo

def smooth(rate, ys):
    return jax.lax.scan(lambda x, y: (jnp.sin(rate * x + y),) * 2, ys[0], ys)[1]

batched = jax.vmap(smooth, (None, 0))
ys = np.random.default_rng(0).standard_normal((512, 60)).astype("f")
due, slope = np.asarray(batched(0.5, ys)), float(jax.grad(lambda r: batched(r, ys).sum())(0.5))
mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
rows = jax.NamedSharding(mesh, jax.P("data"))
spread = jax.make_array_from_callback(ys.shape, rows, ys.__getitem__)
for fast in (jo.optimize_for(batched), jo.kernel(batched)):
    text = jax.jit(lambda ys: fast(0.5, ys)).lower(spread).compile().as_text()
    assert "jax_ops" in text and "all-gather" not in text
    shards = fast(0.5, spread).addressable_shards
    assert [shard.data.shape for shard in shards] == [(128, 60)] * 2
    for shard in shards:
        np.testing.assert_allclose(shard.data, due[shard.index], atol=1e-4)
    pulled = jax.jit(jax.grad(lambda rate, ys: fast(rate, ys).sum()))(0.5, spread)
    np.testing.assert_allclose(pulled.addressable_data(0), slope, rtol=1e-3)
"""


@pytest.mark.slow
def test_either_wrapper_with_vmap_inside():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: run_python(PROCESS, address, number, timeout=200), range(2)))
