"""Where vmap and grad stand does not matter, under either wrapper."""

import re
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, with_gradient
from jax import lax
from jax.sharding import AxisType
from support import lowered, normal

import jax_ops as jo

both_wrappers = pytest.mark.parametrize("wrap", [jo.kernel, jo.optimize_for])
RATE, YS = np.float32(0.5), normal(512, 60)


def step(rate, x, y):
    return lax.cond(y > 0, lambda: jnp.sin(rate * x + y), lambda: jnp.cos(x) * rate)


def smooth(rate, ys):
    return lax.scan(lambda x, y: (step(rate, x, y),) * 2, ys[0], ys)[1]


batched = jax.vmap(smooth, (None, 0))


def stepped(rate, ys):
    """A loop around a vmap."""
    return lax.scan(lambda x, y: (jax.vmap(step, (None, 0, 0))(rate, x, y),) * 2, ys[:, 0], ys.T)[
        1
    ].T


def sizes(function, *args):
    """The shapes of the first array of an item of each kernel."""
    return re.findall(r'schema = "\w+\((.*?), \*', lowered(lambda *xs: function(*xs), *args))


@both_wrappers
def test_a_vmap_inside_keeps_its_items(wrap):
    fast = wrap(lambda rate, ys: jax.jit(batched)(rate, ys))
    (item,) = sizes(fast, RATE, YS)
    assert "float32[60]" in item and "512" not in item
    assert_same(with_gradient(fast, (RATE, YS)), with_gradient(batched, (RATE, YS)), 2e-4)


@both_wrappers
@pytest.mark.slow
def test_a_loop_around_a_vmap_with_grad_inside(wrap):
    job = jax.value_and_grad(lambda *xs: stepped(*xs).sum(), (0, 1))
    fast = wrap(job)
    assert "stablehlo.while" not in lowered(lambda *xs: fast(*xs), RATE, YS)
    assert_same(fast(RATE, YS), jax.jit(job)(RATE, YS), 2e-4)


def test_a_plain_jit_is_never_served_what_was_caught():
    inner, found = jax.jit(lambda rate, ys: batched(rate, ys)), []

    def job(rate, ys):
        thread = threading.Thread(target=lambda: found.append(calls(inner, RATE, YS)))
        thread.start()
        thread.join()
        return inner(rate, ys)

    fast = jo.optimize_for(job)
    assert calls(lambda *xs: fast(*xs), RATE, YS) == 1
    assert found == [0] and calls(inner, RATE, YS) == 0


@both_wrappers
def test_what_a_vmap_does_not_map_may_be_anything(wrap):
    leaked = []

    def job(rate, ys):
        def item(y, mode, count):
            leaked.append(2 * rate)  # No vmap makes this a tracer of its own.
            return smooth(rate, y[:count]), count if mode == "long" else 0

        values, count = jax.vmap(item, (0, None, None), (0, None))(ys, "long", 50)
        return values * count + leaked[-1]

    assert_same(wrap(job)(RATE, YS), jax.jit(job)(RATE, YS), 2e-4)


@both_wrappers
def test_equinox_loops_with_shared_counters(wrap):
    def halve(x):
        going, half = lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1)
        return eqx.internal.while_loop(going, half, (x, 0), max_steps=20, kind="checkpointed")

    job, x = eqx.filter_vmap(halve), jnp.arange(2000.0)
    fast = wrap(job)
    assert calls(lambda x: fast(x), x) == 1
    assert_same(with_gradient(fast, [x]), with_gradient(job, [x]))


@both_wrappers
@pytest.mark.filterwarnings("ignore:.*in part as plain JAX")
def test_a_function_is_compiled_around_what_cannot_be(wrap):
    w = normal(512, 512) / 20

    def job(rate, ys):
        def round_of(ys, _):
            return stepped(rate, jnp.fft.fft(w @ ys, axis=0).real / 9), None

        return lax.scan(round_of, ys, length=2)[0]

    fast = wrap(job)
    text = lowered(lambda *xs: fast(*xs), RATE, YS)
    assert (
        text.count("stablehlo.while") == 1
        and "stablehlo.fft" in text
        and "custom_call @jax_ops" in text
    )
    assert np.mean(abs(fast(RATE, YS) - job(RATE, YS)) < 1e-3) > 0.999


def test_a_kernel_that_is_too_small_for_its_call_is_plain_jax():
    small = jo.kernel(lambda x: jnp.square(x).sum())
    assert calls(jax.value_and_grad(small), normal(10)) == 0
    assert "within another program: plain JAX" in str(small.explain(normal(10)))


@both_wrappers
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(wrap, kind):
    fast = wrap(batched)
    with jax.set_mesh(jax.make_mesh((8,), ("data",), axis_types=(kind,))):
        ys = jax.device_put(YS, jax.P("data"))
        compiled = jax.jit(lambda *xs: fast(*xs)).lower(RATE, ys).compile()
        result = compiled(RATE, ys)
    assert "jax_ops" in compiled.as_text() and "all-gather" not in compiled.as_text()
    assert result.addressable_shards[0].data.shape == (64, 60)
    assert_same(np.asarray(result), np.asarray(batched(RATE, YS)), 2e-4)


@pytest.mark.parametrize("count", [1, 2000])
def test_optimize_for_refuses_reverse_mode_through_a_while_loop(count):
    root = lambda a: lax.while_loop(
        lambda x: abs(x * x - a) > 1e-4, lambda x: (x + a / x) / 2, 1 + 0 * a
    )
    fast, a = jo.optimize_for(jax.vmap(root)), jnp.full(count, 4.0)
    np.testing.assert_allclose(jax.jvp(fast, (a,), (a,))[1], 1, 1e-3)
    with pytest.raises(ValueError, match=r"lax\.while_loop.*jo\.kernel"):
        jax.grad(lambda a: fast(a).sum())(a)


def test_a_bool_argument_is_negated_by_a_tilde_and_may_be_branched_on():
    negated = jo.optimize_for(lambda x, flag: jnp.where(~flag, x, -x) * (2 if flag else 1))
    assert (negated(1.0, True), negated(1.0, False)) == (-2, 1)
    assert jo.optimize_for(lambda x, flag: x + (flag is True))(1.0, True) == 2


@both_wrappers
def test_a_vmap_with_a_name_keeps_its_items(wrap):
    named = jax.vmap(smooth, (None, 0), axis_name="series")
    (item,) = sizes(wrap(named), RATE, YS)
    assert "float32[60]" in item and "512" not in item


@pytest.mark.parametrize("batch", [(), (64,)])
def test_a_donated_buffer_is_not_copied_for_a_small_update(batch):
    def store(buffer, k, x):
        return buffer.at[k].set(jax.nn.softmax(jnp.sin(x) * jnp.cumsum(jnp.cos(x))))

    fast = jo.optimize_for(jax.vmap(store) if batch else store, donate_argnums=0)
    buffer = jax.ShapeDtypeStruct((*batch, 4096, 512), np.float32)
    lowered = fast.lower(buffer, np.zeros(batch, np.int32), normal(*batch, 512))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < buffer.size


def test_items_that_meet_are_left_to_jax():
    job = jax.vmap(lambda ys: smooth(lax.pmean(ys[0], "series"), ys), axis_name="series")
    fast = jo.optimize_for(job)
    assert "psum reads across a named axis" in str(fast.explain(YS))
    assert_same(with_gradient(fast, (YS,)), with_gradient(job, (YS,)), 2e-4)


def test_explain_finds_a_backward_kernel_and_the_users_line():
    job = jax.grad(lambda rate, ys: jnp.square(batched(rate, ys)).sum())
    fast = jo.optimize_for(job)
    entries = [each for each in fast.explain(RATE, YS).replaced if "512 items" in str(each)]
    assert len(entries) == 2 and all(__file__ in each.source for each in entries)
    only_backward = jo.kernel(jax.grad(lambda rate, ys: batched(rate, ys).sum()))
    assert only_backward.explain(RATE, YS).refused is None


def test_explain_describes_the_call_in_short_lines():
    (entry,) = jo.optimize_for(batched).explain(RATE, YS).replaced
    assert "512 items; lanes: each item has a lane" in str(entry)
    assert "on 512 items, is one kernel" in str(jo.kernel(batched).explain(RATE, YS))
    assert 'schema = "smooth_' in lowered(jo.kernel(batched), RATE, YS)
    turn = lambda xs, _: ([jnp.sin(x) + y for x, y in zip(xs, xs[1:] + xs[:1])], None)
    report = jo.optimize_for(lambda xs: lax.scan(turn, xs, length=100)[0]).explain(
        [jnp.ones(3)] * 100
    )
    assert report.replaced and max(map(len, str(report).splitlines())) < 250


def test_a_loop_on_each_device_of_a_pmap_is_compiled():
    def f(x, ys):
        return lax.scan(lambda x, y: (jnp.tanh(x * y) + jnp.sin(x).mean() / 2 + y, None), x, ys)[0]

    args = normal(2, 64), normal(2, 2000, 64, seed=1) / 9
    fast = jax.pmap(jo.optimize_for(f))
    assert "custom_call @jax_ops" in fast.lower(*args).as_text()
    assert_same(fast(*args), jax.vmap(f)(*args), 1e-4)
    slopes = jax.pmap(jax.grad(lambda *args: jo.optimize_for(f)(*args).sum(), 1))(*args)
    assert_same(slopes, jax.vmap(jax.grad(lambda *args: f(*args).sum(), 1))(*args), 1e-3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"softmax": True}, 1),
        ({"untimed": True}, 3),
        ({"untimed": True, "loops": False}, 2),
    ],
)
def test_a_gpu_gets_no_replacement_unless_asked(monkeypatch, options, expected):
    def model(ys):
        return jax.nn.softmax(ys), jax.nn.standardize(ys), batched(RATE, ys)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    program = jax.make_jaxpr(jo.optimize_for(model, **options))(YS)
    assert str(program).count("jax_ops[") == expected
