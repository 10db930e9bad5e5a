"""The embedding lookup, its row-sparse gradient, and the updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sparse.cases import FAILED, untidy_rows
from support import assert_close, example, normal

from jax_ops.sparse import RowSparse, adam_update, embedding, embedding_grad, sgd_update

IDS = np.array([[3, 0], [3, 6]])


def test_lookup_and_both_gradients():
    table, dy = normal(8, 5), normal(2, 2, 5)
    rows, pullback = jax.vjp(lambda table: embedding(table, IDS), table)
    expected = np.zeros_like(table)
    np.add.at(expected, IDS, dy)
    assert_close(rows, table[IDS])
    assert_close((*pullback(dy), embedding_grad(table, IDS, dy).to_dense()), [expected] * 2)
    assert_close(jax.vmap(embedding, (None, 0))(table, IDS), table[IDS])


def test_lookup_to_second_order_over_a_batch_of_tables():
    def hessians(look_up):
        return jax.jit(jax.vmap(jax.hessian(lambda table: jnp.sin(look_up(table, IDS)).sum())))

    tables = normal(2, 8, 2)
    assert_close(hessians(embedding)(tables), hessians(lambda table, ids: table[ids])(tables))


@pytest.mark.parametrize("bad", [-1, 8])
def test_an_id_out_of_range_is_an_error(bad):
    with pytest.raises(FAILED, match=f"embedding: indices.1. is {bad}, .* for 8 rows"):
        jax.jit(embedding)(normal(8, 5), np.array([0, bad])).block_until_ready()
    grad = RowSparse(normal(1, 5), [bad], (8, 5))
    with pytest.raises(FAILED, match="out of range for 8 rows"):
        jax.jit(sgd_update)(normal(8, 5), grad, 0.1).block_until_ready()


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-6), (jnp.bfloat16, 1e-2)])
def test_sgd(dtype, tol):
    grad, dense = untidy_rows()
    table = normal(5, 3, dtype=dtype)
    updated = sgd_update(table, grad, 0.5)
    assert updated.dtype == dtype
    assert_close(updated, table - 0.5 * dense, tol)


def test_adam_is_optax_on_the_touched_rows():
    table = expected = normal(8, 19)
    touched = np.isin(np.arange(8), IDS)[:, None]
    mu, nu = np.where(touched, 0, table), np.where(touched, 0, table**2)
    untouched = mu, nu
    optimiser = optax.adam(0.1, b1=0.8)
    state = optimiser.init(table)

    @jax.jit
    def both(tables, state, cotangent, step):
        grad = embedding_grad(tables[0], IDS, cotangent)
        ours = adam_update(*tables, grad, step, 0.1, b1=0.8)
        return ours, optimiser.update(grad.to_dense(), state)

    for step in (1, 2, 3):
        cotangent = normal(2, 2, 19, seed=step)
        (table, mu, nu), (change, state) = both((table, mu, nu), state, cotangent, step)
        expected = expected + change
    assert_close(
        (table, mu, nu), (expected, state[0].mu + untouched[0], state[0].nu + untouched[1])
    )


def test_updates_are_in_place():
    grad, _ = untidy_rows()
    arrays = [jnp.ones((5, 3)) + k for k in range(3)]
    pointers = [x.unsafe_buffer_pointer() for x in arrays]
    updated = jax.jit(adam_update, donate_argnums=(0, 1, 2))(*arrays, grad, 1, 0.1)
    assert [x.unsafe_buffer_pointer() for x in updated] == pointers


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_table_may_be_a_ref(transform):
    def step(table):
        return sgd_update(table, embedding_grad(table, IDS, embedding(table, IDS)), 0.25)

    table = normal(8, 5)
    ref = jax.new_ref(jnp.array(table))
    assert transform(step)(ref) is None
    assert_close(ref[...], table * (1 - np.bincount(IDS.ravel(), minlength=8)[:, None] / 4))


def test_adam_keeps_float32_moments_for_a_half_table():
    grad = RowSparse(np.full((1, 3), 1e-3, np.float16), [1], (2, 3))
    table, mu, nu = np.ones((2, 3), np.float16), *np.zeros((2, 2, 3), np.float32)
    updated = jax.jit(adam_update)(table, mu, nu, grad, 1, 0.125)
    assert [x.dtype for x in updated] == [np.float16, np.float32, np.float32]
    assert updated[0][:, 0].tolist() == [1, 0.875]
    with pytest.raises(TypeError, match=r"nu is float16, .* jnp.zeros\(table.shape, jnp.float32"):
        adam_update(table, mu, 0 * table, grad, 1, 0.125)


def test_adam_has_a_derivative_where_gradient_and_moments_are_zero():
    def total(data):
        table, mu, nu = jnp.zeros((3, 2, 1))
        return adam_update(table, mu, nu, RowSparse(data, [1], (2, 1)), 1, 0.1, eps=0.5)[0].sum()

    # The first step is -0.1 g / (|g| + eps).
    assert_close(jax.jit(jax.grad(total))(np.zeros((1, 1), np.float32)), np.array([[-0.2]]))


def test_adam_checks_traced_settings():
    grad, table = untidy_rows()
    update = jax.jit(lambda t, step, b2: adam_update(t, t + 1, t**2, grad, step, 0.1, b2=b2))
    for step, b2 in [(0, 0.9), (-1, 0.9), (1, 1.0), (2, -0.5)]:
        with pytest.raises(FAILED, match="adam_update: step counts from 1, and b1 and b2 must"):
            jax.block_until_ready(update(table, step, b2))


def test_updates_to_second_order_and_under_vmap():
    grad, _ = untidy_rows()
    touched = np.isin(np.arange(5), [0, 3])[:, None]

    def ours(table, data):
        g = grad.with_data(data)
        return adam_update(sgd_update(table, g, 0.3), table, table**2, g, 2, 0.1)[0]

    def plain(table, data):
        g = jnp.zeros((5, 3)).at[grad.indices[:3]].add(data[:3])
        mu, nu = 0.9 * table + 0.1 * g, 0.999 * table**2 + 0.001 * g**2
        step = 0.1 * mu / (1 - 0.9**2) / (jnp.sqrt(nu / (1 - 0.999**2)) + 1e-8)
        return table - 0.3 * g - jnp.where(touched, step, 0)

    def transformed(f):
        hessian = jax.hessian(lambda *args: jnp.sin(f(*args)).sum(), (0, 1))
        return lambda t, d: (
            hessian(t, d),
            jax.vmap(f, (None, 0))(t, jnp.stack([d, 2 * d])),
            jax.vmap(f, (0, None))(jnp.stack([t, 2 * t]), d),
        )

    args = normal(5, 3) + 3, grad.data
    assert_close(jax.jit(transformed(ours))(*args), jax.jit(transformed(plain))(*args), 1e-4)


def test_bad_updates():
    grad, table = untidy_rows()
    with pytest.raises(ValueError, match=r"grad has shape \(5, 3\), but the table has \(4, 3\)"):
        sgd_update(table[:4], grad, 0.1)
    with pytest.raises(TypeError, match="grad must be a RowSparse"):
        sgd_update(table, table, 0.1)
    with pytest.raises(TypeError, match="learning_rate must be a scalar, not a function"):
        sgd_update(table, grad, lambda step: 0.1)
    with pytest.raises(ValueError, match="embedding: the table has no rows"):
        embedding(table[:0], [0])
    with pytest.raises(ValueError, match="step counts from 1"):
        adam_update(table, table + 0, table + 0, grad, 0, 0.1)


@pytest.mark.slow
def test_graph_convolution_learns_the_karate_club():
    first, last, accuracy = example("graph_convolution").train()
    assert last < first / 10
    assert accuracy > 0.9
