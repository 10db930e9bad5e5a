"""`.each(f).autodiff()`, and bodies of either form whose branches could hide a derivative."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from simulator import on_gpu
from support import ROOT, assert_close, inline, needs_nvcc, normal

import jax_ops as jo

# Optimising all its number types would take several times as long.
ops = jo.load(ROOT / "tests/kernels/autodiff.cc", cflags=["-O0", "-Dalways_inline=unused"])
MODES = [jax.jacfwd, jax.jacrev]
FAILED = (jax.errors.JaxRuntimeError, ValueError)


def everything(state, terms, gain):
    new_state, least, _ = ops.everything(state, terms, gain, 2)
    return new_state, least


def plain_everything(state, terms, gain):
    total = 0.5 + sum(jnp.sin(term) * state[..., ::-1] for term in terms)
    scale = 6 * (1 if gain is None else gain[..., None]) / (state**2).sum(-1, keepdims=True)
    # XLA's gradient of min compares with a value that it may have rounded otherwise.
    return total * scale, jnp.sort(total * scale)[..., 0]


def loss_of(function):
    return lambda *args: sum(jnp.sin(y / 8).sum() for y in function(*args))


@pytest.mark.parametrize("gain", [None, np.float32(1.5)])
@pytest.mark.parametrize("batch", [(), (2, 150)])
def test_a_gradient_follows_every_kind_of_parameter(batch, gain):
    args = normal(*batch, 5), [normal(5, seed=1), normal(*batch[1:], 5, seed=2)], gain
    ours, plain = (jax.grad(loss_of(f), (0, 1, 2)) for f in (everything, plain_everything))
    assert_close(jax.jit(ours)(*args), jax.jit(plain)(*args), 2e-4)


def test_an_item_that_outgrows_the_tape_runs_again_from_its_first_state():
    args = normal(150_000), [normal(150_000, seed=1)], None
    ours, plain = (
        jax.grad(lambda *xs, f=f: f(*xs)[0].sum() * 1e4) for f in (everything, plain_everything)
    )
    assert_close(jax.jit(ours)(*args), jax.jit(plain)(*args), 2e-3)


def test_derivatives_that_add_up_many_equal_terms_do_not_drift():
    x, gain = np.full(200_000, 0.3, np.float32), np.float32(1)
    loss = lambda x, gain: everything(x, [], gain)[0].sum()  # It is 3 gain / x^2.
    by_tape, second = jax.jvp(lambda x: jax.grad(loss, (0, 1))(x, gain)[1], (x,), (x,))
    found = jax.grad(loss, 1)(x, gain), by_tape, second
    np.testing.assert_allclose(found, np.array([3, 3, -6]) / float(x[0]) ** 2, rtol=3e-6)


def test_per_example_gradients_of_one_list_item_in_bfloat16():
    def gradient(f, dtype):
        x, w = (normal(*shape, dtype=jnp.bfloat16).astype(dtype) for shape in [(3, 5), (5,)])
        loss = lambda w, x: f(x, [x, w], None)[0].sum()
        return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(w, x)

    assert_close(gradient(everything, jnp.bfloat16), gradient(plain_everything, np.float32), 2e-2)


def test_few_inputs_take_forward_passes_and_many_a_tape():
    args = normal(4, 5), [normal(5)], np.float32(2)
    for by, kernel in [(2, "everything.jvp"), (0, "everything.vjp")]:
        gradient = jax.jit(jax.grad(loss_of(everything), by))
        assert f'op = "{kernel}"' in gradient.lower(*args).as_text()
        assert_close(gradient(*args), jax.grad(loss_of(plain_everything), by)(*args), 1e-4)


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
def test_second_derivatives_in_every_order_of_modes(outer, inner):
    def second(f):
        loss = lambda x, gain: loss_of(f)(x, [x[0]], gain)
        return jax.jit(outer(inner(loss, (0, 1)), (0, 1)))(normal(2, 3), np.float32(0.5))

    assert_close(second(everything), second(plain_everything), 2e-4)


def test_functions_have_their_hessians_and_no_third_order(x64):
    def plain(x):
        a, b, c = x[:3]
        rest = jnp.tanh(c) / jax.lax.stop_gradient(a) + jax.lax.polygamma(1.0, b)
        return jax.lax.lgamma(a) * b**c + jnp.maximum(a, b) * jnp.hypot(b, c) + rest

    x = np.array([2.5, 0.7, 0, 1, 1])
    both = lambda f: jax.jit(lambda x: (jax.grad(f)(x), jax.hessian(f)(x)))(x)
    assert_close(both(ops.functions), both(plain), 1e-11)
    with pytest.raises(NotImplementedError, match="first and second derivatives only"):
        jax.jit(jax.jacfwd(jax.hessian(ops.functions)))(x)


@pytest.mark.parametrize("n", [2, 7])
def test_a_gradient_draws_the_bits_that_the_value_drew(n):
    key, x = jax.random.key(0), normal(3, n)
    for f in (ops.noisy, jax.vmap(ops.noisy, (None, 0))):
        assert_close(jax.grad(lambda x: f(key, x).sum())(x), 2 * f(key, x) / x)  # noqa: B023


def test_a_sharded_gradient_equals_the_plain_one():
    mesh = jax.make_mesh((4,), "x", devices=jax.devices("cpu")[:4])
    x, w = normal(8, 5), normal(5)
    gradient = lambda f: jax.jit(jax.grad(lambda w, x: loss_of(f)(x, [w], None)))
    expected = gradient(plain_everything)(w, x)
    with jax.set_mesh(mesh):
        assert_close(gradient(everything)(w, jax.device_put(x, jax.P("x"))), expected, 1e-4)


def branching(mode, how, mean, e):
    derivative = jax.jit(mode(lambda x: ops.branching(x, how=how)))
    return np.asarray(derivative(np.array([mean, e, *[1.0] * 3])))[:2]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("how", "mean", "e"),
    [
        ("newton", 1, 0),
        ("newton", 0, 0.5),
        ("loose", 1, 5e-5),
        ("coarse", 1, 0),
        ("coarse", 1, 0.005),
        ("squares", 1, 5e-5),
        ("bisection", 1, 0.3),
        ("short bisection", 1, 0.3),
        ("shortcut", 2, 0),
    ],
)
def test_a_branch_that_hides_a_dependence_is_refused(mode, how, mean, e, x64):
    with pytest.raises(FAILED, match=r"branching.*derivative is wrong here.*jo::with_slopes"):
        branching(mode, how, mean, e)


@pytest.mark.parametrize("mode", MODES)
def test_harmless_branches_and_exact_rules_pass(mode, x64):
    anomaly = scipy.optimize.brentq(lambda a: a - 0.5 * np.sin(a) - 1, 0, 3, xtol=1e-15)
    converged = np.array([1, np.sin(anomaly)]) / (1 - 0.5 * np.cos(anomaly))
    for how, e, expected in [
        ("newton", 0.5, converged),
        ("rule", 0.5, converged),
        ("rule", 0, [1, np.sin(1)]),
        ("series", 0, [1, 0.5]),
        ("kink", 0.5, [0, 0]),
        ("huber", 0.003, [0, 0.3]),
        ("shrink", 0, [0, 0]),
        ("shrink", 5e-5, [0, 0]),
        ("indicator", 0.005, [0, 0]),
        ("vouched", 0.005, [0, 0]),
        ("library", 0, [-scipy.special.j1(1), 0]),
    ]:
        assert_close(branching(mode, how, 1, e), np.array(expected), 1e-7)


def test_a_hard_threshold_is_no_solver():
    x = np.linspace(-0.03, 0.03, 50, dtype=np.float32)
    assert_close(jax.vmap(jax.grad(ops.threshold))(x), np.float32(abs(x) > 0.01))


@pytest.mark.parametrize("by", [2, (1, 2), (0, 1, 2)])
def test_a_search_in_a_table_is_no_bisection(by):
    knots, x = np.linspace(1, 2, 4097, dtype=np.float32), 1.5 + normal(500) / 8
    losses = (lambda *xs: ops.interpolate(*xs).sum()), lambda k, v, x: jnp.interp(x, k, v).sum()
    assert_close(*(jax.jit(jax.grad(f, by))(knots, normal(4097), x) for f in losses), 1e-2)


def test_a_hessian_uses_the_exact_rule_or_says_why_not(x64):
    # At e = 0 the anomaly is M + e sin M + e^2 sin M cos M.
    hessian = branching(jax.hessian, "rule", 1, 0)[:, :2]
    assert_close(hessian, np.array([[0, np.cos(1)], [np.cos(1), np.sin(2)]]), 1e-12)
    with pytest.raises(FAILED, match="slopes of jo::with_slopes to take `auto`"):
        branching(jax.hessian, "library", 1, 0)
    # One step of Newton's method gives the first derivative there, but not the second.
    with pytest.raises(FAILED, match="derivative is wrong here"):
        branching(jax.hessian, "newton", 1, 0)


def test_what_reverse_mode_cannot_do_is_explained(x64):
    with pytest.raises(FAILED, match="e is -1"):
        branching(jax.grad, "newton", 1, -1)
    with pytest.raises(FAILED, match="threads that its body starts"):
        branching(jax.grad, "thread", 1, 0)
    with pytest.raises(NotImplementedError, match="real floats, and not complex64"):
        jax.jvp(ops.square, (np.complex64(1j),), (np.complex64(1),))


@pytest.mark.slow
def test_a_tape_has_a_limit(x64):
    with pytest.raises(FAILED, match="limit of 1 GiB"):
        branching(jax.grad, "endless", 1, 0)


@pytest.mark.parametrize("name", ["newton", "rule", "checked"])
def test_an_elementwise_solver_is_right_alone_and_beside_others(name, x64):
    slopes = jax.jit(jax.vmap(jax.grad(getattr(ops, name), (0, 1))))
    assert_close(slopes(np.ones(1), np.zeros(1)), (np.ones(1), np.sin([1])), 1e-12)
    by_mean, by_e = slopes(np.array([1.0, 0]), np.array([0, 0.5]))
    assert_close((by_mean, by_e), (np.array([1, 2]), np.sin([1, 0])), 1e-12)


@pytest.mark.parametrize("name", ["held", "bisection", "endless"])
@pytest.mark.parametrize("mode", MODES)
def test_an_elementwise_solver_whose_steps_mislead_is_refused(name, mode, x64):
    op = getattr(ops, name)
    assert_close(op(1.0, 0.0), 1.0, 1e-12)
    with pytest.raises(NotImplementedError, match=r"(?s)def_[jv]+p.*jo::with_slopes"):
        mode(op, 1)(1.0, 0.0)


@pytest.mark.parametrize(
    "how", ["argument", "both sides", "equal", "copysign", "sign", "either way", "one way"]
)
def test_every_way_to_steer_an_elementwise_solver_is_refused(how, x64):
    with pytest.raises(NotImplementedError, match="jo::with_slopes"):
        jax.grad(ops.steered, 1)(1.0, 0.0, 1e-12, how=how)


@pytest.mark.parametrize(("how", "slope"), [("remainder", 1), ("shrink", 1.5**13), ("raise", 1)])
def test_other_loops_of_choices_keep_their_derivatives(how, slope, x64):
    assert_close(jax.grad(ops.steered)(0.7, 0.0, 0.01, how=how), slope, 1e-12)


@pytest.mark.slow
def test_eigen_types(x64):
    if not Path("/usr/include/eigen3").exists():
        pytest.skip("Eigen is not installed (libeigen3-dev)")
    op = inline(
        """
        #include <eigen3/Eigen/LU>
        struct Gaussian {
          template <class T>
          void operator()(jo::In<T, 2> a, jo::In<T, 1> x, jo::Out<T> y) const {
            using Matrix = Eigen::Matrix<T, 3, 3, Eigen::RowMajor>;
            const Eigen::Map<const Matrix> root(a.data());
            const Eigen::Map<const Eigen::Matrix<T, 3, 1>> v(x.data());
            const Eigen::Matrix<T, 3, 3> covariance = 2.0 * root * root.transpose();
            const T determinant = covariance.determinant();
            *y = v.dot(covariance.inverse() * v) + jo::log(determinant) +
                 v.norm();
          }
        };
        JO_LIBRARY(m) { m.op("f(a: T[3, 3], x: T[3]) -> T").each<double>(Gaussian{}).autodiff(); }
        """,
        cflags=["-O0", "-Dalways_inline=unused"],
    ).f

    def plain(a, x):
        covariance = 2 * a @ a.T
        spread = jnp.linalg.slogdet(covariance)[1]
        return x @ jnp.linalg.solve(covariance, x) + spread + jnp.linalg.norm(x)

    args = normal(3, 3, dtype=float), normal(3, dtype=float)
    both = lambda f: jax.jit(lambda *xs: (jax.grad(f, (0, 1))(*xs), jax.hessian(f)(*xs)))(*args)
    assert_close(both(op), both(plain), 1e-9)


@needs_nvcc
@pytest.mark.slow
def test_a_gpu_takes_forward_passes_and_refuses_an_early_exit():
    with on_gpu():
        ops = inline(
            """
            struct Root {
              template <class T>
              JO_FN void operator()(jo::In<T, 1> x, jo::Out<T> y) const {
                const T square = jo::sum<T>(x.size(), [&](auto i) { return x[i]; });
                for (*y = 1; jo::abs(*y * *y - square) > 1e-5;) *y = (*y + square / *y) / 2;
              }
            };
            struct Other {
              template <class T>
              JO_FN void operator()(jo::In<T> x, bool bisects, jo::Out<T> y) const {
                T low = 0, high = 3;
                for (int i = 0; i < 22 && bisects; ++i) {
                  *y = (low + high) / 2;
                  (*y * *y < *x ? low : high) = *y;
                }
                if (bisects) return;
                for (*y = 1; jo::abs(*y * *y - *x) > 1e-2;) *y = (*y + *x / *y) / 2;
              }
            };
            JO_LIBRARY(m) {
              m.op("root(x: T[n]) -> T").each<float>(Root{}).autodiff();
              m.op("other(x: T, *, bisects: bool) -> T").each<float>(Other{}).autodiff();
            }
            """
        )
        gradient = jax.jit(jax.grad(ops.root))
        assert_close(gradient(np.full(18, 0.5, np.float32)), np.full(18, 1 / 6), 1e-4)
        with pytest.raises(FAILED, match="before the derivative had converged"):
            np.asarray(gradient(np.eye(18, dtype=np.float32)[0]))
        for x, bisects in [(2.0, True), (2.25, True), (1.005, False)]:
            with pytest.raises(FAILED, match="before the derivative had converged"):
                np.asarray(jax.jit(jax.grad(partial(ops.other, bisects=bisects)))(x))
