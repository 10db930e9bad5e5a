"""How generated kernels use a GPU's threads, blocks and memory: on the simulator, against JAX."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, check, lanes_for, strict
from jax import lax
from simulator import simulated
from support import lowered, normal

import jax_ops as jo
from jax_ops._build import nvrtc
from jax_ops._native import gpu_sums

pytestmark = [
    pytest.mark.skipif(not nvrtc.find_nvrtc(), reason="NVRTC is not installed"),
    pytest.mark.slow,
]


@pytest.fixture(autouse=True)
def simulator():
    with simulated() as device:
        yield device


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def counted(device, function, *args):
    """The results, and the traffic of each launch."""
    with device.counting():
        return jax.block_until_ready(jax.jit(function)(*args)), device.activity().traffic


def share_used(traffic):
    kinds = [kind for launch in traffic for kind in launch[1:]]
    return sum(kind.bytes for kind in kinds) / (32 * sum(kind.sectors for kind in kinds))


def test_a_warp_moves_its_items_rows_together(simulator):
    def smooth(gain, pairs, xs):
        def step(state, now):
            pair, x, before = now
            state = gain @ state + pair * (x - before)
            return state, (state, state[0] > 0)

        states, signs = lax.scan(step, jnp.ones(2), (pairs, xs[:0:-1], xs[-2::-1]))[1]
        back = lax.scan(lambda s, x: (s / 2 + x,) * 2, 0.0, states[:, 1], reverse=True)[1]
        return states, signs, back, gain.T

    # The last warp is not full, the last chunk is short, and a warp's items are not evenly spaced.
    batched = lambda f: jax.vmap(jax.vmap(f, (0, None, 0)))
    args = normal(3, 23, 2, 2) / 4, normal(3, 104, 2), normal(3, 23, 105)
    with lanes_for("items"):
        ours = batched(strict(smooth))
        found, traffic = counted(simulator, ours, *args)
        with simulator.backwards():
            assert_same(jax.block_until_ready(jax.jit(ours)(*args)), found, 1e-30)
    assert_same(found, jax.jit(batched(smooth))(*args))
    assert [each.launch[1:] for each in traffic] == [((3, 1, 1), (32, 1, 1))]
    assert share_used(traffic) > 0.8


def test_a_team_moves_what_it_reads_and_writes_one_by_one(simulator):
    def mix(xs):
        return lax.scan(lambda h, x: ((h + x) / 2, h.sum()), jnp.arange(24.0), xs)[1]

    with lanes_for("rows"):
        found, traffic = counted(simulator, jax.vmap(strict(mix)), normal(2, 72))
    assert_same(found, jax.vmap(mix)(normal(2, 72)))
    assert share_used(traffic) == 1


def test_threads_keep_to_their_own_bytes_of_the_workspace():
    def there_and_back(x):
        kept = lax.scan(lambda s, _: (s * 3 + 1,) * 2, x, length=300)[1]
        return lax.scan(lambda s, k: (s * 5 + k, None), x, kept, reverse=True)[0]

    with lanes_for("items"):
        check(lambda x: there_and_back(there_and_back(x).astype(np.int8)), np.arange(5))


def test_a_while_loops_gradient_waits_only_to_check_max_steps(simulator):
    def slopes(**options):
        power = lambda x, n: lax.fori_loop(0, n, lambda _, y: y * x, jnp.ones_like(x)).sum()
        return jax.vmap(jax.grad(strict(power, **options)))(x, n).block_until_ready()

    x, n = 1 + normal(40, 3) / 9, np.arange(40) % 7
    np.testing.assert_allclose(slopes(), n[:, None] * x ** (n[:, None] - 1), rtol=1e-5)
    assert simulator.activity().waits == 0
    # The threads that pass must not go on copying without those that fail.
    with pytest.raises(jax.errors.JaxRuntimeError, match="max_steps=5"):
        slopes(max_steps=5)


def table_slope(function):
    def loss(table, scale, rows):
        return jax.vmap(function, (None, None, 0))(table, scale, rows).sum()

    return jax.grad(loss, (0, 1))


def score(table, scale, row):
    return jnp.tanh(table[row] * scale).sum()


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_items_add_to_a_shared_gradient_in_place(simulator, monkeypatch, lanes):
    monkeypatch.setattr(gpu_sums, "STAGE_BYTES", 1 << 10)
    tables, rows = normal(2, 50, 12), np.arange(140).reshape(2, 70) ** 2 % 50
    slopes = lambda f: jax.vmap(table_slope(f), (0, None, 0))
    with lanes_for(lanes):
        found, traffic = counted(simulator, slopes(strict(score)), tables, np.float32(0.5), rows)
    assert_same(found, slopes(score)(tables, np.float32(0.5), rows))
    assert traffic[-1].atomics.requests and not traffic[-1].stores.requests


@pytest.mark.filterwarnings("ignore:.*plain JAX")
@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_shared_gradient_takes_no_memory_for_each_item(monkeypatch, switch):
    monkeypatch.setenv("JAX_OPS_CUDA", switch)
    slope = table_slope(jo.kernel(score, strict=switch == "1"))
    text = lowered(slope, like(50_000, 64), like(), like(4096, dtype="int32"), platform="cuda")
    shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) == 50_000 * 64
    assert ("custom_call @jax_ops" in text) == (switch == "1")


def test_one_large_item_is_spread_over_blocks(simulator):
    def fit(w, effects, xs, groups):
        def loss(w, effects):
            errors = jax.vmap(lambda x, g: jnp.tanh(x @ w + effects[g]))(xs, groups)
            return jnp.square(errors).sum(), errors

        (total, errors), slopes = jax.value_and_grad(loss, (0, 1), has_aux=True)(w, effects)
        # One block takes these steps, and passes a number and a bool to the blocks after it.
        level = lax.scan(lambda s, e: (s / 2 + jnp.sin(e), None), total, errors[:100])[0]
        is_up = lax.scan(lambda s, e: (s ^ (jnp.cos(e) > 0.8), None), True, errors[:99])[0]
        return slopes, jnp.where(is_up, jnp.exp(errors - level), jnp.sin(errors))

    args = normal(12) / 4, normal(20), normal(2, 2100, 12), np.arange(2100) % 20
    batched = lambda f: jax.vmap(f, (None, None, 0, None))
    found, traffic = counted(simulator, ours := batched(strict(fit)), *args)
    assert_same(found, jax.jit(batched(fit))(*args), 2e-4)
    grids = [each.launch.grid for each in traffic]
    assert min(grids[0], grids[-1]) > (16, 2, 1) and (1, 2, 1) in grids
    with simulator.backwards():
        assert_same(jax.block_until_ready(jax.jit(ours)(*args)), found, 1e-6)


def test_independent_recurrences_get_a_thread_each(simulator):
    def channels(rates, us, mixes):
        def step(h, now):
            h = jnp.exp(rates) * h + now[0][:, None] * now[1]
            return h, h @ now[1]

        return lax.scan(step, jnp.zeros(rates.shape), (us, mixes))[1]

    args = -abs(normal(136, 8)), normal(40, 136), normal(40, 8)
    found, traffic = counted(simulator, strict(channels), *args)
    assert_same(found, channels(*args), 1e-4)
    assert [each.launch.grid for each in traffic] == [(5, 1, 1)] and share_used(traffic) > 0.9


def test_a_large_item_fills_the_gpu_or_is_left_to_xla():
    def rows(x):
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    for shape in ((4096, 1024), (1 << 20, 3)):
        blocks = re.search(r"up to ([\d,]+) blocks", strict(rows).explain(like(*shape)).lanes)
        assert int(blocks[1].replace(",", "")) >= 132

    def diffuse(u):  # Each step needs all of the last, so one block would have to do them all.
        return lax.fori_loop(0, 20, lambda _, u: (jnp.roll(u, 1) + jnp.roll(u, -1)) / 2, u)

    assert "XLA" in jo.kernel(diffuse).explain(like(1 << 20)).refused


def test_the_planner_knows_the_cap_on_the_workspace():
    def kept(size):
        def function(x):
            history = lax.scan(lambda s, _: (jnp.sin(s) + x,) * 2, x, length=size)[1]
            return lax.scan(lambda s, h: (s / 2 + h, None), x, history, reverse=True)[0]

        return function

    def runs(size, items):
        return calls(jax.vmap(jo.kernel(kept(size))), like(items), platform="cuda")

    # Only 256 such items have room at once, so the larger batch would take 4,096 turns.
    assert runs(1 << 20, 256) == 1 and runs(1 << 20, 1 << 20) == 0
    assert "a kernel may take 1 GB" in jo.kernel(kept(1 << 29)).explain(like()).refused


def test_the_limit_of_size_holds_before_anything_is_built(monkeypatch):
    monkeypatch.setenv("JAX_OPS_KERNEL_SIZE", "50")
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *_, **__: pytest.fail("it was built"))
    with pytest.raises(jo.BuildError, match=r"(statements|operations).*JAX_OPS_KERNEL_SIZE"):
        lowered(strict(lambda x: x @ x @ x), like(4, 4), platform="cuda")
    with pytest.warns(UserWarning, match="plain JAX.*JAX_OPS_KERNEL_SIZE"):
        cube = jax.vmap(jo.kernel(lambda x: x @ x @ x))
        assert calls(cube, like(4096, 4, 4), platform="cuda") == 0


@pytest.mark.parametrize("lanes", ["items", "maps"])
def test_panels_spectra_and_transforms(lanes):
    def algebra(a):
        factor = jnp.linalg.cholesky(a @ a.T + jnp.eye(9))
        w, v = jnp.linalg.eigh(factor[:3, :3] @ factor[:3, :3].T)
        singular = jnp.linalg.svd(a[:3, :2], compute_uv=False)
        return factor, v * w @ v.T, singular, jnp.fft.rfft(a.ravel()[:12])

    with lanes_for(lanes):
        check(algebra, normal(3, 9, 9), tol=1e-4)


def test_kernels_on_both_sides_of_a_barrier(simulator):
    def smooth(xs):
        return lax.scan(lambda s, x: (s / 2 + jnp.sin(x),) * 2, xs[0], xs)[1]

    def function(xs):
        return smooth(abs(jnp.fft.fft(smooth(xs))))

    with pytest.warns(UserWarning, match="in part as plain JAX"):
        found = jax.block_until_ready(jax.jit(jax.vmap(jo.kernel(function)))(normal(3, 300)))
    assert len(simulator.activity().launches) == 2
    assert_same(found, jax.vmap(function)(normal(3, 300)), 1e-3)
