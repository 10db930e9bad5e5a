"""What a function asks of JAX beyond its values is honoured, or else left to JAX."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, strict
from jax import lax
from jax.experimental import checkify
from jax.extend.random import define_prng_impl
from jax.scipy.linalg import cho_factor, cho_solve
from support import normal

import jax_ops as jo
from jax_ops._compiler.flatten.primitives import PRIMITIVES, Facts


def test_a_custom_vmap_rule_is_used():
    mean = jax.custom_batching.custom_vmap(lambda x: x)
    mean.def_vmap(lambda size, batched, x: (jnp.broadcast_to(x.mean(0), x.shape), True))
    with pytest.warns(UserWarning, match="custom_vmap"):
        assert jax.vmap(jo.kernel(lambda x: x - mean(x)))(jnp.arange(3.0)).tolist() == [-1, 0, 1]


def test_a_parameter_that_the_table_does_not_list_is_not_dropped():
    with (
        mock.patch.dict(PRIMITIVES, rev=Facts(rule=PRIMITIVES["rev"].rule)),
        pytest.raises(jo.BuildError, match=r"does not honour dimensions=\(0,\) of rev"),
    ):
        strict(lambda x: x[::-1])(normal(3))
    rounded = lambda x: jnp.dot(x, x, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
    assert "precision" in jo.kernel(rounded).explain(normal(3, 3)).refused


def test_settings_and_keys_of_the_generator():
    def draw(key):
        with jax.threefry_partitionable(False):
            return jax.random.bits(key, (3,))

    assert_same(strict(draw)(jax.random.key(0)), jax.jit(draw)(jax.random.key(0)))
    impl = define_prng_impl(
        key_shape=(2, 2),
        seed=lambda seed: seed.astype(np.uint32) + np.arange(4, dtype=np.uint32).reshape(2, 2),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 2, 2)),
        random_bits=lambda key, width, shape: jnp.full(shape, key[0, 1], f"uint{width}"),
        fold_in=lambda key, data: key + data,
    )
    with pytest.warns(UserWarning, match=r"key whose data has shape \(2, 2\)"):
        data = jo.kernel(lambda seed: jax.random.key_data(jax.random.key(seed, impl=impl)))(10)
    assert data.tolist() == [[10, 11], [12, 13]]


def test_checkify_looks_inside():
    kernel = strict(lambda x, i: jnp.sqrt(x[i]))
    checked = checkify.checkify(kernel, errors=checkify.index_checks)
    assert "out-of-bounds" in checked(jnp.ones(5), jnp.int32(9))[0].get()
    assert checked(jnp.ones(5), jnp.int32(4))[0].get() is None
    slope = checkify.checkify(jax.grad(kernel), errors=checkify.div_checks)
    assert "division by zero" in slope(jnp.zeros(5), jnp.int32(4))[0].get()


def test_under_a_derivative_the_value_is_the_rules():
    hard = jax.custom_vjp(lambda x: jnp.round(x))
    hard.defvjp(lambda x: (x, None), lambda _, g: (g,))
    soft = jax.custom_jvp(lambda x: jnp.round(x))
    soft.defjvp(lambda xs, dots: (xs[0], dots[0]))
    for rule in (hard, soft):
        kernel = strict(lambda x, rule=rule: jnp.stack([2 * rule(x)]))
        assert kernel(1.25)[0] == 2
        assert jax.value_and_grad(lambda x, kernel=kernel: kernel(x)[0] ** 2)(1.25) == (6.25, 10)


def test_effects_and_named_axes_in_a_backward_rule():
    seen, synchronised, noisy = [], jax.custom_vjp(lambda x: x), jax.custom_vjp(lambda x: x)
    synchronised.defvjp(lambda x: (x, None), lambda _, g: (lax.pmean(g, "i"),))
    noisy.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g) or g,))
    kernel, x = jo.kernel(lambda x: synchronised(x) ** 2), jnp.arange(3.0)
    with pytest.warns(UserWarning, match="psum"):
        assert jax.vmap(jax.grad(kernel), axis_name="i")(x).tolist() == [2, 2, 2]
    with pytest.warns(UserWarning, match="debug_callback"):
        assert jax.grad(jo.kernel(lambda x: 3 * noisy(x)))(1.0) == 3
    jax.effects_barrier()
    assert seen == [3]


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defvjp_with_logs"), reason="this JAX has no logs")
def test_the_logs_of_a_backward_rule():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp_with_logs(lambda x: (2 * x, None), lambda _, g: ((2 * g,), {"cotangent": g}))
    with pytest.warns(UserWarning, match="logs"):
        assert jax.vjp(jo.kernel(lambda x: double(x)), 1.0)[1].with_logs(3.0)[1] == {"cotangent": 3}


def test_a_callback_that_raises_is_called_by_nothing_and_fails_only_what_needs_it():
    called = []

    def report(n):
        called.append(n)
        raise ValueError("it diverged")

    both = lambda n: (lax.cond(n > 100, lambda: jax.pure_callback(report, n, n), lambda: n), 2 * n)
    assert strict(both)(jnp.int32(1)) == (1, 2)
    assert strict(lambda n: both(n)[1])(jnp.int32(200)) == 400
    with pytest.raises(Exception, match="report raised an error: it diverged"):
        jax.block_until_ready(strict(both)(jnp.int32(200)))
    assert not called


def test_a_rule_sees_the_sum_for_a_shared_weight_that_passes_beside_an_item():
    def slope(backward):
        rule = jax.custom_vjp(lambda w, x: (w, x))
        rule.defvjp(lambda w, x: ((w, x), None), lambda _, g: (backward(g[0]), g[1]))
        kernel = strict(lambda w, x: jnp.multiply(*rule(w, x)))
        return jax.grad(lambda w: jax.vmap(kernel, (None, 0))(w, jnp.ones(6)).sum())

    assert slope(lambda g: jnp.clip(g, -1, 1))(1.0) == 1
    assert slope(lambda g: g + 1)(1.0) == 7
    # A linear rule gives the same for each item apart, and so stays in the kernel.
    assert slope(lambda g: -2 * g)(1.0) == -12 and calls(slope(lambda g: -2 * g), 1.0) == 1


def test_an_item_of_an_inner_vmap_that_ends_early_has_a_gradient():
    step = lambda s: (s[0] - 1, s[1] + s[0] ** 0.5)
    roots = jax.vmap(lambda x: lax.while_loop(lambda s: s[0] > 0, step, (x, 0 * x))[1])
    slopes = jax.grad(lambda x: strict(roots)(x).sum())(jnp.array([0.5, 2.5]))
    np.testing.assert_allclose(slopes, np.cumsum(0.5 / np.sqrt([0.5, 1.5, 2.5]))[::2], 1e-5)


@pytest.mark.parametrize("rate", [2.0, 0.5])
def test_a_gradient_neither_overflows_nor_vanishes_before_it_is_scaled(rate):
    growth = strict(lambda rate, ys: lax.scan(lambda p, y: (p * rate * y, None), 1.0, ys)[0])
    slope = jax.vmap(jax.grad(lambda rate: jnp.log(growth(rate, jnp.ones(125)))))
    np.testing.assert_allclose(slope(jnp.array([1, rate])), [125, 125 / rate], 1e-4)


def test_a_while_loop_in_a_jvp_rule():
    def series(term, x):
        going = lambda state: jnp.exp(-x * state[0]) > 1e-7
        return lax.while_loop(going, lambda s: (s[0] + 1, s[1] + term(s[0])), (0.0, 0.0))[1]

    total = jax.custom_jvp(lambda x: 1 / (1 - jnp.exp(-x)))
    total.defjvp(
        lambda xs, dots: (total(*xs), series(lambda k: -k * jnp.exp(-xs[0] * k) * dots[0], *xs))
    )
    np.testing.assert_allclose(
        jax.grad(jo.kernel(total))(0.5), -np.exp(-0.5) / (1 - np.exp(-0.5)) ** 2, 1e-4
    )


def test_arguments_results_and_errors_are_as_under_jit():
    def scaled(x, scale=1.0):
        return x * scale

    shifted = functools.wraps(scaled)(
        lambda offset, *args, **kwargs: offset + scaled(*args, **kwargs)
    )
    assert strict(shifted)(100.0, 3.0, scale=2.0) == 106
    unmapped = jax.vmap(strict(lambda w, x: 2 * w + jnp.zeros_like(x)), (None, 0), None)
    assert unmapped(jnp.arange(3.0), jnp.ones((5, 3))).tolist() == [0, 2, 4]
    project = strict(lambda x, a: x - a.T @ cho_solve(cho_factor(a @ a.T), a @ x))
    assert project(jnp.arange(3.0), jnp.zeros((0, 3))).tolist() == [0, 1, 2]
    leaked = []

    def my_model(x):
        leaked.append(jnp.exp(x))

    jo.kernel(my_model)(1.0)
    with pytest.raises(jax.errors.UnexpectedTracerError, match="was my_model"):
        jnp.log(leaked[0])


@pytest.mark.slow
def test_a_schema_kernel_reads_its_globals_again_after_clear_caches():
    factor = 2
    op = strict("scaled(x: T) -> T")(lambda x: factor * x)
    assert (op(1.0), jax.jvp(op, (1.0,), (1.0,))[1]) == (2, 2)
    factor = 3
    jax.clear_caches()
    assert (op(1.0), jax.jvp(op, (1.0,), (1.0,))[1]) == (3, 3)


def test_a_full_disk_is_not_called_our_bug(tmp_path, monkeypatch):
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\necho "fatal error: No space left on device" >&2\nexit 1\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.warns(UserWarning, match="No space left") as told:
        assert jo.kernel(lambda x: 2.125 * x)(1.0) == 2.125
    assert "bug" not in str(told[0].message)
