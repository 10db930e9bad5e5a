import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.layers import names
from support import assert_close, normal

import jax_ops as jo


def on_grid(*shape, axis=0, seed=0):
    """Weights, and what rounding makes of them. `axis` is the one that a product sums along."""
    integers = np.random.default_rng(seed).integers(-126, 127, shape)
    np.moveaxis(integers, axis, 0)[0] = 127
    scales = normal(*np.max(integers, axis, keepdims=True).shape) / 2000
    error = np.where(integers == 127, 0, 0.4)
    return np.float32((integers + error) * scales), np.float32(integers * scales)


X, B = normal(2, 3, 260), normal(300)
WEIGHTS, ROUNDED = zip(on_grid(260, 300), on_grid(260, 20, 15, seed=1), on_grid(300, 260, axis=1))
TOKENS = np.int32([[0, 299, -1], [300, -400, 64]])
CASES = {
    "layer": (lambda w, x: jax.nn.gelu(x @ w[0] + B), X, ["dense_gelu_int8"]),
    "maximum": (lambda w, x: jnp.maximum(x @ w[0], 0), X, ["dense_maximum_int8"]),
    "on the left": (lambda w, x: w[2] @ x + B, X[0, 0], ["dense_int8"]),
    "merged": (
        lambda w, x: [jax.nn.silu(x @ w[0] + B), jnp.einsum("khd,btk->bhtd", w[1], x), x @ w[2].T],
        X,
        ["dense_merged_int8"],
    ),
    "in a loop": (
        lambda w, x: jax.lax.map(lambda row: row @ w[0], x),
        X,
        ["dense_int8"],
    ),
    "in a branch of a while loop": (
        lambda w, x: jax.lax.while_loop(
            lambda state: state[0] < 3,
            lambda state: (
                state[0] + 1,
                jax.lax.cond(state[0] > 0, lambda y: y + x @ w[0], lambda y: y + B, state[1]),
            ),
            (0, jnp.zeros((2, 3, 300))),
        ),
        X,
        ["dense_int8"],
    ),
    "tied, at one token": (
        lambda w, i: jnp.asarray(w[2])[i] @ w[2].T,
        np.int32(-7),
        ["dense_int8", "lookup_int8"],
    ),
    "tied": (
        lambda w, i: [e := jnp.take(w[2], i, axis=0), jnp.asarray(w[2])[i], e[0] @ w[2].T],
        TOKENS,
        ["dense_int8", "lookup_int8", "lookup_int8"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_those_of_the_rounded_weights(case):
    f, x, expected = CASES[case]
    weights = jax.device_put(WEIGHTS)
    fast = jo.optimize_for(lambda x: f(weights, x), int8=True)
    assert sorted(entry.name for entry in fast.explain(x).replaced) == expected
    assert_close(fast(x), jax.jit(f)(ROUNDED, x), 2e-5)
    held = jax.tree.leaves(fast.lower(x).in_avals)
    assert all(aval.dtype == jnp.int8 for aval in held if aval.size > 1 << 16)


def test_the_gradient_is_that_of_the_rounded_model():
    def loss(w, x):
        return (jnp.tanh(x @ w[0]) * (x @ w[2].T)).sum()

    fast = jo.optimize_for(lambda x: loss(WEIGHTS, x), int8=True)
    assert_close(jax.jit(jax.grad(fast))(X), jax.jit(jax.grad(loss, 1))(ROUNDED, X), 1e-4)


def test_weights_that_are_cast_to_a_half_type():
    w = jnp.asarray(WEIGHTS[0])
    fast = jo.optimize_for(lambda x: x @ w.astype(x.dtype), int8=True)
    x = X.astype(jnp.bfloat16)
    assert fast(x).dtype == x.dtype
    assert_close(fast(x), x.astype(np.float32) @ ROUNDED[0], 1e-2)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x, w: x @ w, "neither factor is constant"),
        (lambda x, w: x @ WEIGHTS[0][:, :100], "too small or too narrow"),
        (lambda x, w: jnp.dot(X, WEIGHTS[0]), "both factors are constant"),
    ],
)
def test_explain_tells_why_a_weight_stays(f, reason):
    report = jo.optimize_for(f, int8=True).explain(X, WEIGHTS[0])
    assert not any("int8" in entry.name for entry in report.replaced)
    assert [reason in miss.reason for miss in report.missed if miss.name == "int8"] == [True]


def test_it_is_off_by_default_and_spares_tables_that_are_not_tied():
    assert names(lambda x: x @ WEIGHTS[0], X[0]) == ["dense"]
    f = lambda i: jnp.take(WEIGHTS[2], i, axis=0) @ WEIGHTS[0]
    assert names(f, TOKENS, int8=True) == ["dense_int8"]


@pytest.mark.parametrize("make", [jnp.array, np.array])
def test_the_float_weights_can_be_freed(make):
    w, b = make(WEIGHTS[0]), make(B)
    fast = jo.optimize_for(
        lambda x, add=False: jnp.add(x[0, 0, 0], w) if add else x @ w + b, int8=True
    )
    fast(X)
    assert [fast.free_replaced_weights(), fast.free_replaced_weights()] == [w.nbytes, 0]
    assert_close([fast(X), fast(X[0])], [X @ ROUNDED[0] + B, X[0] @ ROUNDED[0] + B], 2e-5)
    with pytest.raises(RuntimeError, match=r"weight of shape \(260, 300\) that has been deleted"):
        fast(X, add=True)


def test_slices_of_stacked_weights_are_shared_and_freed():
    stacked, rounded = on_grid(2, 260, 260, axis=1)
    stacked = jnp.asarray(stacked)

    def f(w, x, factor=1):
        first, second = jnp.unstack(w)
        return x @ (factor * first) @ second

    fast = jo.optimize_for(lambda x, factor=1: f(stacked, x, factor), int8=True)
    assert_close([fast(X), fast(X, 2)], [f(rounded, X), f(rounded, X, 2)], 2e-4)
    assert fast.free_replaced_weights() == stacked.nbytes
    assert_close(fast(X[0]), f(rounded, X[0]), 2e-4)
    with pytest.raises(Exception, match="deleted"):
        fast(X, 3)


def test_indexing_a_freed_table_names_the_fix():
    table = jnp.asarray(WEIGHTS[2])
    fast = jo.optimize_for(lambda i: table[i] @ table.T, int8=True)
    fast(TOKENS)
    fast.free_replaced_weights()
    with pytest.raises(RuntimeError, match="free_replaced_weights"):
        fast(TOKENS[0])
