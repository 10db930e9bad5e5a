"""Programs that each take one particular schedule give JAX's answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, strict
from jax import lax
from support import normal


def agrees(function, *args, having, tol=1e-5):
    """`having` is what marks the schedule in the source."""
    assert having in strict(function).explain(*args).source
    assert_same(strict(function)(*args), jax.jit(function)(*args), tol)


@pytest.mark.slow
def test_a_lane_that_is_done_takes_the_next_item(monkeypatch, tmp_path):
    def walk(key, start, limit):
        def step(state):
            k, x, path = state
            x = x + jax.random.normal(jax.random.fold_in(key, k), (2,))
            return k + 1, x, jnp.maximum(path, abs(x).sum() * jnp.arange(20))

        scale, going = jnp.cos(start).sum(), lambda state: abs(state[1]).max() < limit
        k, x, path = lax.while_loop(going, step, (0, start, jnp.zeros(20)))
        return k, x * scale, path, k > 9

    # Some take no step, and the last vector is not full.
    count = 4 * 64 * len(jax.devices()) * 64 + 5
    args = jax.random.split(jax.random.key(0), count), 2 * normal(count, 2), 4.0
    monkeypatch.setenv("JAX_OPS_DUMP", str(tmp_path))
    ours, plain = (jax.vmap(f, (0, 0, None))(*args) for f in (strict(walk), walk))
    assert "= following" in next(tmp_path.glob("*/*-vectorise.txt")).read_text()
    same = np.asarray(ours[0] == plain[0])  # A rounding may decide a step.
    assert same.mean() > 0.999
    assert_same(*([np.asarray(y)[same] for y in each] for each in (ours, plain)), 1e-4)


def test_dear_scalar_operations_share_a_vector(x64):
    def forward(move, emissions):
        step = lambda a, e: (jax.nn.logsumexp(a[:, None] + move, 0) + e, jnp.tanh(a[:2]) ** a[2])
        return lax.scan(step, jnp.ones(3), emissions)

    args = normal(3, 3, dtype=float), abs(normal(20, 3, dtype=float))
    agrees(forward, *args, having="gen::pack", tol=1e-12)


@pytest.mark.parametrize("reverse", [False, True])
def test_what_is_no_part_of_a_recurrence_has_lanes(reverse):
    def simulate(rate, keys, ys):
        def step(state, x):
            (v, total, largest), (key, y) = state, x
            new = rate * v + jax.random.uniform(key)
            return (new, total - jnp.log(v) * y, jnp.maximum(largest, new)), (jnp.exp(-new), v, y)

        return lax.scan(step, (1.0, 0.0, 0.0), (keys, ys), reverse=reverse)

    agrees(simulate, 0.5, jax.random.split(jax.random.key(0), 75), normal(75), having="F32 v")


@pytest.mark.parametrize("steps", [4, 5])
def test_the_gradient_of_a_stencil_that_swaps_its_states(steps):
    def wave(speed, u):
        def step(state, _):
            u, before = state
            around = jnp.roll(u, 1, 0) + jnp.pad(u[:, 1:], ((0, 0), (0, 1))) - 2 * u
            return (2 * u - before + speed * around, u), around[0, 0]

        (u, before), corners = lax.scan(step, (u, 0.5 * u), length=steps)
        return (u * before).sum() + corners.sum()

    args = 0.1 * normal(24, 50), normal(24, 50, seed=1)
    agrees(jax.value_and_grad(wave, (0, 1)), *args, having=f"< {steps // 2};", tol=1e-4)


def test_rows_of_three_are_gathered_and_added_to():
    def forces(x, near):
        energy = lambda x: jnp.sin(((x[:, None] - x[near]) ** 2).sum(-1)).sum()
        return lax.fori_loop(0, 3, lambda _, x: x - 1e-3 * jax.grad(energy)(x), x)

    near = np.random.default_rng(0).integers(-300, 300, (300, 5), np.int32)
    agrees(forces, normal(300, 3), near, having="gen::put<true>", tol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_tables_of_groups_are_looked_up_and_added_to(dtype, x64):
    def loss(tables, groups, y):
        looked_up = (table.at[k].get(mode="fill", fill_value=1) for table, k in zip(tables, groups))
        return ((sum(looked_up) - y) ** 2).sum()

    sizes, rng = (3, 7, 20, 90, 3000), np.random.default_rng(0)
    tables, y = [normal(size, dtype=dtype) for size in sizes], normal(1003, dtype=dtype)
    slopes = jax.value_and_grad(loss)
    kernel, plain = strict(slopes), jax.jit(slopes)
    # Some lie outside their table, and some count from its end.
    drawn = [rng.integers(-2, size + 2, len(y)) for size in sizes]
    source = kernel.explain(tables, drawn, y).source
    assert "InShortTable" in source and "InTable" in source
    ramps = [np.arange(len(y)) // 2 + size - 500 for size in sizes]
    for groups in (drawn, [np.sort(k) for k in drawn], [-np.sort(-k) for k in drawn], ramps):
        assert_same(kernel(tables, groups, y), plain(tables, groups, y), 1e3 * np.finfo(dtype).eps)


def test_additions_to_an_array_in_turn_share_one_pass():
    def deposit(grid, x):
        cell, part = jnp.floor(x).astype(int), x % 1
        return grid.at[cell].add(1 - part).at[cell + 1].add(part)

    args = normal(200), 70 * normal(5001)
    agrees(deposit, *args, having="gen::put<true>", tol=1e-4)
    assert strict(deposit).explain(*args).source.count("gen::put<true>") == 2


@pytest.mark.slow
def test_a_long_loop_keeps_its_state_in_place():
    def function(x):
        def step(state):
            k, a, b, c = state
            for _ in range(420):
                a = abs(a * 0.9 - b) + c
            return k + 1, a / 9, state[1], c

        return lax.while_loop(lambda state: state[0] < 5 * state[3], step, (0, x, -x, abs(x)))

    x = normal(19)
    assert "part1" in strict(function).explain(x[0]).source
    assert_same(jax.vmap(strict(function))(x), jax.vmap(function)(x), 1e-3)


@pytest.mark.slow
def test_a_long_sort_is_stable():
    def both(x, flags):
        return jnp.argsort(x), lax.sort((flags, x, jnp.arange(len(x))), num_keys=2)

    x = np.round(3 * normal(333))
    x[::50], x[7::60], x[11::70] = np.nan, np.inf, -0.0
    for ours, plain in zip(*(jax.tree.leaves(f(x, x > 0)) for f in (strict(both), both))):
        np.testing.assert_array_equal(ours, plain)


def test_a_long_sort_of_bytes():
    x = np.random.default_rng(0).integers(-128, 128, 128, np.int8)
    np.testing.assert_array_equal(strict(jnp.sort)(x), np.sort(x))
