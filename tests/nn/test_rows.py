"""The row ops against plain JAX: values, gradients and the size of their errors."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, lowered, normal

from jax_ops import nn


def rms_norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def layer_norm(x, scale, bias):
    deviation = x - x.mean(-1, keepdims=True)
    return deviation * jax.lax.rsqrt((deviation**2).mean(-1, keepdims=True) + 1e-6) * scale + bias


def labelled(loss):
    def function(x):
        labels = np.arange(1, x.size // x.shape[-1] + 1, dtype=np.int32) * 7 % x.shape[-1]
        return loss(x, labels.reshape(x.shape[:-1]))

    return function


# Ours, the plain one, and how many weights follow x.
OPS = {
    "rms_norm": (nn.rms_norm, rms_norm, 1),
    "layer_norm": (nn.layer_norm, layer_norm, 2),
    "softmax": (nn.softmax, jax.nn.softmax, 0),
    "log_softmax": (nn.log_softmax, jax.nn.log_softmax, 0),
    "gelu_tanh": (nn.gelu, jax.nn.gelu, 0),
    "gelu_erf": (partial(nn.gelu, approximate=False), partial(jax.nn.gelu, approximate=False), 0),
    "cross_entropy": (
        labelled(nn.softmax_cross_entropy),
        labelled(optax.softmax_cross_entropy_with_integer_labels),
        0,
    ),
}
each_op = pytest.mark.parametrize("name", OPS)
each_softmax = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def arguments(name, *shape):
    return [normal(*shape), *(normal(shape[-1], seed=1 + k) for k in range(OPS[name][2]))]


# Compiling is most of the time that these tests take.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def with_gradients(function, precision=np.float32, jit=quick_jit):
    @jit
    def both(*args):
        y, pull = jax.vjp(function, *args)
        dy = normal(*y.shape, seed=9, dtype=precision).astype(y.dtype)
        # XLA would sum a constant while it compiles, and more exactly than it does at run time.
        return y, *pull(jax.lax.optimization_barrier(dy))

    return both


def assert_at_most_twice_the_error(name, args):
    """In the root mean square over the finite entries; the others must be equal."""
    ours, plain = OPS[name][:2]
    dtype = args[0].dtype
    with jax.enable_x64(True):
        exact = jax.device_get(with_gradients(plain, dtype)(*(np.float64(x) for x in args)))
    ours, plain = with_gradients(ours, dtype), with_gradients(plain, dtype, jax.jit)
    for mine, theirs, due in zip(ours(*args), plain(*args), exact, strict=True):
        mine, theirs, finite = np.float64(mine), np.float64(theirs), np.isfinite(due)
        np.testing.assert_array_equal(mine[~finite], due[~finite])
        errors = [np.linalg.norm(y[finite] - due[finite]) for y in (mine, theirs)]
        assert errors[0] <= 2 * errors[1]


@each_op
@pytest.mark.parametrize(
    "dtype, shape",
    [
        ("float32", (70, 173)),
        ("bfloat16", (40, 2099)),
        ("float16", (40, 141)),
        ("float32", (7, 43, 10)),
    ],
)
@pytest.mark.slow
def test_error_is_at_most_twice_plain_jaxs(name, dtype, shape):
    args = [(2 * x).astype(jnp.dtype(dtype)) for x in arguments(name, *shape)]
    assert "@jax_ops" in lowered(OPS[name][0], *args)
    assert_at_most_twice_the_error(name, args)


@pytest.mark.parametrize("name", [name for name in OPS if "gelu" not in name])
def test_short_rows(name, x64):
    """They are taken eight at once, in blocks of four columns."""
    cases = {
        (67, 4): ("float32", 1e-5),
        (9001, 7): ("float32", 1e-5),
        (9, 31): ("float32", 1e-5),
        (5, 63): ("float32", 1e-5),
        (11, 127): ("float32", 1e-5),
        (29, 9): ("bfloat16", 1e-2),
        (30, 16): ("float16", 1e-3),
        (11, 33): ("float64", 1e-12),
    }
    given = [[x.astype(d) for x in arguments(name, *shape)] for shape, (d, _) in cases.items()]
    ours = quick_jit(lambda given: [OPS[name][0](*args) for args in given]).lower(given)
    assert ours.as_text().count("@jax_ops") == len(cases)
    exact = quick_jit(lambda given: [OPS[name][1](*args) for args in given])
    expected = exact(jax.tree.map(np.float64, given))
    for y, due, (_, tolerance) in zip(ours.compile()(given), expected, cases.values()):
        assert_close(y, due, tolerance)


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "log_softmax", "cross_entropy"])
@pytest.mark.parametrize("length", [30, 173])
def test_large_mean_with_small_variance(name, length):
    x, *weights = arguments(name, 70, length)
    assert_at_most_twice_the_error(name, [1000 + x / 100, *weights])


def test_layer_norm_loses_nothing_to_a_large_mean():
    x = 1000 + normal(8, 768) / 100
    wide = np.float64(x)
    exact = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-6)
    assert_close(nn.layer_norm(x), exact, 1e-6)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_logits_of_minus_infinity(name):
    x = normal(24, 9001)
    x[:, 1::3] = x[1, :5000] = x[2, 100:] = -np.inf
    assert_at_most_twice_the_error(name, [x])


@pytest.mark.parametrize("name", ["rms_norm", "softmax"])
def test_long_rows(name):
    assert_at_most_twice_the_error(name, arguments(name, 24, 30_011))


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "cross_entropy"])
@pytest.mark.parametrize(
    ("dtype", "length"), [(np.float32, 1024), (np.float32, 1027), (jnp.bfloat16, 1024)]
)
def test_results_that_are_streamed_past_the_cache(name, dtype, length):
    x, *weights = (a.astype(dtype) for a in arguments(name, 8, length))
    ours = (
        OPS[name][0]
        if name != "cross_entropy"
        else partial(nn.softmax_cross_entropy, integer_labels=5)
    )

    @quick_jit
    def both(x):
        y, pull = jax.vjp(lambda x: ours(x, *weights), x)
        return y, *pull(y)

    for large, small in zip(both(np.tile(x, (512, 1, 1))), both(x)):
        assert (np.asarray(large) == np.asarray(small)).all()


@each_op
def test_float64(name, x64):
    args = [np.float64(x) for x in arguments(name, 3, 5, 139)]
    assert_close(*(with_gradients(function)(*args) for function in OPS[name][:2]), 1e-12)


def test_weight_gradients_over_many_rows():
    assert_at_most_twice_the_error("layer_norm", arguments("layer_norm", 5000, 67))


@each_op
@pytest.mark.slow
def test_forward_mode_and_second_order(name):
    def derivatives(function, *args):
        loss = lambda *xs: jnp.sin(function(*xs)).sum()
        gradient = jax.grad(loss, range(len(args)))
        twice = jax.grad(lambda *xs: sum((g**2).sum() for g in gradient(*xs)))
        return jax.jvp(function, args, args), jax.jvp(gradient, args, args), twice(*args)

    args = arguments(name, 2, 129)
    assert_close(*(quick_jit(partial(derivatives, f))(*args) for f in OPS[name][:2]), 5e-4)


@each_op
def test_vmap_of_grad_gives_each_example_its_own_gradients(name):
    def per_example(function, x, *weights):
        gradient = jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), range(1 + len(weights)))
        return jax.vmap(gradient, (1, *[None] * len(weights)))(x, *weights)

    args = arguments(name, 20, 3, 129)
    assert_close(*(quick_jit(partial(per_example, f))(*args) for f in OPS[name][:2]), 1e-4)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_over_one_argument_in_either_order_with_grad(axes):
    def both_orders(function, *args):
        loss = lambda *xs: jnp.sin(function(*xs)).sum()
        outer = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1, 2))
        return outer(*args), jax.vmap(jax.grad(loss, (0, 1, 2)), axes)(*args)

    shapes = (9, 30), (30,), (30,)
    args = [normal(*[3] * (axes[k] == 0), *shape, seed=k) for k, shape in enumerate(shapes)]
    assert_close(*(quick_jit(partial(both_orders, f))(*args) for f in OPS["layer_norm"][:2]), 1e-4)


@pytest.mark.parametrize(
    "scale, bias",
    [((3, 129), (129,)), ((129,), (2, 1, 1, 129)), ((2, 1, 3, 1), ()), ((2, 20, 3, 129),) * 2],
)
def test_weights_broadcast(scale, bias):
    args = normal(2, 20, 3, 129), normal(*scale, seed=1), normal(*bias, seed=2)
    assert_close(with_gradients(nn.layer_norm)(*args), with_gradients(layer_norm)(*args), 1e-4)


def test_float32_weights_beside_bfloat16_rows():
    x, scale = normal(4, 144, dtype=jnp.bfloat16), normal(144)
    y, dx, dscale = with_gradients(nn.rms_norm)(x, scale)
    assert (y.dtype, dx.dtype, dscale.dtype) == (x.dtype, x.dtype, scale.dtype)
    assert_close(dscale, with_gradients(rms_norm, x.dtype)(np.float32(x), scale)[2])


def test_weights_are_optional():
    x = normal(4, 144)
    assert_close((nn.rms_norm(x), nn.layer_norm(x)), (rms_norm(x, 1), layer_norm(x, 1, 0)))


@each_op
@pytest.mark.parametrize("shape", [(0, 144), (5, 3)])
def test_empty_and_short_arrays(name, shape):
    args = arguments(name, *shape)
    assert_close(*(with_gradients(function)(*args) for function in OPS[name][:2]), 2e-4)


@pytest.mark.parametrize(
    "name", ["rms_norm", "layer_norm", "softmax", "log_softmax", "cross_entropy"]
)
@pytest.mark.parametrize("shape", [(1000, 3), (2, 100), (1, 1 << 17)])
def test_shapes_that_suit_xla_get_no_kernel(name, shape):
    # A norm that is safe from overflow takes XLA more passes than a kernel's call costs.
    has_kernel = "norm" in name and shape[-1] <= 100
    assert ("@jax_ops" in lowered(OPS[name][0], *arguments(name, *shape))) == has_kernel


def test_gelu_gets_no_kernel_where_xla_is_faster(x64):
    for x in (normal(100), normal(1000, dtype=np.float64)):
        assert "@jax_ops" not in lowered(nn.gelu, x)


def test_where_may_be_larger_than_x():
    x, where = normal(1, 100), normal(3, 100) > 0
    assert_close(nn.softmax(x, np.array([1]), where), jax.nn.softmax(x, 1, where))


@each_softmax
@pytest.mark.parametrize("axis", [0, (1, 2), (2, 0), None])
def test_axes(name, axis):
    x, where = normal(3, 5, 134), normal(3, 1, 134) > -1
    ours, plain = (partial(function, axis=axis, where=where) for function in OPS[name][:2])
    assert_close(with_gradients(ours)(x), with_gradients(plain)(x))


@each_softmax
@pytest.mark.parametrize(
    "where",
    [(normal(4, 141) > 0) & (np.arange(4) != 1)[:, None], normal(13) > 0, np.zeros(13, bool)],
    ids=["long rows", "short rows", "short rows masked whole"],
)
def test_nothing_masked_reaches_a_result(name, where):
    x, dy = (np.where(where, normal(21, *where.shape, seed=seed), np.nan) for seed in (0, 1))

    @partial(quick_jit, static_argnums=0)
    def both(function, x, dy):
        y, pull = jax.vjp(partial(function, where=where), x)
        return y, pull(dy)[0]

    (y, dx), plain = (jax.device_get(both(function, x, dy)) for function in OPS[name][:2])
    assert_close((y, dx), plain)
    assert (y[:, ~where] == (0 if name == "softmax" else -np.inf)).all()
    assert (dx[:, ~where] == 0).all()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "layer_norm"])
@pytest.mark.parametrize("length", [60, 3000])
def test_rows_without_an_answer_are_nan_and_spare_the_others(name, length):
    x, *weights = arguments(name, 5, length)
    x[0], x[1, -1], x[2, length // 2], x[3, 0] = -np.inf, np.nan, np.inf, np.nan
    y = np.asarray(OPS[name][0](x, *weights))
    assert np.isnan(y[:4]).all()
    assert_close(y[4], jax.jit(OPS[name][1])(x, *weights)[4])


def test_exact_gelu_keeps_its_relative_accuracy_in_the_tail():
    x = np.linspace(-12, 6, 2000, dtype=np.float32)
    exact = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    error = np.abs(np.asarray(nn.gelu(x, approximate=False)) / exact - 1)
    assert (error < 5e-7 + 4e-8 * x**2).all()


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_far_from_zero(approximate):
    x = np.array([-3e38, -1e20, -30, 0, 30, 1e20, 3e38, np.nan] * 32, np.float32)
    y, pull = jax.vjp(partial(nn.gelu, approximate=approximate), x)
    assert_close((y, pull(np.ones_like(x))), (np.maximum(x, 0), (np.sign(x) + 1) / 2), 1e-7)


@pytest.mark.parametrize("classes", [3, 5, 60, 130])
def test_a_label_that_is_no_class_gives_nan_and_no_gradient(classes, x64):
    x, labels = normal(65, classes), np.array([1, -1, classes, 2**32 + 1] + [-100] * 61)
    x[1], x[4] = -np.inf, np.nan
    assert np.isnan(nn.softmax_cross_entropy(x, labels)).tolist() == [False] + [True] * 64
    dx = quick_jit(jax.grad(lambda x: nn.softmax_cross_entropy(x, labels).sum()))(x)
    assert_close(dx[0], jax.nn.softmax(x[0]) - np.eye(classes)[1])
    assert not dx[1:].any()


@pytest.mark.parametrize(
    ("axis", "mask"), [(1, None), (-1, (6, 6)), (0, (6, 6, 20)), ((2, 0), (1, 6, 20))]
)
def test_cross_entropy_takes_the_axis_and_the_mask_of_optax(axis, mask):
    x = normal(6, 6, 20)
    labels = np.random.default_rng(0).integers(6, size=x.sum(axis).shape)
    where = mask and normal(*mask, seed=1) > 0
    if where is not None:
        where[:, 0] = False  # These rows have no class at all.

    def results(loss, where):
        y, pull = jax.vjp(lambda x: loss(x, labels, axis=axis, where=where), x)
        return y, pull(normal(*y.shape, seed=2))

    whole = np.broadcast_to(where, x.shape) if isinstance(axis, tuple) else where
    expected = quick_jit(partial(results, optax.softmax_cross_entropy_with_integer_labels))(whole)
    ours = quick_jit(partial(results, nn.softmax_cross_entropy))(where)
    assert_close(ours, jax.tree.map(np.nan_to_num, expected), 1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_derivatives_of_cross_entropy_over_few_classes(dtype, tolerance):
    x, labels = normal(2, 71, 5, dtype=dtype), np.arange(71) % 6 - 1

    def plain(x, labels):
        return -(jax.nn.log_softmax(x.astype(np.float32)) * jax.nn.one_hot(labels, 5)).sum(-1)

    def derivatives(function):
        rows = lambda x, labels: function(x, jnp.stack([labels, labels]))
        gradient = jax.grad(lambda x: (rows(x, labels) * (1 + labels / 5)).sum(where=labels >= 0))
        return quick_jit(lambda x: (gradient(x), jax.jvp(gradient, (x,), (x,))[1])).lower(x)

    ours = derivatives(nn.softmax_cross_entropy)
    assert 'op = "softmax_cross_entropy"' in ours.as_text()
    assert_close(ours.compile()(x), derivatives(plain).compile()(x), tolerance)


def test_integers_and_complex_numbers_are_taken_as_jax_takes_them():
    x, z = np.arange(300, dtype=np.int32) % 5, normal(300) * 1j
    assert_close(
        (nn.softmax(x), nn.gelu(x), nn.gelu(1)), (jax.nn.softmax(x), *map(jax.nn.gelu, (x, 1)))
    )
    assert_close(nn.gelu(z), jax.nn.gelu(z))


@each_op
def test_a_platform_without_kernels_gets_the_reference(name):
    both = with_gradients(OPS[name][0], jit=jax.jit)
    assert "@jax_ops" not in lowered(both, *arguments(name, 2, 144), platform="tpu")


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "gelu_tanh", "cross_entropy"])
def test_sharded_rows_are_not_gathered(name):
    x, *weights = arguments(name, 16, 144)
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    compiled = with_gradients(OPS[name][0]).lower(split, *weights).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(split, *weights), with_gradients(OPS[name][1])(x, *weights))


@pytest.mark.parametrize("name", ["layer_norm", "log_softmax", "cross_entropy"])
def test_a_row_that_an_explicit_axis_splits_is_not_gathered(name):
    x, *weights = arguments(name, 16, 144)
    with jax.set_mesh(jax.make_mesh((4,), ("columns",), (jax.sharding.AxisType.Explicit,))):
        split = jax.device_put(x, jax.P(None, "columns"))
        step = jax.value_and_grad(lambda x: jnp.sin(OPS[name][0](x, *weights)).mean())
        compiled = quick_jit(step).lower(split).compile()
    assert "all-gather" not in compiled.as_text()
    plain = jax.value_and_grad(lambda x: jnp.sin(OPS[name][1](x, *weights)).mean())
    assert_close(compiled(split), quick_jit(plain)(x))


X = np.ones((4, 80), np.float32)


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: nn.rms_norm(X, X[0, :5]), ValueError, r"rms_norm: .* x \(4, 80\), scale \(5,\)"),
        (lambda: nn.rms_norm(X[:, :1], X[0]), ValueError, "rms_norm: x has rows of length 1"),
        (lambda: nn.rms_norm(1.0), ValueError, "rms_norm: x is a scalar"),
        (lambda: nn.rms_norm(X * 1j), TypeError, "rms_norm: x is complex64"),
        (lambda: nn.layer_norm(X, None, 1j), TypeError, "layer_norm: bias is complex64"),
        (lambda: nn.layer_norm(X, eps=-1), ValueError, "layer_norm: eps is -1"),
        (lambda: jax.jit(lambda e: nn.layer_norm(X, eps=e))(0.1), TypeError, "a Python number"),
        (lambda: nn.gelu([1.0]), TypeError, "gelu: x is a list"),
        (lambda: nn.softmax(X, 2), ValueError, "softmax: axis"),
        (lambda: nn.softmax(X, (1, -1)), ValueError, "distinct axes"),
        (lambda: nn.softmax(X, 1.0), TypeError, "softmax: axis must be"),
        (lambda: nn.softmax(X, where=X), TypeError, "softmax: where is float32"),
        (lambda: nn.log_softmax(X[0], where=X > 0), ValueError, "log_softmax: where .* axes"),
        (lambda: nn.softmax_cross_entropy(X, X), TypeError, "integer_labels is float32"),
        (lambda: nn.softmax_cross_entropy(X, np.ones((4, 1), int)), ValueError, "one label a row"),
        (lambda: nn.softmax_cross_entropy(X, np.ones(3, int)), ValueError, r"labels \(3,\)"),
        (lambda: nn.softmax_cross_entropy(X, 0, axis=2), ValueError, "distinct axes of logits"),
        (lambda: nn.softmax_cross_entropy(X, 0, where=np.ones(3, bool)), ValueError, "broadcast"),
        (lambda: nn.softmax_cross_entropy(X[:, :0], 0), ValueError, "a class or more"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
