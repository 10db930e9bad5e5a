"""The kernels that nvcc makes of the examples, of the tutorial and of every kernel form."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from simulator import on_cpu, on_gpu, simulated
from sparse.cases import FAILED, untidy, untidy_rows
from support import EXAMPLES, ROOT, assert_close, lowered, needs_nvcc, normal

import jax_ops as jo
from jax_ops._native import gpu_sums

pytestmark = [needs_nvcc, pytest.mark.slow]

KEY = jax.random.key(0)
X, W = normal(33, 70), normal(70, seed=1)


@pytest.fixture(autouse=True)
def gpu():
    with on_gpu():
        yield


@functools.cache
def example(*names):
    return jo.load([EXAMPLES / name for name in names])


@functools.cache
def ops():
    return jo.load(ROOT / "tests/kernels/device.cu")


def both_ways(function, *args):
    y, pullback = jax.vjp(function, *args)
    return y, pullback(y)


def assert_like(op, reference, *args, tol=1e-4):
    """Compares results and gradients, which must come from CUDA kernels."""
    step = functools.partial(both_ways, op)
    assert lowered(step, *args, platform="cuda").count("custom_call @jax_ops") >= 2
    wide = [x.astype(np.float32) if x.itemsize == 2 else x for x in args]
    y, pullback = jax.vjp(reference, *wide)
    assert_close(jax.jit(step)(*args), (y, pullback(y)), tol)


@pytest.mark.parametrize(
    "dtype, tol", [("float16", 5e-3), ("bfloat16", 4e-2), ("float32", 1e-5), ("float64", 1e-12)]
)
def test_the_examples_in_every_dtype(dtype, tol, x64):
    x, w = X[:5].astype(jnp.dtype(dtype)), W.astype(jnp.dtype(dtype))
    assert_like(example("swish.cc").swish, jax.nn.silu, x, tol=tol)
    assert_like(example("relu.cc", "relu.cu").relu, jax.nn.relu, x, tol=tol)
    rms_norm = lambda x, w: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w
    assert_like(example("rms_norm.cc").rms_norm, rms_norm, x, w, tol=4 * tol)

    sin, cos = (np.float64(y) for y in example("kepler.cc").kepler(x / 2, 0.5))
    assert_close(np.arctan2(sin, cos) - 0.5 * sin, x / 2, tol)

    p, m, v, g = x[:4].astype(np.float64)
    m2, v2 = 0.5 * m + 0.5 * g, 0.75 * v**2 + 0.25 * g**2
    update = -0.25 * m2 / (np.sqrt(v2) + 1)
    args, betas = (x[1], x[2] ** 2, x[3], 0.25, 1.0), dict(b1=0.5, b2=0.75)
    assert_close(example("adam.cc").adam_step(x[0], *args, **betas), (p + update, m2, v2), tol)
    assert_close(example("adam.cc").adam_update(*args, **betas), (m2, v2, update), tol)


def test_relus_double_backward():
    relu = example("relu.cc", "relu.cu").relu
    assert_close(jax.vmap(jax.grad(jax.grad(lambda x: relu(x) ** 2)))(W), 2.0 * (W > 0))


def test_the_stateful_examples_counter():
    assert example("stateful.cc").tick(np.int32(4)) == 5


def test_random_ops_draw_what_the_cpu_does():
    noise, zeros = example("noise.cc"), np.zeros(10_003, np.uint32)

    def draw():
        with_key = [lambda x, op=op: op(x, KEY) for op in (noise.noisy_relu, noise.dropout)]
        return [both_ways(op, X) for op in with_key], ops().bits(zeros, KEY)

    found = draw()
    with on_cpu():
        due = draw()
    assert_close(found[0], due[0], 1e-4)
    np.testing.assert_array_equal(found[1], due[1])


def test_the_sparse_example():
    transpose = example("sparse_transpose.cc").transpose
    (a, twin), (rows, dense) = untidy(9, 6, 50), untidy_rows()
    assert 'op = "transpose"' in lowered(transpose, a, platform="cuda")
    found = transpose(a), transpose(rows), transpose(X)
    with on_cpu():
        assert_close([m.to_dense() for m in found[:2]], [twin.toarray().T, dense.T])
    assert_close(found[2], X.T)
    data = jnp.nan_to_num(a.data)
    values, pull = jax.vjp(lambda data: transpose(a.with_data(data)).data, data)
    assert_close(pull(values)[0][:50], data[:50])
    with pytest.raises(FAILED, match="out of range for 1 columns"):
        jax.block_until_ready(transpose(jo.sparse.CSR([1.0], [1], [0, 1], (1, 1))))


def test_the_tutorial():
    page = (ROOT / "docs/tutorial.md").read_text()
    files = dict(re.findall(r"^// (recurrence\.\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    host = files["recurrence.cc"].replace('#include "recurrence.h"', files["recurrence.h"])
    op = jo.load_inline(host, files["recurrence.cu"]).recurrence

    def reference(x, a):
        step = lambda h, x: (a * h + x,) * 2
        return jax.vmap(lambda x: jax.lax.scan(step, 0 * a, x)[1])(x)

    assert_like(op, reference, normal(50, 6, 3), np.float32([0.5, -0.25, 0.9]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "xs, ws", [((), ()), ((1003,), ()), ((5, 16), (16,)), ((5, 7), (5, 1)), ((3, 1, 9), (4, 1))]
)
def test_an_elementwise_body_broadcasts_as_on_the_cpu(xs, ws, dtype):
    def everything(x, w):
        f = lambda x, w: ops().noisy(x, KEY, w, terms=[1, 2])
        return both_ways(f, x, w), jax.jvp(lambda w: f(x, w), (w,), (w,))[1]

    args = normal(*xs, dtype=jnp.dtype(dtype)), normal(*ws, seed=1, dtype=jnp.dtype(dtype))
    found = jax.jit(everything)(*args)
    with on_cpu():
        assert_close(found, jax.jit(everything)(*args), 1e-4 if dtype == "float32" else 1e-2)


def test_lists_scratch_duals_and_complex_numbers():
    marks = np.tile([-1, 1], (33, 1))
    assert_close(ops().gather_up(X, [W, X]), ((X + W * X)[:, ::-1], marks))
    length = np.linalg.norm(X, axis=-1)
    assert_close(jax.jvp(ops().length, (X,), (X,)), (length, length))
    assert_close(ops().rotate(X + 1j * W), np.exp(X + 1j * W))


def test_a_platform_without_a_kernel_is_named():
    assert (ops().host.platforms, ops().device.platforms) == (("cpu",), ("cuda",))
    with on_cpu(), pytest.raises(NotImplementedError, match=r"no kernel for cpu.*only for cuda"):
        ops().device(1.0, block=32)


def test_failed_checks_and_launches_reach_python():
    kepler = example("kepler.cc").kepler
    with pytest.raises(FAILED, match="kepler: ecc must lie in"):
        jax.block_until_ready(kepler(1.0, 2.0))
    assert_close(kepler(0.0, 0.5), (0, 1))
    with pytest.raises(FAILED, match="device: launching the kernel failed"):
        ops().device(1.0, block=4096).block_until_ready()
    assert ops().device(1.0, block=32) == 1


def test_a_shared_sum_is_accurate_and_the_same_in_any_order():
    # Added one by one, these would be 1e-3 off.
    x, w = np.full((1 << 17, 1), 0.1, np.float32), np.ones(1, np.float32)
    assert_close(ops().tally(0, x[:, 0], w), x.sum(0, np.float64), 1e-6)
    with simulated() as device:
        forwards = ops().weigh(X, KEY, W)[1].block_until_ready()
        with device.backwards():
            assert_close(ops().weigh(X, KEY, W)[1], forwards, 0)


@pytest.mark.parametrize("stage_bytes", [1 << 28, 200, 1])
@pytest.mark.parametrize("weights", [(), (5, 1), (7,)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stages_change_neither_sums_nor_random_bits(monkeypatch, stage_bytes, weights, dtype):
    monkeypatch.setattr(gpu_sums, "STAGE_BYTES", stage_bytes)
    x, w = normal(2, 5, 7, 3, dtype=jnp.dtype(dtype)), normal(*weights, 3, dtype=jnp.dtype(dtype))
    run = lambda: jax.jit(jax.vmap(lambda x: ops().weigh(x, KEY, w)))(x)
    y, total = run()
    axes = {(): (1, 2), (5, 1): 2, (7,): 1}[weights]
    due = x.astype(np.float64).sum(axes).reshape(total.shape)
    assert_close(total, due, 1e-5 if dtype == "float32" else 4e-3)
    with on_cpu():
        assert_close(y, run()[0], 0)


def test_a_table_that_dwarfs_its_items_is_not_copied_for_each(monkeypatch):
    monkeypatch.setattr(gpu_sums, "STAGE_BYTES", 1000)
    monkeypatch.setattr(gpu_sums, "ATOMIC_STAGE_ITEMS", 100)
    bins, x, table = np.arange(250, dtype=np.int32) % 7, normal(250), np.zeros(500, np.float32)
    with simulated() as device:
        found = jax.jit(lambda *args: ops().tally(*args))(bins, x, table)
        assert_close(found, np.bincount(bins, x, 500))
        assert len(device.activity().launches) == 3


@pytest.mark.parametrize("stage_bytes", [1 << 28, 200])
def test_sums_of_a_sharded_call(monkeypatch, stage_bytes):
    monkeypatch.setattr(gpu_sums, "STAGE_BYTES", stage_bytes)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("rows",))
    x = jax.device_put(normal(24, 3), NamedSharding(mesh, P("rows")))
    with on_cpu():
        due = ops().weigh(np.asarray(x), KEY, W[:3])
    with simulated():
        assert_close(jax.jit(lambda x: ops().weigh(x, KEY, W[:3]))(x), due)


def test_only_kernels_that_neither_wait_nor_allocate_join_a_graph(monkeypatch):
    calls = {
        "length": (lambda x: ops().length(x), True),
        "elementwise": (lambda x: ops().rotate(x + 1j), True),
        "a list attribute": (lambda x: ops().noisy(x, KEY, x, terms=[1, 2]), False),
        "scratch": (lambda x: ops().gather_up(x, [x, x]), False),
        "a check": (lambda x: example("kepler.cc").kepler(x, 0.5), False),
        "host code": (lambda x: ops().device(x[0], block=1), False),
    }
    for name, (call, joins) in calls.items():
        monkeypatch.setenv("JAX_OPS_CUDA_GRAPHS", "0")
        due = call(W)
        assert "jax_ops_graph" not in lowered(call, W, platform="cuda")
        monkeypatch.setenv("JAX_OPS_CUDA_GRAPHS", "1")
        again = lambda x, call=call: call(x)
        jax.clear_caches()
        assert ("jax_ops_graph" in lowered(again, W, platform="cuda")) == joins, name
        assert_close(jax.jit(again)(W), due)
    with pytest.raises(FAILED, match="greedy: it takes workspace"):
        ops().greedy(1.0, block=1).block_until_ready()
    jax.clear_caches()
