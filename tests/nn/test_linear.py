import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special
from support import assert_close, lowered, normal

from jax_ops._native.builtin import load_builtin
from jax_ops.nn import linear, linear_cross_entropy, pack_weight

THREE = np.arange(3)
PLAIN = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda z: jax.nn.gelu(z, approximate=False),
    "silu": jax.nn.silu,
}


def plain_linear(x, w, b=None, *, activation=None):
    return PLAIN[activation](x @ w if b is None else x @ w + b)


def plain_loss(x, w, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[..., None], -1)[..., 0]


def with_grads(function, cotangent, *args):
    def run(cotangent, *args):
        y, pull = jax.vjp(function, *args)
        return y, *pull(cotangent)

    return jax.jit(run)(cotangent, *args)


def assert_as_accurate(ours, plain, exact):
    """No more than twice plain JAX's error, as a root mean square, or else within rounding."""
    for a, b, truth in zip(ours, plain, exact, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        error, allowed = (np.linalg.norm(np.float64(y) - truth) for y in (a, b))
        # A sum in float32 rounds more than once, and how often XLA's does varies with the CPU.
        rounding = max(float(jnp.finfo(a.dtype).eps), 4 * 2.0**-23)
        assert error <= max(2 * allowed, rounding * np.linalg.norm(truth))


def compare(ours, plain, dtype, *arrays):
    arrays = [array.astype(dtype) for array in arrays]
    with jax.enable_x64(True):
        exact = [np.asarray(y) for y in with_grads(plain, *map(np.float64, arrays))]
    assert_as_accurate(with_grads(ours, *arrays), with_grads(plain, *arrays), exact)


def layer(m, k, n):
    return normal(m, n, seed=1), normal(m, k), normal(k, n, seed=2) / k**0.5, normal(n)


@pytest.mark.parametrize("activation", PLAIN)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear_is_as_accurate_as_jax(activation, dtype):
    compare(
        lambda *args: linear(*args, activation=activation),
        lambda *args: plain_linear(*args, activation=activation),
        dtype,
        *layer(77, 301, 275),
    )


# Few rows, every height of a last tile, several slices of the depth, and several blocks each way.
SIZES = [
    (1, 531, 4200),
    (4, 263, 259),
    (5, 300, 250),
    (1100, 70, 530),
    (3000, 17, 300),
    (3, 130, 4100),
    (20, 700, 900),
    (520, 400, 520),
    (90, 3, 2),
    (801, 1571, 777),
]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    "dtype, tol",
    [(jnp.float64, 1e-13), (jnp.float32, 1e-6), (jnp.float16, 1e-3), (jnp.bfloat16, 4e-3)],
)
def test_products_match_numpy(sizes, dtype, tol, x64, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # Few rows then have a kernel of their own.
    arrays = [array.astype(dtype) for array in layer(*sizes)]
    dy, x, w, b = map(np.float64, arrays)
    expected = x @ w + b, dy @ w.T, x.T @ dy, dy.sum(0)
    for ours, truth in zip(with_grads(linear, *arrays), expected):
        assert ours.dtype == dtype
        assert np.abs(ours - truth).max() <= tol * np.abs(truth).max()


def test_bfloat16_factors_keep_every_bit():
    """Two of them may travel as one float, which is subnormal if the second is zero."""
    w = jnp.asarray(normal(131, 67, dtype=jnp.bfloat16)).at[1::2].set(0).at[:, 1::4].set(0)
    x, dy = jnp.eye(131, dtype=w.dtype), jnp.eye(131, 67, dtype=w.dtype)
    y, pull = jax.vjp(linear, x, w)
    np.testing.assert_array_equal(y, w)
    np.testing.assert_array_equal(pull(dy)[0][:67], w.T)
    np.testing.assert_array_equal(pull(w)[1], w)


def test_activations_in_float64(x64):
    arrays = [np.float64(array) for array in layer(40, 130, 150)]
    for name in ("gelu", "gelu_exact", "silu"):
        ours = with_grads(lambda *args, name=name: linear(*args, activation=name), *arrays)
        plain = with_grads(lambda *args, name=name: plain_linear(*args, activation=name), *arrays)
        assert_close(ours, plain, 1e-12)


@pytest.mark.parametrize("m, k, n", [(0, 200, 300), (9, 0, 300), (2, 0, 300), (9, 200, 0)])
def test_empty_sizes(m, k, n):
    arrays = normal(m, n), normal(m, k), normal(k, n), normal(n)
    assert_close(with_grads(linear, *arrays), with_grads(plain_linear, *arrays))


@pytest.mark.parametrize("axes", [(0, None, None), (1, None, 0), (None, 0, None), (0, 0, 0)])
def test_vmap_in_either_order_with_grad(axes):
    shapes = [[2, 20, 140], [140, 150], [150]]
    for shape, axis in zip(shapes, axes):
        shape[axis or 0 : axis or 0] = [] if axis is None else [3]
    arrays = [normal(*shape) / 4 for shape in shapes]

    def both_orders(function):
        def loss(*args):
            return (function(*args, activation="silu") ** 2).mean()

        outer = jax.grad(lambda *args: jax.vmap(loss, axes)(*args).sum(), (0, 1, 2))
        inner = jax.vmap(jax.value_and_grad(loss, (0, 1, 2)), axes)
        return jax.jit(lambda *args: (outer(*args), inner(*args)))(*arrays)

    assert_close(both_orders(linear), both_orders(plain_linear), 1e-6)


def test_weights_mapped_between_two_axes_of_rows():
    x, w = normal(7, 3, 30, 140) / 8, normal(3, 140, 150)

    def mapped(function):
        return with_grads(jax.vmap(function, (1, 0), 1), normal(7, 3, 30, 150), x, w)

    assert_close(mapped(linear), mapped(plain_linear), 1e-4)


def test_leading_axes_and_vmap_make_one_call():
    text = lowered(jax.vmap(linear, (0, None)), normal(3, 4, 50, 200), normal(200, 300))
    assert text.count("custom_call") == 1
    assert "while" not in text and "dot_general" not in text


def higher_orders(function, x, w):
    def loss(x, w):
        return (function(x, w) ** 2).mean()

    def run(x, w):
        gradient = jax.grad(loss, (0, 1))
        return (
            jax.jvp(function, (x, w), (x, w)),
            jax.jvp(gradient, (x, w), (x, w)),
            jax.grad(lambda w: (gradient(x, w)[0] ** 2).sum())(w),
        )

    return jax.jit(run)(x, w)


def test_linear_has_forward_mode_and_second_order():
    _, x, w, b = layer(40, 130, 150)
    assert_close(
        higher_orders(lambda x, w: linear(x, w, b, activation="gelu"), x, w),
        higher_orders(lambda x, w: plain_linear(x, w, b, activation="gelu"), x, w),
    )


def test_only_what_is_wanted_is_computed():
    _, x, w, b = layer(64, 200, 300)
    forward = lowered(lambda x: linear(x, w, b, activation="gelu"), x)
    assert "-> tensor<64x300xf32>" in next(s for s in forward.splitlines() if "custom_call" in s)
    text = lowered(jax.grad(lambda x: linear(x, w, b, activation="gelu").sum()), x)
    assert "linear_input_grad" in text and "linear_weight_grad" not in text


def test_cuda_gets_xlas_product():
    _, x, w, b = layer(64, 200, 300)

    def loss(x, w, b):
        hidden = linear(x, w, b, activation="gelu")
        return linear_cross_entropy(hidden, w.T, np.zeros(64, np.int32)).sum()

    text = lowered(jax.value_and_grad(loss, (0, 1, 2)), x, w, b, platform="cuda")
    assert "dot_general" in text and 'library = "products"' not in text
    assert "64x200x300" not in text and "64x300x200" not in text


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("depth", [8, 200])
def test_sharded_rows_and_columns_are_not_gathered(kind, depth):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))
    arrays = layer(64, depth, 304)
    specs = P("rows", "columns"), P("rows"), P(None, "columns"), P("columns")
    placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs)]

    def run(function, *arrays):
        return with_grads(lambda *args: function(*args, activation="relu"), *arrays)

    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *arrays: run(linear, *arrays)).lower(*placed).compile()
        ours = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(ours, run(plain_linear, *arrays), 1e-4)


@pytest.mark.parametrize("sizes", [(1, 531, 300), (77, 531, 1030), (9, 20, 30)])
def test_packed_weights(sizes):
    _, x, w, b = layer(*sizes)
    packed = pack_weight(jnp.asarray(w))
    assert packed.ndim == (3 if sizes[1] > 20 else 2)
    packs = lambda x, w, b: linear(x, w, b, activation="silu", packed=packed)
    assert ("linear_packed" in lowered(packs, x, w, b)) == (packed.ndim == 3)
    assert_same_layer(packs, x, w, b)


def assert_same_layer(function, x, w, b):
    def run(f):
        mapped = jax.vmap(f, (0, None, None))
        return f(x, w, b), mapped(x, w, b), with_grads(mapped, f(x, w, b), x, w, b)

    assert_close(run(function), run(lambda *args: plain_linear(*args, activation="silu")), 1e-4)
    assert "jax_ops" not in lowered(function, x, w, b, platform="cuda")


def test_transposed_weights_are_read_where_they_lie():
    _, x, w, b = layer(3, 130, 600)
    assert "transpose" not in lowered(lambda w: linear(x, w, transposed=True), w.T)
    assert_same_layer(
        lambda x, w, b: linear(x, w.T, b, activation="silu", transposed=True), x, w, b
    )


def test_packed_weights_must_fit():
    with pytest.raises(ValueError, match=r"packed has shape .* not pack_weight\(w\)"):
        linear(normal(5, 531), normal(531, 900), packed=pack_weight(normal(531, 300)))


def test_weights_packed_for_another_instruction_set():
    _, x, w, b = layer(9, 531, 300)
    library = load_builtin("products")
    library.linear_pack._definition.shape_functions.clear()
    library.linear_pack.def_shape(lambda w: {"panels": 60, "width": 5})
    packed = library.linear_pack(w)
    np.testing.assert_array_equal(packed, w.reshape(531, 60, 5).swapaxes(0, 1))
    assert_close(linear(x, w, b, packed=packed), x @ w + b)


def test_rows_that_only_jit_knows_to_be_sharded_are_not_gathered():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    arrays = normal(4, 30, 63), normal(4, 30, 101) / 10, normal(101, 63)
    shardings = [NamedSharding(mesh, spec) for spec in (P("rows"), P("rows"), P())]
    step = jax.jit(lambda *arrays: with_grads(linear, *arrays), in_shardings=shardings)
    assert "all-gather" not in step.lower(*arrays).compile().as_text()
    assert_close(step(*arrays), with_grads(plain_linear, *arrays), 1e-4)


def test_dtypes_are_promoted():
    assert linear(normal(3, 4, dtype=jnp.bfloat16), normal(4, 5)).dtype == jnp.float32


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda x, w: linear(x, w.T), ValueError, r"x has shape \(3, 4\) and w has \(5, 4\)"),
        (lambda x, w: linear(x, w[None]), ValueError, "use jax.vmap"),
        (lambda x, w: linear(x, w, x[0]), ValueError, r"b has shape \(4,\)"),
        (lambda x, w: linear(x, w, activation=jax.nn.relu), ValueError, "one of the strings"),
        (lambda x, w: linear(x, w * 1j), TypeError, "w is complex64"),
        (lambda x, w: linear(x, None), TypeError, "w is a NoneType"),
        (lambda x, w: linear_cross_entropy(x, w, x[:, 0]), TypeError, "class numbers"),
        (lambda x, w: linear_cross_entropy(x, w, np.arange(2)), ValueError, "one value for each"),
        (lambda x, w: linear_cross_entropy(x, w, THREE, where=THREE), TypeError, "must be bool"),
        (lambda x, w: linear_cross_entropy(x, w, THREE, reduction="max"), ValueError, '"mean"'),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call(normal(3, 4), normal(4, 5))


def labels_for(classes, *shape):
    return np.random.default_rng(0).integers(classes, size=shape, dtype=np.int32)


@pytest.mark.parametrize(
    "dtype, sizes, offset",
    [
        (jnp.float32, (70, 45, 2311), 0),
        (jnp.float32, (2100, 9, 1025), 0),
        (jnp.float32, (70, 200, 300), 0),
        (jnp.float32, (3, 45, 2311), 0),
        (jnp.float32, (70, 45, 2311), 1000),
        (jnp.bfloat16, (70, 45, 2311), 0),
        (jnp.float16, (70, 45, 2311), 0),
    ],
)
def test_cross_entropy_is_as_accurate_as_jax(dtype, sizes, offset):
    _, x, w, _ = layer(*sizes)
    if offset:
        x[:, 0], w[0] = 1, offset
    labels = labels_for(sizes[2], sizes[0])
    compare(
        lambda x, w: linear_cross_entropy(x, w, labels).astype(dtype),
        lambda x, w: plain_loss(x, w, labels),
        dtype,
        normal(sizes[0]),
        x,
        w,
    )


def test_cross_entropy_in_float64(x64):
    x, w, labels = (
        np.float64(normal(2, 35, 45)),
        np.float64(normal(45, 1300)),
        labels_for(1300, 2, 35),
    )
    pulled = special.softmax(x @ w, -1) - np.eye(1300)[labels]
    loss = special.logsumexp(x @ w, -1) - np.take_along_axis(x @ w, labels[..., None], -1)[..., 0]
    ours = with_grads(lambda x, w: linear_cross_entropy(x, w, labels), np.ones((2, 35)), x, w)
    assert_close(ours, (loss, pulled @ w.T, np.einsum("btk,btn->kn", x, pulled)), 1e-12)


def test_cross_entropy_with_whole_blocks_of_minus_infinity():
    x, w, labels = np.abs(normal(70, 45)), normal(45, 2311) / 7, 600 + labels_for(99, 70)
    w[0, :600] = -np.inf

    def run(function):
        return jax.value_and_grad(lambda w: function(x, w, labels).mean())(w)

    assert_close(run(linear_cross_entropy), run(plain_loss))


def test_a_label_that_is_no_class_gives_nan_and_no_gradient():
    _, x, w, _ = layer(70, 45, 2311)
    labels = labels_for(2311, 70)
    labels[:3] = -100, 2311, 2**31 - 1
    loss, dx, dw = with_grads(
        lambda x, w: linear_cross_entropy(x, w, labels), np.ones(70, "f"), x, w
    )
    assert np.isnan(loss[:3]).all() and not dx[:3].any()
    expected = with_grads(lambda x, w: plain_loss(x, w, labels[3:]), np.ones(67, "f"), x[3:], w)
    assert_close((loss[3:], dx[3:], dw), expected)


def test_cross_entropy_under_transforms():
    x, w, labels = normal(3, 70, 45), normal(45, 1100) / 7, labels_for(1100, 3, 70)

    def run(function):
        per_example = jax.vmap(jax.grad(lambda *args: function(*args).sum(), 1), (0, None, 0))
        orders = higher_orders(lambda x, w: function(x, w, labels), x, w)
        return jax.jit(per_example)(x, w, labels), orders

    assert_close(run(linear_cross_entropy), run(plain_loss), 1e-4)


def plain_mean(x, w, labels):
    return plain_loss(x, w, jnp.maximum(labels, 0)).mean(where=labels >= 0)


def fused_mean(x, w, labels):
    return linear_cross_entropy(x, w, labels, where=labels >= 0, reduction="mean")


def padded_labels(classes, *shape):
    return np.where(normal(*shape) > 0.5, -100, labels_for(classes, *shape))


@pytest.mark.parametrize(
    "dtype, classes",
    [(jnp.float32, 1100), (jnp.float32, 300), (jnp.bfloat16, 1100), (jnp.float16, 1100)],
)
def test_a_masked_mean_is_as_accurate_as_jax(dtype, classes):
    _, x, w, _ = layer(70, 45, classes)
    labels = padded_labels(classes, 70)
    compare(
        lambda x, w: fused_mean(x, w, labels).astype(dtype),
        lambda x, w: plain_mean(x, w, labels),
        dtype,
        np.array(3.0),
        x,
        w,
    )


def test_masked_rows_have_no_loss():
    _, x, w, _ = layer(70, 45, 1100)
    labels = padded_labels(1100, 70)
    expected = np.where(labels >= 0, plain_loss(x, w, np.maximum(labels, 0)), 0)
    assert_close(linear_cross_entropy(x, w, labels, where=labels >= 0), expected)
    total = linear_cross_entropy(x, w, labels, where=labels >= 0, reduction="sum")
    assert_close(total, expected.sum())
    assert fused_mean(x, w, np.full(70, -100)) == 0
    step = jax.jit(jax.value_and_grad(fused_mean, (0, 1)))
    assert_close(step(np.where(labels[:, None] < 0, np.nan, x), w, labels), step(x, w, labels))


def test_a_reduction_under_transforms():
    x, w, labels = normal(3, 70, 45), normal(45, 1100) / 7, padded_labels(1100, 3, 70)

    def run(function):
        def both_orders(x, w):
            inner = jax.vmap(jax.grad(function, 1), (0, None, 0))(x, w, labels)
            outer = jax.grad(lambda x: jax.vmap(function, (0, None, 0))(x, w, labels).sum())(x)
            return inner, outer

        return jax.jit(both_orders)(x, w), higher_orders(lambda *a: function(*a, labels), x, w)

    assert_close(run(fused_mean), run(plain_mean), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_reduction_over_sharded_rows(kind):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto if kind == "shard_map" else kind,))
    arrays = normal(8, 9, 45), normal(45, 1100) / 7, labels_for(1100, 8, 9)
    specs = P("rows"), P(), P("rows")
    loss = fused_mean
    if kind == "shard_map":
        local = lambda *arrays: jax.lax.pmean(fused_mean(*arrays), "rows")
        loss = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs)
        compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*placed).compile()
        ours = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(ours, jax.jit(jax.value_and_grad(plain_mean, (0, 1)))(*arrays))


def test_a_step_computes_the_logits_once():
    arrays = normal(70, 45), normal(45, 1100), labels_for(1100, 70)
    by_rows = lambda *arrays: linear_cross_entropy(*arrays).mean()
    for step in (jax.value_and_grad(fused_mean, (0, 1)), jax.grad(by_rows, (0, 1))):
        assert lowered(step, *arrays).count("custom_call") == 1
        assert "custom_call" not in lowered(step, *arrays, platform="cuda")


@pytest.mark.parametrize("reduction", [None, "mean"])
def test_cross_entropy_holds_no_logits(reduction):
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2048, 768), (768, 32000)))
    step = jax.grad(lambda *a: linear_cross_entropy(*a, reduction=reduction).mean(), (0, 1))
    compiled = jax.jit(step).lower(x, w, labels_for(32000, 2048)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
