"""Loops and branches whose items disagree, and their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, check, check_gradient, lanes_for, strict, with_gradient
from jax import lax
from support import normal, run_python

import jax_ops as jo


def spiral(rate, start, steps):
    def step(state):
        k, x = state
        return k + 1, jnp.stack([x[0] * jnp.cos(rate) - x[1] * rate, jnp.sin(x[0] * rate) + x[1]])

    return lax.while_loop(lambda state: state[0] < steps, step, (0, start))[1]


def spiral_by_scan(rate, start, steps, most):
    """The same in a form that JAX can differentiate."""

    def step(x, k):
        moved = jnp.stack([x[0] * jnp.cos(rate) - x[1] * rate, jnp.sin(x[0] * rate) + x[1]])
        return jnp.where(k < steps, moved, x), None

    return lax.scan(step, start, jnp.arange(most))[0]


def test_reverse_mode_through_a_while_loop_of_any_length(x64):
    # Around the lengths at which the states are kept in one, two and three levels.
    steps = np.array([0, 1, 2, 255, 256, 257, 512, 700, 65_535, 65_536, 65_537, 66_000, 5])
    rates = 3 / (steps + 3.0)
    reference = lambda *args: spiral_by_scan(*args, 66_000)
    check_gradient(spiral, rates, normal(13, 2, dtype=float), steps, reference=reference, tol=1e-8)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.slow
def test_a_while_loop_has_second_derivatives(outer, x64):
    def second(function):
        return outer(jax.grad(lambda rate: function(rate, jnp.array([1.0, 0.5]), 300)[1]))(0.01)

    assert_same(second(strict(spiral)), second(lambda *args: spiral_by_scan(*args, 300)), 1e-8)


def test_passing_max_steps_is_an_error_and_no_truncation():
    gradient = jax.vmap(jax.grad(lambda *args: strict(spiral, max_steps=20)(*args).sum()))
    gradient = jax.jit(gradient)
    args = np.float32([0.1, 0.2]), normal(2, 2)
    due = jax.vmap(jax.grad(lambda *args: spiral_by_scan(*args, 20).sum()))(
        *args, np.array([20, 3])
    )
    assert_same(gradient(*args, np.array([20, 3])), due)
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"spiral.*more than max_steps=20"
    ):
        gradient(*args, np.array([21, 3])).block_until_ready()


def test_a_masked_lane_neither_spins_nor_leaks_a_nan():
    def halvings(x):
        # For x <= 0 this loop would never end, and the root would be NaN.
        def positive():
            return jnp.sqrt(lax.while_loop(lambda y: y < 100, lambda y: 2 * y, x))

        return lax.cond(x > 0, positive, lambda: x * x)

    x = np.float32([3, -1, 0, 70, -0.5, 200, 1e-3])
    values, slopes = jax.vmap(jax.value_and_grad(strict(halvings)))(x)
    factors = np.float32([64, 1, 1, 2, 1, 1, 2**17])
    due = np.where(x > 0, np.sqrt(abs(x) * factors), x * x)
    np.testing.assert_allclose(values, due, rtol=1e-6)
    np.testing.assert_allclose(slopes, np.where(x > 0, due / (2 * x + (x == 0)), 2 * x), rtol=1e-6)


def test_a_state_that_has_no_part_in_the_gradient_is_left_out_of_it():
    def root(a):
        def step(state):
            x, _, time = state
            new = (x + a / x) / 2 + 0 * time
            # The error ends as 0, where its slope is infinite, and nextafter has no slope at all.
            return new, jnp.linalg.norm(new - x), jnp.nextafter(time, 9)

        return lax.while_loop(lambda state: state[1] > 0, step, (jnp.ones(2), 1.0, 1.0))[0].sum()

    with jax.numpy_dtype_promotion("strict"):
        slopes = jax.grad(strict(root))(np.float32([4, 16]))
    np.testing.assert_allclose(slopes, [1 / 4, 1 / 8], rtol=1e-5)


def bookkeeping(x, at):
    """Long arrays that are updated in place under masks, swapped, and read before and after."""

    def step(k, state):
        a, b, total = state
        before = a
        a = lax.switch(
            at[k] % 3,
            [
                lambda: a.at[at[k]].set(b[k]),
                lambda: a.at[k].add(a[at[k]] / 2),
                lambda: a[::-1] * 0.5,
            ],
        )
        b = lax.cond(a[k] > 0, lambda: b.at[at[k] // 2].add(before[k + 1]), lambda: b)
        return b, a, total + before[at[k]] * a[0]

    return lax.fori_loop(0, len(at), step, (x, jnp.cos(x), x[0]))


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_arrays_that_a_loop_updates(lanes):
    with lanes_for(lanes):
        check_gradient(
            bookkeeping, normal(9, 40), np.random.default_rng(0).integers(0, 40, (9, 30))
        )


def test_lanes_that_agree_on_an_index_and_lanes_that_do_not():
    def walk(table, row, start, steps):
        def step(state):
            k, row = state
            return k + 1, (row * 0.5 + 1).at[k].add(table[k] * row[k - 1])

        return lax.while_loop(lambda state: state[0] < start + steps, step, (start, row))[1]

    # The first vector of items agrees while its lanes leave one by one, and the last never does.
    starts, steps = np.maximum(np.arange(75) - 64, 0), np.arange(75) % 9
    with lanes_for("items"):
        check(walk, normal(20), normal(75, 20), starts, steps, in_axes=(None, 0, 0, 0))


def test_what_no_step_changes_is_computed_before_the_loop():
    def decay(rates, xs):
        return lax.scan(lambda h, x: (jnp.tanh(rates) * h + x, None), xs[0], xs)[0]

    with lanes_for("items"):
        source = (
            strict("decay(rates: T[n], xs: T[k, n]) -> T[n]")(decay)
            .explain(normal(9, 40), normal(9, 30, 40))
            .source
        )
    assert source.index("jo::tanh") < source.index("< 30;")
    check_gradient(decay, normal(3, 40), normal(3, 30, 40))


def test_an_update_in_a_loop_does_not_touch_the_rest_of_its_array():
    def scrambled(x):
        return lax.fori_loop(0, 5000, lambda k, y: y.at[7 * k % 5000].set(y[k] * x[k] + 1), x).sum()

    kernel = strict(scrambled)
    for function in (kernel, strict(jax.grad(scrambled))):
        lines = [
            line for line in function.explain(normal(5000)).source.splitlines() if "< 5000;" in line
        ]
        assert {len(line) - len(line.lstrip()) for line in lines} == {4}  # None is inside a loop.
    check_gradient(scrambled, normal(3, 5000) / 2)


def test_a_loop_that_vmap_has_batched_inside_the_kernel():
    def function(rates, steps):
        return jax.vmap(spiral, (0, None, 0))(rates, jnp.ones(2), steps)

    def reference(rates, steps):
        return jax.vmap(lambda r, n: spiral_by_scan(r, jnp.ones(2), n, 9))(rates, steps)

    steps = np.random.default_rng(0).integers(0, 9, (7, 3))
    check_gradient(function, normal(7, 3) / 4, steps, reference=reference)


@pytest.mark.parametrize(("length", "reverse"), [(30_011, True), (40_000, False)])
@pytest.mark.slow
def test_a_long_scan_is_differentiated_in_chunks(length, reverse, x64):
    def function(decay, xs):
        step = lambda state, x: (decay * state + jnp.tanh(x + state[::-1]) / 100,) * 2
        return lax.scan(step, jnp.ones(2), xs, reverse=reverse)

    check_gradient(function, np.array([0.9, 0.5, 0.95]), normal(3, length, dtype=float), tol=1e-8)


@pytest.mark.slow
def test_the_gradient_of_a_million_steps_takes_little_memory():
    code = """
        import resource, jax, jax.numpy as jnp, numpy as np, jax_ops as jo
        def decay(rate, x):
            return jax.lax.scan(lambda x, _: (x - 1e-6 * rate * x, None), x, length=10**6)[0].sum()
        jax.config.update("jax_enable_x64", True)
        args = np.ones(64), np.ones((64, 3))
        run = jax.jit(jax.vmap(jax.grad(jo.kernel(decay, strict=True)))).lower(*args).compile()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        np.testing.assert_allclose(run(*args), -3 / np.e, rtol=1e-5)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code)) < 50_000  # In kB. One thread's states would take 190 MB.


def test_without_a_kernel_a_while_loop_still_has_reverse_mode():
    def function(rate, steps):
        return spiral(rate, jnp.fft.fft(jnp.array([rate, 1.0]), 1000)[::500].real, steps)

    def reference(rate, steps):
        return spiral_by_scan(rate, jnp.array([rate + 1, rate - 1]), steps, 300)

    args = np.float32([0.01, 0.02]), np.array([300, 4])
    with pytest.warns(UserWarning, match="fft"):
        ours = with_gradient(jax.vmap(jo.kernel(function)), args)
    assert_same(ours, with_gradient(jax.vmap(reference), args), 1e-3)


def test_a_half_type_is_rounded_where_a_loop_carries_it():
    def precision(x):
        return lax.while_loop(lambda e: x + e / 2 != x, lambda e: e / 2, x)

    x = jnp.bfloat16([1, 3, 100])
    check(precision, x, tol=1e-9)
    np.testing.assert_array_equal(strict(precision)(x[0]), jnp.finfo(jnp.bfloat16).eps)
