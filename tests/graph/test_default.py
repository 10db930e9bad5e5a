"""The back end "default": it finds every spelling of a layer, and leaves look-alikes alone."""

import ast
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from graph.layers import LABELS, PADDING, TRIANGLE, B, G, K, Q, V, W, X, check, names
from support import assert_close, lowered, normal

import jax_ops as jo


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def root(x):
    return jnp.sqrt(x + 1e-5)


NORMS = {
    "var": ("layer_norm", lambda x, g, b: b + g * (x - mean(x)) / root(x.var(-1)[..., None])),
    "standardize": ("layer_norm", lambda x, g, b: jax.nn.standardize(x) * (1 + g)),
    "two axes": ("layer_norm", lambda x, g, b: jax.nn.standardize(x, (1, 2))),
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


def by_index(x, labels):
    return x[jnp.arange(len(labels)), labels]


PICKS = {
    "index": by_index,
    "fill": lambda x, y: picked(x, y)[:, 0],
    "clip": lambda x, y: jnp.take_along_axis(x, y[:, None], -1, mode="clip")[:, 0],
}
LOSSES = {
    "log_softmax": lambda pick: lambda x, y: -pick(jax.nn.log_softmax(x), y),
    "logsumexp": lambda pick: lambda x, y: jax.nn.logsumexp(x, -1) - pick(x, y),
}


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_label_that_is_no_class_has_the_value_and_the_gradient_that_jax_gives(loss, pick):
    logits, labels = normal(32, 21), np.arange(32) % 21
    labels[:4] = 255, -100, 21, -1
    logits[0, -1], logits[4] = -np.inf, -1e9
    check(LOSSES[loss](PICKS[pick]), logits, labels, expected=["cross_entropy"])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_logsumexp_of_a_wholly_masked_row_rounds_as_it_does_in_jax(name):
    def f(x):
        log = x - jax.nn.logsumexp(x, -1, keepdims=True)
        return jnp.exp(log) if name == "softmax" else log

    x = normal(32, 16)
    x[0], x[1], x[2, :5], x[3, :5] = -1e9, np.finfo(np.float32).min, -1e9, -np.inf
    check(f, x, expected=[name])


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
    assert names(unbiased, x, runs=False) == []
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


ATTENTIONS = {
    "jax.nn": lambda q, k, v, m: jax.nn.dot_product_attention(q, k, v, mask=m, is_causal=True),
    "one key head": lambda q, k, v, m: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    "grouped": lambda q, k, v, m: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], bias=v[:1].transpose(0, 2, 1, 3)
    ),
    "one head": lambda q, k, v, m: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "causal": by_hand(lambda s: jnp.where(~TRIANGLE, -jnp.inf, s)),
    "additive": by_hand(lambda s: -1e9 * ~TRIANGLE + s),
    "anticausal": by_hand(lambda s: jnp.where(TRIANGLE.T, s, -1e9)),
    "blind is uniform": by_hand(lambda s: s + jnp.where(PADDING, 0, -1e30)),
    "capped": by_hand(lambda s: jnp.where(PADDING, 1.5 * jnp.tanh(s / 2), -1e9)),
    "dropout by a choice": by_hand(
        after=lambda p: jnp.where(Q.mT[:, :4, :1, :1] + W > 0, 0, p / 0.6)
    ),
    "dropout by a product": by_hand(after=lambda p: p * jnp.where(W > 0, 2.0, 0)),
    "alibi": by_hand(lambda s: jnp.where(TRIANGLE, s, -1e9) - W),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case):
    check(ATTENTIONS[case], Q, K, V, PADDING, expected=["attention"])


def copied_heads(x):
    """As the transformers library repeats heads."""
    b, s, h, d = x.shape
    return jnp.broadcast_to(x.swapaxes(1, 2)[:, :, None], (b, h, 2, s, d)).reshape(b, -1, s, d)


@pytest.mark.parametrize(
    ("queries", "heads", "repeat", "is_dropped"),
    [
        (8, 2, lambda x: jnp.repeat(x, 2, axis=2), True),
        (1, 2, lambda x: copied_heads(x).swapaxes(1, 2), True),
        (1, 1, lambda x: jnp.repeat(x, 4, axis=2), True),
        (8, 2, lambda x: jnp.tile(x, (1, 1, 2, 1)), False),
    ],
)
@pytest.mark.slow
def test_grouped_heads_are_not_repeated(queries, heads, repeat, is_dropped):
    def f(q, k, v, mask):
        return by_hand(lambda s: jnp.where(mask, s, -1e9))(q, repeat(k), repeat(v))

    k, v = (normal(2, 40, heads, 8, seed=seed) for seed in range(2))
    arrays = Q[:, :queries], k, v, normal(2, 4, queries, 40) < 0.5
    check(f, *arrays, expected=["attention"])
    text = jo.optimize_for(f).lower(*arrays).as_text()
    assert bool(re.search("2x(40x4|4x40)x8xf32", text)) != is_dropped


@pytest.mark.parametrize(("groups", "expected"), [((2, 3), "attention"), ((3, 2), "softmax")])
@pytest.mark.slow
def test_grouped_heads_that_are_merged_for_the_softmax(groups, expected):
    def f(q, k, v, bias):
        s = jnp.einsum("btkgd,bskd->btkgs", q.reshape(2, 8, 2, 3, 8), k).reshape(2, 8, 6, 8)
        s = jnp.where(TRIANGLE[:, None], 5 * jnp.tanh(s / 5) + bias, -1e30)
        p = jnp.where(bias > -1, jax.nn.softmax(s) / 0.8, 0).reshape(2, 8, *groups, 8)
        return jnp.einsum("btkgs,bskd->btkgd", p, v)

    arrays = normal(2, 8, 6, 8), K[:, :, :2], V[:, :, : groups[0]], normal(6, 8, seed=4)
    check(f, *arrays, expected=[expected])


def test_merged_heads_with_the_queries_on_the_left():
    def f(q, k, v):
        s = jnp.einsum("bhgtd,bhsd->bhgts", q, k).reshape(2, 6, 8, 9)
        return jnp.einsum("bhgts,bhsd->bhgtd", jax.nn.softmax(s).reshape(2, 2, 3, 8, 9), v)

    k, v = (normal(2, 2, 9, 16, seed=seed) for seed in range(2))
    check(f, normal(2, 2, 3, 8, 16), k, v, expected=["attention"])


@pytest.mark.parametrize("kept", [lambda mask: mask, lambda mask: mask.any(-1, keepdims=True)])
def test_weights_of_padded_queries_that_are_set_to_zero(kept):
    def f(q, k, v, mask):
        weights = jax.nn.softmax(jnp.where(mask, q @ k.mT / 4, -jnp.inf))
        return jnp.where(kept(mask), weights, 0) @ v

    real = np.arange(8) < 6
    check(f, *normal(3, 2, 8, 16), real[:, None] & real, expected=["attention"])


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


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("fill", "low"), [(LOWEST, LOWEST), (-1e9, LOWEST), (-1e9, -np.inf), (-np.inf, LOWEST)]
)
@pytest.mark.slow
def test_a_bias_at_left_padding_competes_with_the_mask(fill, low):
    def f(q, k, v, bias):
        return by_hand(lambda s: jnp.where(TRIANGLE, s + bias, fill))(q, k, v)

    bias = np.where(LEFT_PADDING, 0, low).astype(np.float32)
    check(f, Q, K, V, bias, expected=["attention"])


def test_a_competing_bias_with_a_cap_and_dropout():
    def f(q, k, v, bias):
        def change(s):
            return jnp.where(TRIANGLE, jnp.tanh(s) + bias, LOWEST)

        return by_hand(change, after=lambda p: p * (W > 0) / 0.5)(q, k, v)

    check(f, Q, K, V, np.where(LEFT_PADDING, 0, LOWEST).astype("f"), expected=["attention"])


@pytest.mark.parametrize("low", [LOWEST, -np.inf])
def test_jax_attention_at_left_padding(low):
    def f(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], bias, is_causal=True)

    bias = np.where(LEFT_PADDING, 0, low).astype(np.float32)
    check(f, Q, K, V, bias, expected=["attention"], gradients=low == LOWEST)


def test_left_padding_in_some_members_of_a_vmap():
    def f(q, bias):
        k, v = (x[:, :, :2] for x in (K, V))
        s = jnp.einsum("bthgd,bshd->bhgts", q.reshape(2, 8, 2, 2, 8), k) + bias[:, None]
        return jnp.einsum("bhgts,bshd->bthgd", jax.nn.softmax(jnp.where(TRIANGLE, s, LOWEST)), v)

    def both(g):
        mapped = jax.vmap(g, (None, 0))
        slope = jax.grad(lambda q, biases: jnp.sin(mapped(q, biases)).sum())
        return jax.jit(lambda biases: (mapped(Q, biases), slope(Q, biases)))

    fast, plain = both(jo.optimize_for(f)), both(f)
    left, right = (np.where(m, 0, LOWEST).astype("f") for m in (LEFT_PADDING, np.arange(8) < 5))
    for first in (left, right):
        biases = np.stack(np.broadcast_arrays(first, right, left)[:2])
        assert_close(fast(biases), plain(biases), 1e-4)
    # Both branches would run under a select.
    assert "stablehlo.case" in lowered(jax.vmap(jo.optimize_for(f), (None, 0)), Q, biases)


@pytest.mark.parametrize(("mask", "expected"), [(TRIANGLE, "attention"), (PADDING, "softmax")])
def test_attention_through_logsumexp_is_fused_unless_a_query_may_see_no_key(mask, expected):
    def f(q, k, v):
        s = jnp.where(mask, jnp.einsum("bthd,bshd->bhts", q, k), -1e9)
        return jnp.einsum("bhts,bshd->bthd", jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)), v)

    check(f, Q, K, V, expected=[expected], tol=1e-4)


def test_the_result_of_attention_is_not_transposed_there_and_back():
    report = jo.optimize_for(jax.nn.dot_product_attention).explain(Q, K, V)
    assert "-> float32[2,8,4,8]" in str(report)


@pytest.mark.parametrize("case", ["jax.nn", "causal", "additive"])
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
        ("add comes between the product and the cap", by_hand(lambda s: jnp.tanh(s + W))),
        ("softmax's axis", by_hand(axis=-2)),
        ("is no dropout", by_hand(after=lambda p: jnp.where(TRIANGLE, p, 0.1))),
        ("is no dropout", by_hand(after=lambda p: p * W)),
        ("multiplied by 0.5", by_hand(after=lambda p: jnp.where(TRIANGLE, p / 2, 0))),
        ("after the mask", by_hand(lambda s: jnp.where(PADDING, s, -1e9) + W)),
    ],
)
def test_near_misses_of_attention_are_explained(reason, f):
    report = jo.optimize_for(f).explain(Q, K, V)
    assert "attention" not in [entry.name for entry in report.replaced]
    assert reason in str(report)


def test_layers_are_found_in_a_scan_and_under_vmap():
    def f(x):
        step = jax.checkpoint(lambda h, w: (jax.nn.softmax(jax.nn.silu(h @ w + B)), None))
        return jax.lax.scan(step, x, jnp.stack([W, -W]))[0]

    check(f, X, expected=["dense_silu", "softmax"])
    assert_close(jax.vmap(jo.optimize_for(f))(X), jax.jit(f)(X))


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
    assert sum(array.ndim == 3 for array in fast._shared.values()) == 1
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


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x, w: x @ w, ["dense"]),
        (lambda x, w: jax.vmap(lambda row: w @ jnp.sin(row))(x[:7]), ["dense_transposed"]),
        (lambda x, w: w @ x[0], ["dense_transposed"]),
        (lambda x, w: jnp.sin(x).T @ w, []),
        (lambda x, w: x[:, :40] @ w[:40], []),
    ],
)
@pytest.mark.slow
def test_a_large_product_needs_no_bias(f, expected):
    check(f, normal(260, 260), normal(260, 260, seed=1) / 16, expected=expected, tol=1e-4)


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


def test_it_is_written_from_the_public_interface():
    public = {"jax_ops": ["nn"], "jax_ops.graph": jo.graph.__all__, "jax_ops.nn": jo.nn.__all__}
    files = list(Path(jo.graph.__file__).with_name("_default").glob("*.py"))
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                is_allowed = node.attr == "_replace" or ast.unparse(node.value) == "self"
                assert is_allowed, (path.name, node.attr)
            if isinstance(node, ast.Import):
                assert "jax_ops" not in ast.unparse(node), path.name
            if isinstance(node, ast.ImportFrom) and re.match("jax_ops(?!.*_default)", node.module):
                taken = {alias.name for alias in node.names}
                assert taken <= set(public.get(node.module, ())), (path.name, node.module)


def test_the_loss_and_biased_attention_are_differentiated_inside_shard_map():
    def f(q, bias, labels):
        y = by_hand(lambda s: jnp.where(TRIANGLE, s + bias, -1e9))(q, q, q)
        return LOSSES["logsumexp"](by_index)(y.reshape(-1, 8), labels.ravel()).reshape(labels.shape)

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P("i"), "out_specs": jax.P("i")}
    arrays = Q, np.where(LEFT_PADDING, 0, LOWEST).astype("f"), np.arange(64).reshape(2, 32) % 9
    assert names(f, *arrays) == ["attention", "cross_entropy"]
    fast, plain = (
        jax.jit(jax.value_and_grad(lambda *xs, g=g: g(*xs).sum()))
        for g in (jax.shard_map(jo.optimize_for(f), **specs), f)
    )
    assert_close(fast(*arrays), plain(*arrays), 1e-4)
