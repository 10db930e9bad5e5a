"""The layers of Flax, under the default back end and under a pass."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from graph.layers import PADDING, B, G, K, Q, V, X, check, names
from support import assert_close, example, normal

import jax_ops as jo

ROWS = normal(2, 3)


def applied(module):
    """A Linen norm as a function of its input and weights."""
    return lambda x, g, b: module.apply({"params": {"scale": g, "bias": b}}, x)


def nnx_norm(kind):
    def f(x, g, b):
        layer = kind(8, rngs=nnx.Rngs(0))
        layer.scale[...] = g
        if kind is nnx.LayerNorm:
            layer.bias[...] = b
        return layer(x)

    return f


NORMS = {
    "nnx": ("layer_norm", nnx_norm(nnx.LayerNorm)),
    "linen": ("layer_norm", applied(linen.LayerNorm())),
    "two passes": ("layer_norm", applied(linen.LayerNorm(use_fast_variance=False))),
    "nnx rms": ("rms_norm", nnx_norm(nnx.RMSNorm)),
    "linen rms": ("rms_norm", applied(linen.RMSNorm())),
}


@pytest.mark.parametrize("case", NORMS)
def test_norms(case):
    check(NORMS[case][1], X, G, B, expected=[NORMS[case][0]])


def flax_mask(padding):
    return nnx.combine_masks(nnx.make_causal_mask(jnp.ones((2, 8))), padding)


ATTENTIONS = {
    "no mask": lambda q, k, v, m: nnx.dot_product_attention(q, k, v),
    "nnx": lambda q, k, v, m: nnx.dot_product_attention(q, k, v, mask=flax_mask(m)),
    "linen": lambda q, k, v, m: linen.dot_product_attention(q, k, v, mask=flax_mask(m)),
    "one query": lambda q, k, v, m: linen.dot_product_attention(q[:1, :1], k[:1], v[:1]),
    "bias alone": lambda q, k, v, m: nnx.dot_product_attention(q, k, v, v.transpose(0, 2, 1, 3)),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case):
    check(ATTENTIONS[case], Q, K, V, PADDING, expected=["attention"])


@pytest.mark.parametrize("case", ["nnx", "linen"])
def test_a_causal_mask_is_never_built(case):
    text = jo.optimize_for(ATTENTIONS[case]).lower(Q, K, V, PADDING).as_text()
    assert "8x8xi1>" not in text and "<8x8xf32>" not in text


class Block(nnx.Module):
    def __init__(self, **options):
        options["rngs"] = nnx.Rngs(0)
        self.norm = nnx.LayerNorm(8, **options)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, **options)
        self.up, self.down = nnx.Linear(8, 40, **options), nnx.Linear(40, 8, **options)

    def __call__(self, x):
        x = x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(x)))


def block(**options):
    shapes = nnx.eval_shape(lambda: Block(**options))
    return jax.tree.map(lambda x: jnp.asarray(normal(*x.shape) / 3, x.dtype), shapes)


IN_A_BLOCK = ["attention", *["dense"] * 5, "dense_gelu", "layer_norm"]


def test_a_block_whose_weights_are_arguments():
    check(lambda model, x: model(x), block(), X, expected=IN_A_BLOCK, tol=1e-4)


def test_a_block_whose_weights_are_constants():
    check(block(), X, expected=IN_A_BLOCK, tol=1e-4)


def test_a_block_in_bfloat16():
    model, x = block(dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
    check(model, x, expected=IN_A_BLOCK, tol=0.06, gradients=False)


def test_options_switch_patterns_off():
    assert names(block(), X, attention=False, dense=False, norms=False) == ["softmax"]
    with pytest.raises(jo.graph.BackendError, match="dense must be True or False, not 'no'"):
        names(jnp.sin, X, dense="no")


@pytest.mark.parametrize("is_shared", [True, False])
def test_attention_with_dropout_has_the_same_bits(is_shared):
    def f(x, key):
        options = {"dropout_rng": key, "dropout_rate": 0.3, "broadcast_dropout": is_shared}
        return linen.dot_product_attention(x, K, V, mask=PADDING, **options)

    check(f, Q, jax.random.key(0), expected=["attention"])


def test_batch_norm_folds_into_nnx_layers():
    rngs, images = nnx.Rngs(0), 3 * normal(4, 6, 6, 3) + 1
    model = nnx.Sequential(
        nnx.Conv(3, 6, (3, 3), rngs=rngs),
        nnx.BatchNorm(6, momentum=0.1, rngs=rngs),
        nnx.Linear(6, 6, use_bias=False, rngs=rngs),
        nnx.BatchNorm(6, momentum=0.1, rngs=rngs),
    )
    nnx.jit(lambda m: m(images))(model)
    model.eval()
    fast = jo.optimize_for(model, example("fold_batch_norm").FOLD)
    assert_close(fast(images), jax.jit(model.__call__)(images), 1e-4)
    text = fast.lower(images).as_text()
    assert "rsqrt" not in text and "multiply" not in text and text.count("stablehlo.add") == 2


def test_folding_is_skipped_for_weights_that_are_arguments():
    model = linen.Sequential([linen.Dense(4), linen.BatchNorm(use_running_average=True)])
    variables = jax.tree.map(lambda x: x + 0.5, jax.jit(model.init)(jax.random.key(0), ROWS))
    fold = example("fold_batch_norm").FOLD
    fast = jo.optimize_for(model.apply, fold)
    assert "has no value" in fast.explain(variables, ROWS).missed[0].reason
    closed = jo.optimize_for(lambda x: model.apply(variables, x), fold)
    assert closed.explain(ROWS).replaced
    assert_close(closed(ROWS), fast(variables, ROWS))


def test_an_updated_module_does_not_answer_by_batch_size():
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    fast, before = jo.optimize_for(model), model(ROWS)
    fast(ROWS)
    model.kernel[...] *= 2
    assert_close(fast(ROWS), before)
    with pytest.raises(RuntimeError, match=r"a weight of Linear, of shape \(3, 4\), has changed"):
        fast(ROWS[:1])
