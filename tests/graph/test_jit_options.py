"""What lets optimize_for stand where jax.jit does."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_close, lowered, normal

import jax_ops as jo

X = normal(4, 3)


def scaled(x, rate, *, sign=1.0):
    return x * rate if rate > 0 and sign > 0 else -x


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 1},
        {"static_argnums": {1}},
        {"static_argnames": "rate"},
        {"static_argnames": iter(["rate"])},
    ],
)
def test_a_static_float_may_come_by_position_or_by_name(options):
    fast = jo.optimize_for(lambda x, rate: scaled(x, rate), **options)
    assert_close([fast(X, 2.0), fast(X, rate=3.0), fast(X, -1.0)], [2 * X, 3 * X, -X])


def test_numbers_count_from_the_end_and_mix_with_names():
    fast = jo.optimize_for(scaled, static_argnums=-1, static_argnames=["sign"])
    assert_close([fast(X, 2.0, sign=1.0), fast(X, 2.0, sign=-1.0)], [2 * X, -X])


def test_a_static_int_is_not_taken_for_an_equal_float():
    fast = jo.optimize_for(jnp.asarray, static_argnums=0)
    assert [fast(1).dtype, fast(1.0).dtype] == [jnp.int32, jnp.float32]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"static_argnames": "rat"}, ValueError, "rat"),
        ({"donate_argnums": 5}, ValueError, "donate_argnums"),
        ({"static_argnums": 1, "donate_argnums": 1}, ValueError, "cannot intersect"),
        ({"static_argnums": 0}, TypeError, "neither an array nor hashable"),
    ],
)
def test_wrong_choices_are_errors(options, error, text):
    with pytest.raises(error, match=text):
        jo.optimize_for(scaled, **options)(X, 1.0)


@pytest.mark.parametrize("options", [{"donate_argnums": 2}, {"donate_argnames": "cache"}])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_donated_cache_is_updated_in_place(options, by_name):
    def write(other, row, cache):
        return {"keys": cache["keys"].at[row].set(other[0] + X[0])}

    other, keys = jnp.ones((4, 3)), jnp.zeros((4, 3))
    fast, address = jo.optimize_for(write, **options), keys.unsafe_buffer_pointer()
    new = fast(other, 2, cache={"keys": keys}) if by_name else fast(other, 2, {"keys": keys})
    assert keys.is_deleted() and not other.is_deleted()
    assert new["keys"].unsafe_buffer_pointer() == address
    assert_close(new["keys"][1:3], jnp.stack([0 * X[0], 1 + X[0]]))


def test_an_equinox_model_is_an_argument():
    def loss(layer, x, gain):
        return gain * jnp.sin(layer(x, x, x)).sum()

    layer = eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0, impl="rbg"))
    fast, x = jo.optimize_for(loss), normal(8, 8)
    found, expected = (eqx.filter_jit(eqx.filter_grad(f))(layer, x, 2.0) for f in (fast, loss))
    assert_close(found, expected, 1e-4)
    # A float outside the module is still traced.
    assert fast.lower(layer, x, 2.0).as_text() == fast.lower(layer, x, 3.0).as_text()
    assert "attention" in [entry.name for entry in fast.explain(layer, x, 2.0).replaced]


@pytest.mark.parametrize(
    ("policy", "linears", "attentions"),
    [
        ("dots_saveable", 1, 1),
        ("dots_with_no_batch_dims_saveable", 1, 2),
        ("nothing_saveable", 2, 2),
    ],
)
def test_a_checkpoint_policy_sees_replaced_products(policy, linears, attentions):
    def block(w, b, x):
        h = jax.nn.gelu(x @ w + b).reshape(1, 64, 2, 64)
        return jnp.sin(jax.nn.dot_product_attention(h, h, h)).sum()

    loss = jax.checkpoint(block, policy=getattr(jax.checkpoint_policies, policy))
    arrays = normal(128, 128) / 16, normal(128), normal(64, 128)
    fast = jax.value_and_grad(jo.optimize_for(loss))
    ops = re.findall(r'\bop = "(\w+)"', lowered(fast, *arrays))
    assert (ops.count("linear"), ops.count("attention")) == (linears, attentions)
    assert_close(jax.jit(fast)(*arrays), jax.jit(jax.value_and_grad(block))(*arrays), 1e-3)


def test_explain_lists_the_heavy_operations_that_are_left():
    def f(x, w):
        y = jax.nn.relu(x @ w + w[0])
        return jax.lax.map(lambda row: jnp.convolve(row, w[0]), y @ w)

    report = jo.optimize_for(f, runs=False).explain(X, X[:3])
    assert [entry.name for entry in report.replaced] == ["dense_relu"]
    assert [miss.name for miss in report.missed] == ["loops", "dot_general", "conv_general_dilated"]
    assert "3 left alone" in str(report) and "float32[4,3] and float32[3,3]" in str(report)
    assert "test_jit_options.py" in report.missed[1].source
