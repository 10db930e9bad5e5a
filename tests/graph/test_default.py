"""The back end "default": it finds every spelling of a layer, and leaves look-alikes alone."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import assert_close, lowered, normal

import jax_ops as jo

# Square, so that a mistaken axis would not show as a mistaken shape.
X, G, B, W = normal(2, 8, 8) + 0.5, normal(8), normal(8, seed=1), normal(8, 8) / 3
LABELS = np.arange(16).reshape(2, 8) % 7
Q, K, V = (normal(2, 8, 4, 8, seed=seed) for seed in range(3))
TRIANGLE = np.tri(8, dtype=bool)
# The second sequence is all padding, so each of its queries sees no key.
PADDING = np.arange(8) < np.array([5, 0])[:, None, None, None]


def names(f, *args, **options):
    return sorted(entry.name for entry in jo.optimize_for(f, **options).explain(*args).replaced)


def check(f, *args, expected, tol=2e-5, gradients=True):
    fast = jo.optimize_for(f)
    report = fast.explain(*args)
    assert sorted(entry.name for entry in report.replaced) == sorted(expected), report

    def results(g):
        if not gradients:
            return g(*args)
        y, pull_back = jax.vjp(g, *args)
        pulled = pull_back(normal(*y.shape, seed=9).astype(y.dtype))
        return y, [dx for dx in jax.tree.leaves(pulled) if dx.dtype != jax.float0]

    assert_close(*jax.jit(lambda: (results(fast), results(f)))(), tol)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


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


def root(x):
    return jnp.sqrt(x + 1e-5)


NORMS = {
    "nnx": ("layer_norm", nnx_norm(nnx.LayerNorm)),
    "linen": ("layer_norm", applied(linen.LayerNorm())),
    "two passes": ("layer_norm", applied(linen.LayerNorm(use_fast_variance=False))),
    "var": ("layer_norm", lambda x, g, b: b + g * (x - mean(x)) / root(x.var(-1)[..., None])),
    "standardize": ("layer_norm", lambda x, g, b: jax.nn.standardize(x) * (1 + g)),
    "two axes": ("layer_norm", lambda x, g, b: jax.nn.standardize(x, (1, 2))),
    "nnx rms": ("rms_norm", nnx_norm(nnx.RMSNorm)),
    "linen rms": ("rms_norm", applied(linen.RMSNorm())),
    "power": ("rms_norm", lambda x, g, b: g * ((mean(x * x) + 1e-3) ** -0.5 * x) + b),
}


@pytest.mark.parametrize("case", NORMS)
def test_norms(case):
    check(NORMS[case][1], X, G, B, expected=[NORMS[case][0]])


def shifted_exp(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


def picked(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)


SOFTMAXES = {
    "jax.nn": ("softmax", lambda x, _: jax.nn.softmax(x / 0.7)),
    "by hand": ("softmax", lambda x, _: (e := shifted_exp(x)) * (1 / e.sum(-1)[..., None])),
    "logsumexp": ("softmax", lambda x, _: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))),
    "log": ("log_softmax", lambda x, _: jax.nn.log_softmax(x)),
    "optax": ("cross_entropy", optax.softmax_cross_entropy_with_integer_labels),
    "one row": (
        "cross_entropy",
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x[:1], y[:1]),
    ),
    "picked": ("cross_entropy", lambda x, y: -picked(jax.nn.log_softmax(x), y - 3).mean()),
    "indexed": ("cross_entropy", lambda x, y: jax.nn.log_softmax(x[0])[jnp.arange(8), y[0]]),
    "one hot": (
        "cross_entropy",
        lambda x, y: optax.softmax_cross_entropy(x, jax.nn.one_hot(y - 1, 8)),
    ),
}


@pytest.mark.parametrize("case", SOFTMAXES)
def test_softmax_and_cross_entropy(case):
    check(SOFTMAXES[case][1], X, LABELS, expected=[SOFTMAXES[case][0]])


def tanh_gelu(z, cubic=0.044715):
    return 0.5 * z * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (z + cubic * z * z * z)))


DENSE = {
    "relu": ("dense_relu", lambda x, w, b: jax.nn.relu(b + x @ w)),
    "gelu": ("dense_gelu", lambda x, w, b: jax.nn.gelu(jnp.einsum("oi,bti->bto", w, x) + b)),
    "by hand": ("dense_gelu", lambda x, w, b: tanh_gelu((x.reshape(-1, 8) @ w + b).reshape(-1))),
    "erf": ("dense_gelu_exact", lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False)),
    "gated": ("dense_silu", lambda x, w, b: jax.nn.silu(x @ w) * x),
    "columns": ("dense", lambda x, w, b: w @ x[0] + b[:, None]),
    "other constant": ("dense", lambda x, w, b: tanh_gelu(x @ w + b, 0.0447)),
    "shared": ("dense", lambda x, w, b: jax.nn.relu(z := x @ w + b) + z),
}


@pytest.mark.parametrize("case", DENSE)
def test_dense_layers(case):
    check(DENSE[case][1], X, W, B, expected=[DENSE[case][0]])


def test_maximum_keeps_its_slope_at_zero():
    check(
        lambda x, b: jnp.maximum(x @ W + b, 0),
        X * (X[..., :1] > 0),
        0 * B,
        expected=["dense_maximum"],
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_constants_are_compared_in_their_own_precision(dtype):
    def unbiased(x):
        x = x.astype(jnp.float32)
        return (x - mean(x)) / root(x.var(-1, ddof=1, keepdims=True))

    x, w = (jax.ShapeDtypeStruct((n, 4096), dtype) for n in (2, 4096))
    assert names(unbiased, x) == []
    assert names(lambda x, w: tanh_gelu(x @ w), x, w) == ["dense_gelu"]
    assert names(lambda x, w: jax.nn.gelu(x @ w, False), x, w) == ["dense_gelu_exact"]


def test_a_cast_between_half_types_is_kept():
    x = jnp.asarray(X * 1e5, jnp.bfloat16)
    check(lambda x: jax.nn.softmax(x.astype("float16")), x, expected=["softmax"], gradients=False)


def by_hand(change=lambda s: s, axis=-1, after=lambda p: p):
    def f(q, k, v, *_):
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
        return after(jax.nn.softmax(change(q @ k.mT / jnp.sqrt(8)), axis)) @ v

    return f


def flax_mask(padding):
    return nnx.combine_masks(nnx.make_causal_mask(jnp.ones((2, 8))), padding)


ATTENTIONS = {
    "jax.nn": lambda q, k, v, m: jax.nn.dot_product_attention(q, k, v, mask=m, is_causal=True),
    "no mask": lambda q, k, v, m: nnx.dot_product_attention(q, k, v),
    "one key head": lambda q, k, v, m: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    "grouped": lambda q, k, v, m: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], bias=v[:1].transpose(0, 2, 1, 3)
    ),
    "nnx": lambda q, k, v, m: nnx.dot_product_attention(q, k, v, mask=flax_mask(m)),
    "linen": lambda q, k, v, m: linen.dot_product_attention(q, k, v, mask=flax_mask(m)),
    "one query": lambda q, k, v, m: linen.dot_product_attention(q[:1, :1], k[:1], v[:1]),
    "one head": lambda q, k, v, m: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "causal": by_hand(lambda s: jnp.where(~TRIANGLE, -jnp.inf, s)),
    "additive": by_hand(lambda s: -1e9 * ~TRIANGLE + s),
    "anticausal": by_hand(lambda s: jnp.where(TRIANGLE.T, s, -1e9)),
    "blind is uniform": by_hand(lambda s: s + jnp.where(PADDING, 0, -1e30)),
    "bias alone": lambda q, k, v, m: nnx.dot_product_attention(q, k, v, v.transpose(0, 2, 1, 3)),
    "alibi": by_hand(lambda s: jnp.where(TRIANGLE, s, -1e9) - W),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case):
    check(ATTENTIONS[case], Q, K, V, PADDING, expected=["attention"])


LEFT_PADDING = np.arange(8) >= np.array([3, 8])[:, None, None, None]


@pytest.mark.parametrize(
    "hide",
    [
        lambda s: jnp.where(LEFT_PADDING, jnp.where(TRIANGLE, s, -jnp.inf), -jnp.inf),
        lambda s: s + np.where(LEFT_PADDING, 0, -np.inf),
        lambda s: jnp.where(PADDING, s, -jnp.inf) + W,
    ],
)
def test_a_query_whose_scores_are_all_minus_infinity_gets_nan(hide):
    def f(*arrays):
        return jnp.nan_to_num(by_hand(hide)(*arrays), nan=100)

    check(f, Q, K, V, expected=["attention"], gradients=False)


def test_the_result_of_attention_is_not_transposed_there_and_back():
    report = jo.optimize_for(jax.nn.dot_product_attention).explain(Q, K, V)
    assert "-> float32[2,8,4,8]" in str(report)


@pytest.mark.parametrize("case", ["jax.nn", "nnx", "linen", "causal", "additive"])
def test_a_causal_mask_is_never_built(case):
    text = jo.optimize_for(ATTENTIONS[case]).lower(Q, K, V, PADDING).as_text()
    assert "8x8xi1>" not in text and "<8x8xf32>" not in text


@jax.custom_jvp
def leaky_gradient(x):
    return jax.nn.relu(x)


leaky_gradient.defjvps(lambda t, y, x: t)


def rewrapped(f):
    g = jax.custom_jvp(f)
    g.defjvps(lambda t, y, x: t)
    return g


LOOK_ALIKES = {
    "batch norm": ("not along the last", lambda x: jax.nn.standardize(x, 1)),
    "unbiased": ("not the variance", lambda x: (x - mean(x)) / root(x.var(-1, ddof=1)[..., None])),
    "eps outside": ("no value is", lambda x: x / (jnp.sqrt(mean(x**2)) + 1e-5)),
    "uncentred": ("no value is", lambda x: x / root(x.var(-1, keepdims=True))),
    "crossed": ("no value is", lambda x: x / root(mean(x**2)).mT),
    "stopped": ("", lambda x: x / jax.lax.stop_gradient(root(mean(x**2)))),
    "rounded": ("", lambda x: x / root(mean(x**2)).astype(jnp.bfloat16)),
    "softmax axis": ("not along the last", lambda x: jax.nn.softmax(x, 1)),
    "softmax one": ("not divided", lambda x: (e := shifted_exp(x)) / (1 + e.sum(-1)[..., None])),
    "where": ("leaves positions out", lambda x: jax.nn.softmax(x, where=TRIANGLE)),
    "crossed sum": ("not divided", lambda x: (e := shifted_exp(x)) / e.sum(-1)[:, None]),
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_look_alikes_stay(case):
    reason, f = LOOK_ALIKES[case]
    report = jo.optimize_for(f).explain(X)
    assert not report.replaced and reason in str(report)


@pytest.mark.parametrize(
    "activation",
    [leaky_gradient, *map(rewrapped, (jax.nn.relu, jax.jit(jax.nn.relu), jax.nn.silu))],
)
def test_an_activation_with_a_users_derivative_is_not_fused(activation):
    assert names(lambda x, w: activation(x @ w + B), X, W) == ["dense"]


@pytest.mark.parametrize(
    ("reason", "f"),
    [
        ("set to -5", by_hand(lambda s: jnp.where(TRIANGLE, s, -5.0))),
        ("tanh comes between", by_hand(lambda s: 30 * jnp.tanh(s / 30))),
        ("softmax's axis", by_hand(axis=-2)),
        ("dropout", by_hand(after=lambda p: jnp.where(TRIANGLE, p, 0))),
        ("after the mask", by_hand(lambda s: jnp.where(PADDING, s, -1e9) + W)),
    ],
)
def test_near_misses_of_attention_are_explained(reason, f):
    report = jo.optimize_for(f).explain(Q, K, V)
    assert "attention" not in [entry.name for entry in report.replaced]
    assert reason in str(report)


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


def test_layers_are_found_in_a_scan_and_under_vmap():
    def f(x):
        step = jax.checkpoint(lambda h, w: (jax.nn.softmax(jax.nn.silu(h @ w + B)), None))
        return jax.lax.scan(step, x, jnp.stack([W, -W]))[0]

    check(f, X, expected=["dense_silu", "softmax"])
    assert_close(jax.vmap(jo.optimize_for(f))(X), jax.jit(f)(X))


def test_options_switch_patterns_off():
    assert names(block(), X, attention=False, dense=False, norms=False) == ["softmax"]
    with pytest.raises(jo.graph.BackendError, match="dense must be True or False, not 'no'"):
        names(jnp.sin, X, dense="no")


@pytest.mark.parametrize("transposed", [False, True])
def test_constant_weights_are_packed_once(transposed):
    w, b, x = jnp.asarray(normal(300, 230) / 16), normal(230), normal(2, 7, 300)
    stored = w.T if transposed else w

    def f(x):
        return jax.nn.gelu(x @ (stored.T if transposed else stored) + b)

    check(f, x, expected=["dense_gelu_packed"])
    unpacked = ["dense_gelu" + "_transposed" * transposed]
    assert names(f, x, pack=False) == names(f, x[0, :1]) == names(f, normal(600, 300)) == unpacked
    fast = jo.optimize_for(f)
    assert_close(jax.vmap(fast)(x), fast(x))
    assert sum(array.ndim == 3 for array in fast._derived.values()) == 1
    program = fast.lower(x).compile().as_text()
    assert "linear_packed" in program and " transpose(" not in program
    assert "jax_ops" not in lowered(fast, x, platform="cuda")


def test_a_weight_that_is_stored_transposed_is_read_where_it_lies():
    def f(x, w, b):
        return jax.nn.silu(x @ w.T + b)

    arrays = normal(2, 300), normal(230, 300) / 16, normal(230)
    check(f, *arrays, expected=["dense_silu_transposed"])
    fast = jo.optimize_for(f)
    assert "[300,230]" not in fast.lower(*arrays).compile().as_text()
    assert "jax_ops" not in lowered(fast, *arrays, platform="cuda")


def test_a_packed_weight_stays_on_its_device():
    w = jax.device_put(normal(300, 230), jax.devices()[2])
    assert jo.optimize_for(lambda x: x @ w)(normal(7, 300)).devices() == w.devices()


def test_layers_are_found_inside_shard_map():
    w, found = normal(300, 230) / 16, []

    def f(x):
        return jax.nn.softmax(jax.nn.gelu(jax.nn.standardize(x) @ w) * jnp.cos(w[0]))

    def fast(x):
        found.extend(names(f, x))
        return jo.optimize_for(f)(x)

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(fast, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert_close(*jax.jit(lambda x: (mapped(x), f(x)))(normal(16, 300)))
    assert found == ["dense_gelu", "layer_norm", "softmax"]


def test_float64_keeps_its_precision(x64):
    def f(x, w):
        return jax.nn.log_softmax(jax.nn.gelu(jax.nn.standardize(x) @ w))

    arrays = X.astype(np.float64), W.astype(np.float64)
    check(f, *arrays, expected=["layer_norm", "dense_gelu", "log_softmax"], tol=1e-11)


def test_explicit_shardings_and_symbolic_shapes_are_left_alone():
    fast = jo.optimize_for(jax.nn.softmax)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), np.float32)
    assert_close(jax.export.export(jax.jit(fast))(shape).call(W), jax.nn.softmax(W))
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("i"))
        assert "explicit mesh axis" in str(fast.explain(x))
        assert_close(fast(x), jax.nn.softmax(x))


def test_keys_and_dropout_pass_through():
    def f(key, x):
        return linen.dot_product_attention(x, x, x, dropout_rng=key, dropout_rate=0.5)

    check(lambda x: f(jax.random.key(0), x), Q, expected=["softmax"], gradients=False)
    assert "dropout" in str(jo.optimize_for(f).explain(jax.random.key(0), Q))
