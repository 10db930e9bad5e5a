import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, normal

bodies, items, calls = kernels("bodies"), kernels("items"), kernels("calls")
X = normal(2, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X, X[:, :2]), {}, ValueError, "w has d=2, but x has d=3. Schema: affine"),
        ((X, normal(4, 3)), {}, ValueError, r"w has leading dimensions \(4,\), but x has \(2,\)"),
        ((X, 1.0), {}, ValueError, "w has shape .., but needs at least 1"),
        ((X,), {}, TypeError, "the argument w is missing"),
        ((X, X, X, X), {}, TypeError, "it takes 3 array arguments, but got 4"),
        ((X, None), {}, TypeError, "w must be an array, not None"),
        ((X, "w"), {}, TypeError, "w must be an array, not str"),
        ((X, [1.0, 2.0, 3.0]), {}, TypeError, "w must be an array, not list. Convert it"),
        ((X, np.array(["a"])), {}, TypeError, "w is no array that JAX takes"),
        ((X, X), {"x": X}, TypeError, "the argument x is given twice"),
        ((X, X), {"eps": 1}, TypeError, "it has no argument or attribute named eps"),
        ((X.astype(int), X.astype(int)), {}, TypeError, "no kernel serves T=int32.*astype"),
        ((X, jax.random.key(0)), {}, TypeError, "w is key<fry>, which no op takes"),
        ((np.ones((1,) * 14), X), {}, ValueError, "x has more than 12 leading"),
    ],
)
def test_a_bad_argument_is_named(args, kwargs, error, message):
    with pytest.raises(error, match=f"^affine: {message}"):
        items.affine(*args, **kwargs)


def test_arrays_may_be_given_by_keyword():
    assert_close(items.affine(X, b=X[0], w=X[1]), X * X[1] + X[0])


@pytest.mark.parametrize(
    ("a", "b"), [("float16", "float32"), ("bfloat16", "float16"), ("int32", "bfloat16")]
)
def test_a_variable_promotes_as_jax_numpy_does(a, b):
    x, y = jnp.ones(2, a), jnp.ones(2, b)
    assert bodies.axpy(2.0, x, y).dtype == (2.0 * x + y).dtype


def test_python_numbers_take_the_kernels_dtype(x64):
    assert bodies.axpy(1, 2, 3).dtype == np.float64
    assert items.square(3).dtype == np.float32
    assert items.take(np.arange(3.0), 2) == 2


def test_a_fixed_dtype_is_widened_but_never_narrowed():
    assert bodies.times(X, np.int8(2)).dtype == np.float32
    with pytest.raises(TypeError, match="times: n is float32, but must be int32"):
        bodies.times(X, 2.5)


def test_attributes_of_every_type_arrive():
    out = calls.echo(
        flag=True, small=-128, large=3 << 40, real=4, text="é\0$(x)", type=jnp.bfloat16,
        ints=np.array([1, 2, 3]), words=["ab", "", "c"], maybe=np.float32(0.5),
    )  # fmt: skip
    text = sum(byte + 1 for byte in "é\0$(x)".encode())
    assert out.tolist() == [1, -128, 3, 0.25, text, 1, 6, 3, 0.5]
    assert calls.echo().tolist() == [0, 0, 0, 1, 0, 0, 0, 0, -1]


def test_attributes_that_hash_alike_stay_apart():
    assert [float(calls.echo(real=r)[3]) for r in (0.0, -0.0)] == [np.inf, -np.inf]
    calls.echo(small=1)
    for value in (True, 1.0):
        with pytest.raises(TypeError, match="echo: the attribute small must be int"):
            calls.echo(small=value)


@pytest.mark.parametrize(
    ("attrs", "error", "message"),
    [
        ({"small": 128}, ValueError, "small is 128, but its kernel takes -128 to 127"),
        ({"large": 2**63}, ValueError, "large does not fit"),
        ({"ints": [2**31]}, ValueError, "ints is 2147483648"),
        ({"ints": 3}, TypeError, r"ints must be list\[int\]"),
        ({"real": None}, TypeError, "real must be float, not None"),
        ({"type": "nonsense"}, TypeError, "type must be dtype"),
        ({"text": "\ud800"}, ValueError, "text is not valid Unicode"),
    ],
)
def test_a_bad_attribute_is_named(attrs, error, message):
    with pytest.raises(error, match=f"^echo: .*{message}"):
        calls.echo(**attrs)


def test_a_missing_attribute_is_named():
    with pytest.raises(TypeError, match="horner: give the attribute coefficients, by keyword"):
        bodies.horner(X)


def test_a_traced_attribute_is_told_to_become_an_array():
    with pytest.raises(TypeError, match=r"real is traced.*Declare it as an array"):
        jax.jit(lambda r: calls.echo(real=r))(1.0)


def test_an_op_describes_itself():
    assert (items.affine.name, items.affine.platforms[0]) == ("affine", "cpu")
    assert items.total.schema == "total(x: T[n]) -> T"
    assert str(inspect.signature(bodies.step)) == "(p, g, *, rate=0.5)"
