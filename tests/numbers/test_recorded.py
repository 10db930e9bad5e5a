from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jax_ops._core.recorded.body import draw_kinds
from jax_ops._core.recorded.evaluation import evaluate

HEADER = "jo-expression 1\n"


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_select_hides_the_other_side_at_every_order(harness, mode):
    f = harness.function("real_guarded_sqrt")
    for at_four in [1 / 4, -1 / 32, 3 / 256]:
        f = mode(f)
        assert_allclose(jax.jit(jax.vmap(f))(np.array([-1.0, 4.0])), [0, at_four], rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("lgamma", lambda x: mpmath.log(abs(mpmath.gamma(x)))),
        ("polygamma", lambda x: mpmath.psi(2, x)),
        ("i0e", lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x))),
        ("i1e", lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x))),
    ],
)
def test_third_derivative_of_a_special_function(harness, name, exact):
    x = np.array([-20.3, -0.7, 1e-6, 2.5, 7.9, 30])
    third = jax.grad(jax.jacfwd(jax.grad(harness.function(f"real_{name}"))))
    expected = [float(mpmath.diff(exact, mpmath.mpf(v), 3)) for v in x]
    assert_allclose(jax.jit(jax.vmap(third))(x), expected, rtol=1e-9)


def test_higher_orders_of_a_square_at_zero(harness):
    second = jax.grad(jax.grad(harness.function("real_square")))
    assert (second(0.0), jax.grad(second)(0.0)) == (2, 0)


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.jacrev, jax.jacfwd])
def test_hessian(harness, outer, inner):
    body, point = harness.function("real_swish"), jnp.array([0.7, -1.3])
    expected = jax.jit(jax.hessian(lambda v: v[0] * jax.nn.sigmoid(v[0] * v[1])))(point)
    assert_allclose(jax.jit(outer(inner(lambda v: body(*v))))(point), expected, rtol=1e-13)


def test_higher_orders_of_swish_survive_overflow(harness):
    body = harness.function("real_swish")
    second = jax.grad(jax.grad(lambda x: body(x, np.float32(4))))
    x = np.float32([-1000, -25, -22, -21.7, -21.4])
    assert_allclose(jax.jit(jax.vmap(second))(x), 0, atol=1e-32)
    assert_allclose(jax.jit(jax.vmap(jax.grad(second)))(x), 0, atol=1e-32)


def test_outputs_broadcast_and_draws_are_constants(harness):
    text = harness.text("several_outputs")
    assert draw_kinds(text) == ["uniform", "normal"]
    x, uniform, normal = np.float32([[-1], [4]]), np.float32([1, 2, 3]), np.float32(0.5)
    outputs = jax.jit(lambda x: evaluate(text, [x], [uniform, normal]))(x)
    assert [(y.shape, y.dtype) for y in outputs] == [((2, 3), np.float32)] * 4
    expected = np.broadcast_arrays(x * uniform + normal, x > 0, np.e)
    assert_allclose(outputs[:3], expected, rtol=1e-6)

    # The last output is NaN at -1, and must not spoil the gradient of the others.
    def loss(x, uniform):
        return sum(evaluate(text, [x], [uniform, normal])[:3]).sum()

    by_x, by_draw = jax.jit(jax.grad(loss, (0, 1)))(x, uniform)
    assert_array_equal(by_x, [[6], [6]])
    assert_array_equal(by_draw, 0)


def test_gradient_inside_shard_map(harness):
    text, x = harness.text("several_outputs"), np.array([1.0, 4.0])
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    def f(x, draw):
        return sum(evaluate(text, [x], [draw, draw]))

    assert_allclose(jax.jit(jax.grad(lambda x: f(x, 2.0).sum()))(x), 2 + 0.5 / np.sqrt(x))


def test_plain_body_transposes(harness):
    body, y = harness.function("real_linear", plain=True), np.array([4.0, -1.0])
    (transposed,) = jax.linear_transpose(lambda x: body(x, y), np.float64(0))(np.array([1.0, 10.0]))
    assert transposed == 2 / 4 - 10


def test_ten_thousand_operations(harness):
    value, slope = jax.value_and_grad(harness.function("long_loop"))(2.0)
    assert_allclose([value, slope], [10 - 8 * 0.9999**5000, 0.9999**5000], rtol=1e-11)


def test_threads_record_apart(harness):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(harness.text, ["long_loop"] * 8)) == {harness.text("long_loop")}


def test_text_of_the_first_format_is_still_read():
    text = HEADER + "input 0\nconst 3fb999999999999a\nmul 0 1\noutput 2\n"
    assert evaluate(text, [np.float64(3)]) == [3 * 0.1]


@pytest.mark.parametrize(
    ("name", "words"), [("stale_value", "outside this call"), ("endless_loop", "fixed count")]
)
def test_body_that_cannot_be_recorded(harness, name, words):
    with pytest.raises(ValueError, match=words):
        harness.function(name)(1.0)


@pytest.mark.parametrize(
    ("text", "inputs", "error", "words"),
    [
        (HEADER + "input 0\nairy 0\n", [1.0], NotImplementedError, "'airy'.*newer than this"),
        ("jo-expression 2\n", [1.0], NotImplementedError, "newer than this"),
        ("", [1.0], ValueError, "starts with"),
        (HEADER + "input 0\nadd 0 1\n", [1.0], ValueError, "Line 1 .* malformed"),
        (HEADER + "input 1\noutput 0\n", [1.0], ValueError, "reads input 1"),
        (HEADER + "draw uniform\n", [1.0], ValueError, "1 draws, but got 0"),
        (HEADER + "input 0\noutput 0\n", [1], TypeError, "one dtype"),
        (HEADER + "input 0\noutput 0\n", [1j], TypeError, "real inputs"),
        (HEADER + "input 0\noutput 0 0\n", [1.0], TypeError, "complex output"),
    ],
)
def test_errors(text, inputs, error, words):
    with pytest.raises(error, match=words):
        evaluate(text, inputs)
