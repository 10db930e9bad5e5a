import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, inline, lowered, normal

import jax_ops as jo
from jax_ops._build import builder, nvrtc

SWISH = "swish(x: T, *, beta: float = 1.0) -> T", "return x / (1 + exp(-beta * x));"
NOISY = (
    "noisy(p: mut float32, key: Key, g: float32) -> float32",
    "return results(p - g * key.uniform(), p * g);",
)
ATTRIBUTES = (
    "poly(x: float32, *, c: list[float], on: list[bool], shift: int | None = None, "
    "kinds: list[dtype] = [], negate: bool = False) -> float32",
    """
    X y = 0;
    for (int k = 0; k < c.size(); ++k) y = y * x + (on[k] ? c[k] : 0);
    for (DType kind : kinds) y += 100 * (kind == dtype_of<half>);
    return (negate ? -y : y) + shift.value_or(7);
    """,
)


def swish_reference(x, beta=1.0):
    return x * jax.nn.sigmoid(beta * x)


def check_attributes(poly):
    x = normal(5)
    given = dict(c=[2.0, 5.0, -1.0], on=[True, False, True], kinds=[jnp.int8, jnp.float16])
    assert_close(poly(x, **given, shift=-3, negate=True), -(2 * x**2 - 1 + 100) - 3)
    assert_close(poly(x, c=[], on=[]), np.full(5, 7))


def test_values_and_derivatives_of_any_order(x64):
    swish = jo.elementwise(*SWISH)
    x = normal(3, 37, dtype=np.float64)
    assert_close(swish(x, beta=1.7), swish_reference(x, 1.7), 1e-13)
    assert swish(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    for order in (jax.grad, jax.hessian):
        assert_close(jax.vmap(order(swish))(x[0]), jax.vmap(order(swish_reference))(x[0]), 1e-12)


def test_every_kind_of_attribute():
    check_attributes(jo.elementwise(*ATTRIBUTES))


def test_integers_a_str_attribute_and_a_last_line_that_is_a_comment():
    schema = r"""pick(a: T, b: T, *, how: str = '"\\') -> T"""
    pick = jo.elementwise(schema, 'return how == "\\"\\\\" ? a % b : a / b; // x', dtypes=["int32"])
    assert (pick(17, 5), pick(17, 5, how="other")) == (2, 3)


def test_cuda_values_in_every_dtype(cuda, x64):
    swish = jo.elementwise(*SWISH)
    assert swish.platforms == ("cuda",)
    for dtype, tol in [
        ("float16", 2e-3),
        ("bfloat16", 2e-2),
        ("float32", 1e-5),
        ("float64", 1e-13),
    ]:
        x = normal(2051, dtype=jnp.dtype(dtype))
        assert_close(swish(x, beta=0.5), swish_reference(x.astype(np.float64), 0.5), tol)
    x = normal(9)
    assert_close(jax.vmap(jax.grad(swish))(x), jax.vmap(jax.grad(swish_reference))(x))
    assert swish(x[:0]).shape == (0,)


def test_cuda_broadcasts_and_differentiates_in_both_modes(cuda):
    schema = "f(a: float32, b: float32, c: float32) -> (u: float32, v: float32)"
    op = jo.elementwise(schema, "return results(a * sin(b), max(a, c) * b);")
    args = normal(3, 1, 7), normal(5, 1), normal(7)

    def derivatives(f):
        values, tangents = jax.jvp(f, args, args)
        partial = jax.grad(lambda b: f(args[0], b, args[2])[1].sum())(args[1])
        return values, tangents, jax.vjp(f, *args)[1](values), partial

    def reference(a, b, c):
        return a * jnp.sin(b), jnp.maximum(a, c) * b

    assert_close(derivatives(op), derivatives(reference), 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_sums_half_type_terms_unrounded(cuda, dtype):
    """Each pair of terms cancels but for a remainder that rounding either would lose."""
    scale = jo.elementwise("scale(x: T, w: T) -> T", "return x * w;", dtypes=[dtype])
    eps = float(jnp.finfo(dtype).eps)
    x, dy = (jnp.array(pair * 512 + [0], dtype) for pair in ([1 + eps, 1 + 2 * eps], [1 + eps, -1]))
    dx, dw = jax.vjp(scale, x, jnp.ones((), dtype))[1](dy)
    assert_close((dx, dw), (dy, 512 * eps**2), 0)


def test_cuda_attributes(cuda):
    check_attributes(jo.elementwise(*ATTRIBUTES))


def noisy_results(noisy):
    p, g, keys = normal(3, 9), normal(9), jax.random.split(jax.random.key(1), 3)
    gradient = jax.grad(lambda g: noisy(p, keys[0], g)[0].sum())(g)
    return noisy(p, keys[0], g), jax.vmap(noisy, (0, 0, None))(p, keys, g), gradient


@pytest.fixture(scope="module")
def noisy_from_a_library():
    ops = inline(f"""
        struct Noisy {{
          template <class X> JO_FN auto operator()(X p, jo::Random<X> key, X g) const {{
            return jo::results(p - g * key.uniform(), p * g);
          }}
        }};
        JO_LIBRARY(m) {{ m.op("{NOISY[0]}").elementwise<float>(Noisy()); }}""")
    return noisy_results(ops.noisy)


def test_keys_and_mut_are_as_in_a_library(noisy_from_a_library):
    assert_close(noisy_results(jo.elementwise(*NOISY)), noisy_from_a_library)


def test_cuda_draws_the_same_bits(noisy_from_a_library, cuda):
    assert_close(noisy_results(jo.elementwise(*NOISY)), noisy_from_a_library)


def test_cuda_check_fails_one_call(cuda):
    schema = "scale(x: float32, *, by: float) -> float32"
    scale = jo.elementwise(schema, 'JO_CHECK(by > 0, "by must be positive"); return by * x;')
    with pytest.raises(jax.errors.JaxRuntimeError, match="scale: by must be positive"):
        scale(1.0, by=-1).block_until_ready()
    assert scale(1.5, by=2) == 3


def test_both_compilers_serve_one_op_and_are_cached(found_nvrtc, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CUDA", "1")
    jo.elementwise(*SWISH)
    monkeypatch.delattr(nvrtc, "_compile")
    monkeypatch.delattr(builder.Recipe, "make")
    swish = jo.elementwise(*SWISH)
    assert swish.platforms == ("cpu", "cuda")
    text = lowered(jax.value_and_grad(swish), 1.0, platform="cuda")
    assert "swish.vjp" in text and "exponential" not in text


def test_cuda_compiles_integers_and_complex_numbers(compiles):
    op = jo.elementwise("sq(x: T) -> T", "return x * x;", dtypes=[jnp.int8, jnp.complex64])
    assert "T=complex64" in lowered(op, 1j, platform="cuda")


@pytest.mark.parametrize("compiler", ["host", "nvrtc"])
@pytest.mark.parametrize("line", ["return y + nothing;", "return y % 2;"])
def test_compile_errors_point_at_the_line(request, compiler, line):
    if compiler == "nvrtc":
        request.getfixturevalue("compiles")
    with pytest.raises(jo.BuildError) as error:
        jo.elementwise("f(x: float32) -> float32", f"X y = x;\r\n\r\n  {line}\r\n")
    assert str(error.value).startswith(f"f: line 3 of its body does not compile:\n\n    {line}\n")


def test_cuda_counts_the_results(compiles):
    with pytest.raises(jo.BuildError, match="one value for each mut argument and each result"):
        jo.elementwise("f(x: float32) -> (a: float32, b: float32)", "return x;")


@pytest.mark.parametrize(
    ("schema", "body", "options", "error", "message"),
    [
        ("f(x: T[n]) -> T", "return x;", {}, jo.SchemaError, r"plain numbers, but x is T\[n\]"),
        ("f(new: T) -> T", "return new;", {}, jo.SchemaError, "new has a meaning of its own"),
        ("f(x: T) -> T", "2 * x // return", {}, ValueError, "the body returns nothing"),
        ("f(x: T) -> T", b"return x;", {}, TypeError, "the body must be a string"),
        ("f(x: T) -> T", "return x;\0", {}, ValueError, "has a NUL"),
        ("f(x: T) -> T", "return x;", {"dtypes": ["real"]}, TypeError, "none of the dtypes"),
        ("f(x: T, z: complex64) -> T", "return x;", {}, jo.SchemaError, "Give it dtypes="),
    ],
)
def test_misuse(schema, body, options, error, message):
    with pytest.raises(error, match=f"f: .*{message}"):
        jo.elementwise(schema, body, **options)
