import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jax_ops as jo

X = normal(2, 3)


def fails(schema, function, match, **options):
    with pytest.raises(jax.errors.JaxRuntimeError, match=match):
        jax.block_until_ready(jo.op(schema, **options)(function)(X))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda x: x[..., :2], r"f: its function returned shape \(.*2,?\) for out, where \(.*3"),
        (lambda x: x.sum(0, keepdims=True), "returned shape"),
        (lambda x: x.sum(), r"returned shape \(\)"),
        (lambda x: x.astype(np.int32), "returned int32 for out, where float32 is due"),
        (lambda x: x.astype(np.float16), "returned float16 for out"),
        (lambda x: x + 1j, "returned complex64 for out"),
        (lambda x: None, "returned None for out"),
        (lambda x: (x, x), "returned a tuple for out"),
        (lambda x: x.fill(0), "Arguments are read-only.*`mut`"),
        (lambda x: x.setflags(write=True), "cannot set WRITEABLE"),
        (lambda x: jnp.sin(x), "would deadlock.*Use NumPy"),
        (lambda x: jnp.zeros(3), "would deadlock.*Use NumPy"),
        (lambda x: exit(3), "raised SystemExit"),
    ],
)
def test_a_wrong_function_gets_a_clear_error(function, match, batched):
    fails("f(x: T[d]) -> T[d]", function, match, batched=batched)


@pytest.mark.parametrize(
    ("results", "function", "match"),
    [
        ("(a: T, b: T)", lambda x: x[0], "must return a tuple of: a, b"),
        ("(a: T[1] = 0)", lambda x: x, r"where at most \(1,\) is due"),
        ("int8", lambda x: 300, "returned 300 for out, which is int8"),
        ("int32", lambda x: 0.5, "returned float64 for out"),
    ],
)
def test_results_must_fit_the_schema(results, function, match):
    fails(f"f(x: T[d]) -> {results}", function, match)


def test_a_new_value_for_a_mut_argument_is_refused():
    fails("f(x: mut T) -> ()", lambda x: x + 1, "must update `mut` arguments in place")


def test_an_exception_arrives_with_its_traceback():
    def helper():
        raise KeyError("no such \udc80 thing")

    fails("f(x: T) -> T", lambda x: helper(), r"(?s)test_misuse.py.*in helper.*KeyError: 'no such")


def test_a_kept_view_is_an_error_but_garbage_is_not():
    kept = []
    fails("f(x: T[d]) -> T[d]", lambda x: kept.append(x[1:]) or x, "kept a view of x")

    @jo.op("f(x: T[d]) -> T[d]")
    def cyclic(x):
        cycle = [x]
        cycle.append(cycle)
        return x

    assert_close(cyclic(X), X)


@pytest.mark.parametrize("x64", [False, True])
def test_a_python_float_becomes_the_declared_dtype(x64):
    with jax.enable_x64(x64):
        y = jo.op("f(x: T) -> float32")(lambda x: 42.0)(1.0)
    assert (y.dtype, y.item()) == (np.float32, 42.0)


def test_wider_results_of_the_same_kind_are_narrowed():
    op = jo.op("f(x: T[d]) -> (T[d], int32[d])")(lambda x: (np.float64(x), np.argsort(x)))
    assert_close(op(X), (X, np.argsort(X)))


def test_dtypes_limits_what_is_served():
    op = jo.op("f(x: T) -> T", dtypes=[np.float32])(np.sin)
    assert_close(op(1), np.sin(1))
    with pytest.raises(TypeError, match="no kernel serves T=int32"):
        op(jnp.arange(3))


@pytest.mark.parametrize(
    ("declare", "error", "match"),
    [
        (lambda: jo.op(np.sin), TypeError, "takes a schema"),
        (lambda: jo.op("f(x: T) -> T")(3), TypeError, "decorates a function"),
        (lambda: jo.op("f(x: T, *, k: int) -> T")(lambda x: x), jo.SchemaError, "argument 'k'"),
        (lambda: jo.op("f(x: T, y: T) -> T")(lambda y, x: x), jo.SchemaError, "another order"),
        (lambda: jo.op("f(x: T) -> T", dtypes=["real"]), TypeError, "none of the dtypes"),
        (lambda: jo.op("f(x: T) -> T", dtypes=[]), ValueError, "is empty"),
        (lambda: jo.op("f(a: A, b: B, c: C, d: D) -> A"), ValueError, "List some in dtypes="),
        (lambda: jo.op("f(x: T[d]) -> T")(np.sum)(np.ones((1,) * 13)), ValueError, "at most 12"),
    ],
)
def test_bad_declarations(declare, error, match):
    with pytest.raises(error, match=match):
        declare()
