from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, lowered, normal

from jax_ops.nn import dot_product_attention

B, T, S, N, D = 2, 150, 203, 4, 21
LOWEST = np.finfo(np.float32).min
HIDDEN = np.float32(-0.7 * -float(LOWEST))  # The score that jax.nn gives a hidden key.


def qkv(t=T, s=S, heads=N, key_heads=N, width=D, batch=B):
    """A cotangent, then the query, key and value."""
    queries, keys = (batch, t, heads, width), (batch, s, key_heads, width)
    return [normal(*shape, seed=i) for i, shape in enumerate((queries, queries, keys, keys))]


def with_grads(function, cotangent, *args):
    def run(cotangent, *args):
        y, pull = jax.vjp(function, *args)
        return y, *pull(cotangent)

    return jax.jit(run)(cotangent, *args)


def by_hand(
    dout,
    q,
    k,
    v,
    bias=None,
    *,
    mask=True,
    is_causal=False,
    scale=None,
    local_window_size=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    soft_cap=None,
    dropout_mask=True,
    dropout_rate=0,
):
    """The result and its gradients, in NumPy's float64."""
    dout, q, k, v = (np.float64(x).transpose(0, 2, 1, 3) for x in (dout, q, k, v))
    groups, scale = q.shape[1] // k.shape[1], scale or q.shape[-1] ** -0.5
    k, v = k.repeat(groups, 1), v.repeat(groups, 1)
    t, s = np.ogrid[: q.shape[2], : k.shape[2]]
    seen = mask & ((s <= t) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        seen = seen & (t - left <= s) & (s <= t + right)
    if key_value_seq_lengths is not None:
        seen = seen & (s < key_value_seq_lengths[:, None, None, None])
    scores, slopes = scale * q @ k.mT, 1
    if soft_cap:
        scores, slopes = soft_cap * np.tanh(scores / soft_cap), np.cosh(scores / soft_cap) ** -2
    scores = scores + (0 if bias is None else np.float64(bias))
    scores = np.where(seen, scores, np.float64(HIDDEN))
    void = (scores == -np.inf).all(-1, keepdims=True)
    scores = np.where(void, 0, scores)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    if query_seq_lengths is not None:
        p *= t < query_seq_lengths[:, None, None, None]
    factors = dropout_mask / (1 - dropout_rate)
    dp = factors * (dout @ v.mT)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * (seen & ~void)

    def ungrouped(x):
        return x.reshape(len(x), -1, groups, *x.shape[2:]).sum(2)

    p, dproducts = p * factors, scale * ds * slopes
    results = p @ v, dproducts @ k, ungrouped(dproducts.mT @ q), ungrouped(p.mT @ dout)
    results = [x.transpose(0, 2, 1, 3) for x in results]
    if bias is not None:
        results.append(ds.sum(tuple(np.flatnonzero(np.equal(bias.shape, 1))), keepdims=True))
    return results


def random_mask(*shape):
    mask = normal(*shape) > -0.5
    mask[..., 5:9, :] = False
    return mask


def lengths(*values):
    return np.array(values, np.int32)


CASES = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "window": {"local_window_size": (37, 5)},
    "causal window": {"local_window_size": 100, "is_causal": True},
    "window that misses the diagonal": {"local_window_size": (20, -7)},
    "lengths": {"query_seq_lengths": lengths(70, 0), "key_value_seq_lengths": lengths(101, 999)},
    "no keys": {"key_value_seq_lengths": lengths(0, -3)},
    "mask": {"mask": random_mask(B, N, T, S)},
    "causal mask": {"mask": np.tri(T, S, -3, bool)[None, None]},
    "mask of keys": {"mask": random_mask(B, 1, 1, S), "is_causal": True},
    "mask of queries": {"mask": random_mask(1, N, T, 1)},
    "cap": {"soft_cap": 1.5, "is_causal": True},
    "shared dropout": {"dropout_mask": normal(T, S, seed=5) < 1, "dropout_rate": 0.2},
    "dropout of hidden keys": {
        "dropout_mask": normal(B, N, T, S, seed=5) < 1,
        "dropout_rate": 0.2,
        "mask": random_mask(B, 1, T, S),
    },
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
@pytest.mark.parametrize("key_heads", [4, 2])
def test_masks(options, key_heads):
    arrays = qkv(key_heads=key_heads)
    ours = with_grads(partial(dot_product_attention, **options), *arrays)
    assert_close(ours, by_hand(*arrays, **options))


@pytest.mark.parametrize(
    "shape", [(B, N, T, S), (1, N, T, S), (B, 1, T, S), (1, N, 1, S), (1, 1, 1, S), (B, N, T, 1)]
)
def test_bias_and_its_gradient(shape):
    arrays = *qkv(key_heads=2), normal(*shape)
    ours = with_grads(partial(dot_product_attention, is_causal=True), *arrays)
    assert_close(ours, by_hand(*arrays, is_causal=True), 3e-5)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 300, 4, 4, 64),
        (1, 70, 6, 2, 33),
        (2, 1, 2, 1, 8),
        (300, 40, 3, 1, 1),
        (65, 97, 1, 1, 130),
    ],
)
def test_sizes_in_float64(sizes, x64):
    t, s, heads = sizes[:3]
    arrays = [np.float64(x) for x in (*qkv(*sizes), normal(1, heads, t, s))]
    options = {"mask": random_mask(B, 1, t, s), "key_value_seq_lengths": lengths(s // 2, s)}
    ours = with_grads(partial(dot_product_attention, **options), *arrays)
    assert_close(ours, by_hand(*arrays, **options), 1e-12)


@pytest.mark.parametrize("sizes", [{"t": 0}, {"s": 0}, {"batch": 0}, {"width": 0}])
def test_empty_sizes(sizes):
    arrays = qkv(**sizes)
    assert_close(with_grads(dot_product_attention, *arrays), [0 * x for x in arrays])


@pytest.mark.parametrize(
    "dtype, data",
    [
        *((jnp.float32, data) for data in ("usual", "large mean", "sharp", "minus infinity")),
        *((jnp.bfloat16, data) for data in ("usual", "large mean", "sharp")),
        (jnp.float16, "usual"),
    ],
)
@pytest.mark.slow
def test_error_is_within_twice_jaxs(dtype, data):
    dout, q, k, v = qkv(width=64, batch=1)
    bias, mask = normal(1, N, T, S), random_mask(1, 1, T, S)
    if data == "large mean":
        bias, k, v = bias + 1000, k + 10, v + 10
    elif data == "sharp":
        q *= 30
    elif data == "minus infinity":
        bias[..., :100] = -np.inf
        mask[..., 5:9, :] = True
    arrays = [x.astype(dtype) for x in (dout, q, k, v, bias)]
    ours = with_grads(partial(dot_product_attention, mask=mask), *arrays)
    # XLA's CPU back end refuses the float16 product that jax.nn asks for.
    plain = partial(jax.nn.dot_product_attention, mask=mask)
    if dtype == jnp.float16:
        theirs = [y.astype(dtype) for y in with_grads(plain, *map(np.float32, arrays))]
    else:
        theirs = with_grads(plain, *arrays)
    for a, b, truth in zip(ours, theirs, by_hand(*arrays, mask=mask), strict=True):
        assert a.dtype == dtype
        assert np.linalg.norm(np.float64(a) - truth) <= 2 * np.linalg.norm(np.float64(b) - truth)


def test_a_row_of_the_most_negative_bias_has_even_weights():
    bias = np.zeros((1, 1, T, S), np.float32)
    bias[..., 3, :] = bias[..., 100:] = np.finfo(np.float32).min
    arrays = *qkv(), bias
    assert_close(with_grads(dot_product_attention, *arrays), by_hand(*arrays), 3e-5)


@pytest.mark.parametrize(
    "t, s, width, dtype",
    [(70, 110, 8, "float32"), (70, 70, 8, "bfloat16"), (2, 40, 8, "float32"), (5, 6, 4, "float32")],
    ids=["tiles", "half", "few queries", "tiny"],
)
@pytest.mark.parametrize("hiding", ["causal", "mask", "window and lengths"])
@pytest.mark.slow
def test_padding_by_a_bias_equals_jaxs(t, s, width, dtype, hiding):
    """Each head has a fill of its own, on the first keys of one sequence and on all of another."""
    fills = np.float32([LOWEST, HIDDEN, -np.inf, np.nextafter(HIDDEN, 0), -1e30, -3e38])
    is_padding = np.arange(s) < np.array([s // 2, s])[:, None, None, None]
    bias = np.where(is_padding, fills[:, None, None], 0)
    mask = normal(B, 1, t, s) > -0.5
    mask[..., -1], mask[..., 0, :] = False, False
    options = {
        "causal": {"is_causal": True},
        "mask": {"mask": mask},
        "window and lengths": {
            "local_window_size": (20, 1),
            "query_seq_lengths": lengths(t, t - 1),
            "key_value_seq_lengths": lengths(s - 1, s // 2),
        },
    }[hiding]
    # The last query of a square sees every key, and jax.nn gives NaN if all are at -inf.
    bias[1, 2, 0, -1] = 0
    dout, *arrays = (x.astype(dtype) for x in qkv(t, s, 6, 3, width))

    @partial(jax.jit, static_argnums=0)
    def run(function, *arrays):
        attend = partial(function, **options)
        y, pull = jax.vjp(attend, *arrays)
        out, residual = attend(*arrays, return_residual=True)
        return out, jnp.maximum(residual, -3.3e38), y, pull(dout.astype(y.dtype))

    theirs = run(jax.nn.dot_product_attention, *map(np.float32, arrays), bias)
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(theirs))
    ours = run(dot_product_attention, *arrays, bias)
    assert_close(ours, theirs, 3e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize("positions", [1, T])
def test_a_bias_of_whole_rows_that_ties_with_hidden_keys(positions):
    arrays = *qkv(key_heads=2), np.full((1, N, positions, 1), HIDDEN)
    ours = with_grads(partial(dot_product_attention, is_causal=True), *arrays)
    assert_close(ours, by_hand(*arrays, is_causal=True), 3e-5)


@pytest.mark.parametrize("t, s, width", [(T, S, D), (2, 40, 8), (3, 4, 8)])
def test_scores_that_are_all_minus_infinity_give_the_mean_value(t, s, width):
    arrays = *qkv(t, s, width=width), np.full((1, 1, 1, s), -np.inf, np.float32)
    assert_close(with_grads(dot_product_attention, *arrays), by_hand(*arrays))


def test_nan_reaches_only_its_own_query():
    _, q, k, v = qkv()
    q[1, 17, 2, 0] = np.nan
    expected = np.zeros(q.shape, bool)
    expected[1, 17, 2] = True
    np.testing.assert_array_equal(np.isnan(dot_product_attention(q, k, v)), expected)


EVERYTHING = {
    "mask": random_mask(B, 1, T, S),
    "is_causal": True,
    "local_window_size": (60, 2),
    "query_seq_lengths": lengths(140, 30),
    "key_value_seq_lengths": lengths(20, 203),
}


def test_result_and_residual_equal_jaxs():
    arrays = *qkv(key_heads=2)[1:], normal(N, T, S)
    ours, theirs = (
        jax.jit(partial(function, **EVERYTHING, return_residual=True))(*arrays)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_forward_mode_and_second_order():
    arrays = (*qkv(key_heads=2)[1:], normal(N, T, S))

    def orders(function, *arrays):
        attend = partial(function, **EVERYTHING)
        gradient = jax.grad(lambda *xs: (attend(*xs) ** 2).mean(), (0, 1, 2, 3))
        return jax.jvp(attend, arrays, arrays), jax.jvp(gradient, arrays, arrays)

    ours, theirs = (
        jax.jit(partial(orders, function))(*arrays)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs, 2e-5)


def test_vmap_over_queries_alone_in_either_order_with_grad():
    _, q, k, v = qkv()

    def both_orders(function, q, k, v):
        def loss(*xs):
            return (function(*xs, is_causal=True) ** 2).sum()

        axes = 0, None, None
        outer = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1, 2))
        return outer(q, k, v), jax.vmap(jax.grad(loss, (0, 1, 2)), axes)(q, k, v)

    ours, theirs = (
        jax.jit(partial(both_orders, function))(q, k[0], v[0])
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs, 3e-5)


def test_a_traced_scale_has_a_gradient():
    _, *arrays = qkv()
    ours, theirs = (
        jax.jit(jax.grad(lambda scale, f=f: (f(*arrays, scale=scale) ** 2).mean()))(0.2)
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_a_traced_scale_rounds_no_more_than_a_constant_one():
    _, q, k, v = (x.astype(jnp.bfloat16) for x in qkv(batch=1))
    traced = jax.jit(lambda scale: dot_product_attention(q, k, v, scale=scale))(3.3)
    assert traced.dtype == q.dtype
    assert_close(traced, by_hand(q, q, k, v, scale=3.3)[0], 2**-8)


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 1e-5), (jnp.bfloat16, 0.05)])
@pytest.mark.parametrize("t, s, width, has_kernel", [(1, 70, 16, True), (3, 4, 8, False)])
def test_shapes_that_suit_xla(t, s, width, has_kernel, dtype, tolerance):
    bias = normal(B, N, t, s)
    bias[0, 1] = bias[1, :, :, 0] = -np.inf
    arrays = [x.astype(dtype) for x in (*qkv(t, s, key_heads=2, width=width), bias)]
    options = {"key_value_seq_lengths": lengths(s, s - 1), "local_window_size": (2**40, s)}
    attend = partial(dot_product_attention, **options)
    assert ("@jax_ops" in lowered(attend, *arrays[1:])) == has_kernel
    assert "@jax_ops" not in lowered(partial(with_grads, attend), *arrays)
    expected = by_hand(*arrays, **options)
    assert_close(jax.jit(attend)(*arrays[1:]), expected[0], tolerance)
    assert_close(with_grads(attend, *arrays), expected, tolerance)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("key_heads", [2, 1])
def test_batch_and_heads_shard_without_a_gather(kind, key_heads):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind))
    arrays = *qkv(key_heads=key_heads), normal(1, 1, T, S)
    heads = P("batch", None, "heads")
    keys = heads if key_heads > 1 else P("batch")
    specs = heads, heads, keys, keys, P()
    placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs)]
    with jax.set_mesh(mesh):
        step = jax.jit(partial(with_grads, partial(dot_product_attention, is_causal=True)))
        compiled = step.lower(*placed).compile()
        ours = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(ours, by_hand(*arrays, is_causal=True), 3e-5)


@pytest.mark.parametrize(("t", "width", "dtype"), [(1, 85, "f"), (2, 16, "f"), (1, 64, "bfloat16")])
def test_a_step_of_decoding(t, width, dtype):
    dout, *arrays = (jnp.asarray(x, dtype) for x in qkv(t, key_heads=2, width=width))
    mask = np.stack([normal(N, t, S) < 1.5, np.zeros((N, t, S), bool)])
    plus = {"soft_cap": 2, "dropout_mask": normal(t, S, seed=5) < 1, "dropout_rate": 0.2}
    for options in ({"mask": mask}, {"bias": normal(1, N, 1, S), **plus}):
        step = jax.jit(partial(dot_product_attention, **options))
        assert "@jax_ops" in step.lower(*arrays).as_text()
        expected = by_hand(dout, *arrays, **options)[0]
        assert_close(np.float32(step(*arrays)), expected, 2e-5 if dtype == "f" else 1e-2)


def test_the_gradient_of_a_bias_is_not_capped():
    arrays = *qkv(40, 101), normal(1, N, 40, 101)
    options = {"soft_cap": 0.7, "dropout_mask": normal(40, 1) < 1, "dropout_rate": 0.5}
    ours = with_grads(partial(dot_product_attention, **options), *arrays)
    assert_close(ours, by_hand(*arrays, **options))


def test_no_score_matrix_is_held():
    x = jax.ShapeDtypeStruct((1, 8192, 2, 16), np.float32)
    step = jax.grad(lambda *xs: dot_product_attention(*xs, is_causal=True).sum(), (0, 1, 2))
    compiled = jax.jit(step).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 8192 * 2 * 16 * 4


def test_cuda_gets_xlas_products():
    step = partial(with_grads, partial(dot_product_attention, **EVERYTHING))
    text = lowered(step, *qkv(), platform="cuda")
    assert "dot_general" in text and "custom_call" not in text


@pytest.mark.parametrize(
    "change, error, text",
    [
        ({"key": normal(1, 5, 2, 8)}, ValueError, r"key \(1, 5, 2, 8\) and value \(1, 4, 2, 8\)"),
        ({"query": normal(1, 3, 3, 8)}, ValueError, "3 heads, which must be a multiple of key's 2"),
        ({"query": normal(1, 3, 2, 8, dtype=np.float16)}, TypeError, "query is float16"),
        ({"value": None}, TypeError, "value is a NoneType"),
        ({"bias": normal(4, 3)}, ValueError, r"bias has shape \(4, 3\), but must broadcast"),
        ({"mask": normal(3, 4)}, TypeError, "mask is float32, but must be bool"),
        ({"query_seq_lengths": lengths(1, 2)}, ValueError, r"must be int32 of shape \(1,\)"),
        ({"local_window_size": 1.5}, TypeError, "an int or a pair of ints"),
        ({"soft_cap": 0}, ValueError, "soft_cap is 0, but must be a positive number"),
        ({"soft_cap": 5, "implementation": "xla"}, ValueError, "neither soft_cap nor"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_mask"),
        ({"dropout_mask": True, "dropout_rate": 1}, ValueError, r"a number in \[0, 1\)"),
        ({"dropout_mask": normal(3, 4)}, TypeError, "dropout_mask is float32"),
        ({"scale": np.ones(2)}, ValueError, "must be one number"),
        ({"implementation": "flash"}, ValueError, "must be None, 'xla' or 'cudnn'"),
    ],
)
def test_bad_arguments(change, error, text):
    arguments = dict(zip(("query", "key", "value"), qkv(3, 4, 2, 2, 8, 1)[1:]))
    with pytest.raises(error, match=text):
        dot_product_attention(**arguments | change)
