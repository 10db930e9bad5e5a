"""What a forward pass keeps for the backward one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, check_gradient, strict
from jax import lax
from support import lowered, normal

import jax_ops as jo


def guarded(x, ys):
    """Forward mode is finite here, and reverse mode is NaN where y is negative."""
    step = lambda total, y: (total + jnp.where(y > 0, jnp.sqrt(x * y), 0), None)
    return lax.scan(step, x, ys)[0], jnp.argmax(ys)


def test_one_kernel_gives_both():
    def both(f):
        loss = lambda x, ys: (lambda y, at: (jnp.sin(y), at))(*f(x, ys))
        return jax.vmap(jax.value_and_grad(loss, (0, 1), has_aux=True), (None, 0))

    args = np.float32(2), abs(normal(9, 20))
    # The second call is the same kernel, in a branch for cotangents that are far from 1.
    assert len(set(re.findall(r"guarded_\w+", lowered(both(strict(guarded)), *args)))) == 1
    assert_same(both(strict(guarded))(*args), both(guarded)(*args), 1e-4)


def test_a_result_that_is_not_mapped_stays_so_beside_a_gradient():
    loss = strict(lambda x, ys: (guarded(x, ys)[0], x > 1))
    both = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0), ((0, None), 0))
    assert jax.eval_shape(both, 2.0, normal(9, 20))[0][1].shape == ()


def test_forward_mode_keeps_its_own_meaning():
    slope = lambda f: jax.jvp(lambda x: f(x, normal(20))[0], (np.float32(2),), (np.float32(1),))
    assert np.isfinite(slope(guarded)[1])
    assert_same(slope(strict(guarded)), slope(guarded))


def test_a_backward_rule_that_is_not_linear_sees_the_true_cotangent():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    kernel = strict(lambda x: lax.scan(lambda y, _: (clipped(y), None), x, length=100)[0])
    assert jax.grad(lambda x: 5 * kernel(x))(2.0) == 1

    # That of a shared argument is the sum over the items, and that of an item's own is its own.
    def gradient(function):
        batched = jax.vmap(strict(function), (None, 0))
        return jax.grad(lambda w: batched(w, jnp.full(5, 2.0)).sum())

    assert gradient(lambda w, x: clipped(w) * x)(3.0) == 1
    assert gradient(lambda w, x: clipped(w * x) * 2)(3.0) == 10
    assert calls(gradient(lambda w, x: clipped(w * x) * 2), 3.0) == 1


def test_a_maximum_that_a_loop_keeps_still_finds_its_element():
    def function(w, xs):
        def step(h, x):
            # Only the forward pass reads the product twice, so only the backward one would fuse it.
            product = h * x
            largest = jnp.max(product + w) + jnp.zeros(2).at[np.arange(8) % 2].max(w * x + h)[0]
            return jnp.tanh(h + largest), (product, w * x)

        return lax.scan(step, w, xs)

    check_gradient(function, normal(9, 8), normal(9, 20, 8), tol=1e-3)


def normed(x, w):
    return x * w * lax.rsqrt(jnp.mean(x * x)), jnp.argmax(x)


@pytest.mark.parametrize("function", [normed, lambda x, w: jax.nn.softmax(x)])
@pytest.mark.slow
def test_a_backward_pass_over_rows_takes_the_sums_or_the_result(function):
    args, batched = (normal(5, 300), normal(300)), jax.vmap(strict(function), (0, None))
    assert "_bwd_" in lowered(jax.grad(lambda *xs: jax.tree.leaves(batched(*xs))[0][0, 0]), *args)
    check_gradient(function, *args, in_axes=(0, None))


@pytest.mark.slow
def test_the_next_order_goes_through_what_was_kept():
    def second(f):
        slope = jax.grad(lambda x: jnp.sin(f(x, normal(300))[0]).sum())
        return jax.grad(lambda x: jnp.square(slope(x)).sum())(normal(300) + 1)

    assert_same(second(strict(normed)), second(normed), 1e-4)


def test_a_rule_of_the_author_comes_first():
    op = jo.kernel("length(x: T[d]) -> T", strict=True)(lambda x: jnp.sqrt(jnp.sum(x * x)))
    op.def_vjp(lambda inputs, y, dy: (2 * inputs[0],))
    np.testing.assert_array_equal(jax.grad(op)(normal(300)), 2 * normal(300))


def test_a_half_type_is_not_rounded_by_being_kept():
    def decayed(rates):
        return lax.scan(lambda h, rate: (jnp.exp(rate) * h + 1, None), jnp.float32(0), rates)[0]

    # In bfloat16 each factor would be 1.
    rates = jnp.full((16, 400), -0.001, jnp.bfloat16)
    got = jax.grad(lambda x: jax.vmap(strict(decayed))(x).sum())(rates)
    due = jax.vmap(jax.grad(decayed))(rates.astype(jnp.float32))
    np.testing.assert_allclose(np.float32(got), due, 0.02)
