"""Each layer against Flax's own, on the other's checkpoint."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_python

import jax_ops as jo

linen = pytest.importorskip("flax.linen", exc_type=ImportError)
try:
    from flax import nnx
except ImportError:
    nnx = None
needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx does not import with this JAX")

X = normal(2, 7, 64)
BF16 = jnp.bfloat16
# In JAX 0.11, XLA's own bfloat16 gradient of a weight is off by up to 0.2.
BF16_TOLERANCE = 0.1 if jax.__version__.startswith("0.11.") else 0.05


def filled(shapes):
    """Ones and zeros would hide a weight that is not applied."""
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(normal(*w.shape, seed=k) / 8 for k, w in enumerate(leaves))


def key():
    """This generator compiles faster than the default one."""
    return jax.random.key(0, impl="unsafe_rbg")


def rngs():
    return nnx.Rngs(key())


def assert_alike(functions, shapes, x, uses_kernel):
    """Takes ours and then Flax's: functions of parameters and an input, and those parameters."""
    assert jax.tree.flatten(shapes[0]) == jax.tree.flatten(shapes[1])

    def with_gradients(function, params, x):
        y, pull = jax.vjp(function, params, x)
        return y, pull(normal(*y.shape, dtype=y.dtype))

    args = filled(shapes[1]), x
    both = jax.jit(lambda *args: [with_gradients(f, *args) for f in functions]).lower(*args)
    assert ("@jax_ops" in both.as_text()) == uses_kernel
    actual, expected = both.compile({"xla_backend_optimization_level": 0})(*args)
    dtypes = [y.dtype for y in jax.tree.leaves(expected)]
    assert [y.dtype for y in jax.tree.leaves(actual)] == dtypes
    assert_close(actual, expected, BF16_TOLERANCE if BF16 in dtypes else 2e-5)


def compare_nnx(layers, x, uses_kernel, **call):
    def apply(make, params, x):
        layer = make(rngs=rngs())
        nnx.update(layer, params)
        return layer(x, **call)

    layers = list(layers)
    shapes = [jax.eval_shape(lambda f=f: nnx.state(f(rngs=rngs()), nnx.Param)) for f in layers]
    assert_alike([partial(apply, make) for make in layers], shapes, x, uses_kernel)


def compare_linen(layers, x, uses_kernel, **call):
    # Inside another module, a layer's class gives its name.
    def nested(make):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return make()(x, **call)

        return Model()

    models = list(map(nested, layers))
    shapes = [jax.eval_shape(model.init, key(), x) for model in models]
    assert_alike([partial(model.apply, rngs=key()) for model in models], shapes, x, uses_kernel)


LAYERS = pytest.mark.parametrize(
    "name, options, dtype, uses_kernel",
    [
        ("LayerNorm", {"epsilon": 0.1}, np.float32, True),
        ("LayerNorm", {"use_scale": False, "dtype": BF16}, np.float32, True),
        ("LayerNorm", {"epsilon": np.array(0.1, np.float32)}, np.float32, False),
        ("LayerNorm", {"reduction_axes": (1, 2)}, np.float32, False),
        ("RMSNorm", {"feature_axes": (2,)}, BF16, True),
        ("RMSNorm", {"reduction_axes": 1}, np.float32, False),
        ("Linear", {}, np.float32, True),
        ("Linear", {"use_bias": False, "dtype": BF16}, np.float32, True),
        ("Linear", {"precision": "highest"}, np.float32, False),
    ],
)


@needs_nnx
@LAYERS
def test_nnx(name, options, dtype, uses_kernel):
    sizes = (64, 1040) if name == "Linear" else (64,)
    layers = (partial(getattr(m, name), *sizes, **options) for m in (jo.flax.nnx, nnx))
    compare_nnx(layers, X.astype(dtype), uses_kernel)


@LAYERS
def test_linen(name, options, dtype, uses_kernel):
    name, sizes = ("Dense", (1040,)) if name == "Linear" else (name, ())
    layers = (partial(getattr(m, name), *sizes, **options) for m in (jo.flax.linen, linen))
    compare_linen(layers, X.astype(dtype), uses_kernel)


@needs_nnx
def test_a_masked_norm_runs_flaxs_code():
    layers = (partial(m.LayerNorm, 64) for m in (jo.flax.nnx, nnx))
    compare_nnx(layers, X, False, mask=X > -1)


@pytest.mark.parametrize("precision", [None, "highest"])
@needs_nnx
def test_activation(precision):
    layer = jo.flax.nnx.Linear(64, 8, activation="silu", precision=precision, rngs=rngs())
    kernel = layer.kernel[...]
    dense = jo.flax.linen.Dense(8, use_bias=False, precision=precision, activation="silu")
    assert_close(
        [layer(X), dense.apply({"params": {"kernel": kernel}}, X)], [jax.nn.silu(X @ kernel)] * 2
    )


@needs_nnx
def test_an_unknown_activation():
    with pytest.raises(ValueError, match=r"activation is 'swish', but must be one of .*silu"):
        jo.flax.nnx.Linear(4, 4, activation="swish", rngs=rngs())


@pytest.mark.parametrize("dropout_rate", [0.0, 0.5])
@needs_nnx
def test_attention_in_nnx(dropout_rate):
    options = {"dropout_rate": dropout_rate, "deterministic": False, "decode": False}
    layers = (
        partial(nnx.MultiHeadAttention, 4, 64, num_kv_heads=2, attention_fn=f, **options)
        for f in (jo.flax.attention_fn, nnx.dot_product_attention)
    )
    compare_nnx(layers, X, True, is_causal=True)


@pytest.mark.parametrize("dropout_rate", [0.0, 0.5])
def test_attention_in_linen_with_two_batch_axes(dropout_rate):
    options = {"dropout_rate": dropout_rate, "deterministic": False, "broadcast_dropout": False}
    layers = (
        partial(linen.MultiHeadAttention, 4, attention_fn=f, **options)
        for f in (jo.flax.attention_fn, linen.dot_product_attention)
    )
    mask = np.float32(normal(3, 1, 1, 7, 7) > 0)
    mask[0, 0, 0, 2] = 0
    compare_linen(layers, normal(3, 2, 7, 64), True, mask=mask)


@pytest.mark.parametrize(
    "options",
    [{"force_fp32_for_softmax": True}, {"mask": np.ones((3, 1, 1, 5, 5))}, {"bias": 0.5}],
)
def test_attention_has_the_shape_and_dtype_of_linens(options):
    x = normal(1, 2, 5, 4, 16, dtype=BF16)
    functions = jo.flax.attention_fn, linen.dot_product_attention
    ours, theirs = (jax.eval_shape(partial(f, **options), x, x, x) for f in functions)
    assert ours == theirs


@needs_nnx
def test_decoding_from_a_cache_equals_causal_attention():
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def both(x):
        layer = nnx.MultiHeadAttention(2, 64, attention_fn=jo.flax.attention_fn, rngs=rngs())
        layer.init_cache(x.shape)
        steps = [layer(x[:, k : k + 1], decode=True) for k in range(2)]
        return jnp.concatenate(steps, 1), layer(x, decode=False, is_causal=True)[:, :2]

    assert_close(*both(X))


@pytest.mark.slow
def test_flax_is_optional():
    code = """
        import sys
        sys.modules["flax"] = None
        import jax_ops as jo
        try:
            jo.flax
        except ImportError as error:
            print(error)
    """
    assert 'pip install "jax-ops[flax]"' in run_python(code)
