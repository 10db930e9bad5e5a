import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, lowered, normal

ops, items = kernels("bodies"), kernels("items")


def polar(r, angle):
    return r * jnp.exp(angle), r * angle


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        jax.hessian,
        lambda f, n: jax.jacrev(jax.jacrev(f, n), n),
        lambda f, n: jax.jacrev(jax.jacfwd(f, n), n),
        lambda f, n: jax.jacfwd(jax.jacrev(jax.jacrev(f, 1), n), n),
    ],
    ids=["jacfwd", "jacrev", "hessian", "rev-rev", "rev-fwd", "third"],
)
def test_an_elementwise_body_has_every_order(transform, x64):
    args = normal(2, 3, dtype=np.float64), normal(3, dtype=np.float64)
    assert_close(*(jax.jit(transform(f, (0, 1)))(*args) for f in (ops.polar, polar)), 1e-12)


def test_a_first_derivative_is_one_fused_kernel():
    text = lowered(jax.grad(lambda r, a: ops.polar(r, a).u.sum(), (0, 1)), normal(4, 3), normal(3))
    assert (text.count("custom_call"), text.count('polar.vjp"')) == (1, 1)
    assert "exponential" not in text


def test_half_gradients_sum_in_float32():
    x = jnp.ones(4096, jnp.bfloat16)
    assert jax.grad(lambda a: ops.axpy(a, x, x).astype(np.float32).sum())(jnp.bfloat16(1)) == 4096


def test_the_branch_not_taken_leaves_no_nan_at_any_order():
    f = ops.guarded_root
    for expected in (0.25, -1 / 32, 3 / 256):
        f = jax.grad(f)
        assert_close((f(-1.0), f(4.0)), (0, expected))


def test_an_argument_that_is_not_perturbed_leaves_no_nan():
    assert jax.jvp(lambda x: ops.power(x, 2.0), (-3.0,), (1.0,))[1] == pytest.approx(-6)
    assert jax.grad(jax.grad(ops.power))(-3.0, 2.0) == pytest.approx(2)


def test_integer_arguments_and_bool_results_have_no_tangent():
    assert jax.grad(ops.times)(2.0, 3) == 3
    assert jax.grad(lambda x: x * ops.greater(x, 0.0))(2.0) == 1


def test_a_like_result_is_differentiated_per_example():
    x, w = normal(4, 2, 3), normal(3)

    def run(f):
        loss = lambda x, w: jnp.sin(jax.vmap(f, (0, None))(x, w)).sum()
        return jax.jit(jax.hessian(loss, (0, 1)))(x, w), jax.jit(jax.jacfwd(loss, (0, 1)))(x, w)

    assert_close(run(ops.weigh), run(lambda x, w: (x * w).sum(0)), 1e-4)


def test_a_linear_body_transposes_and_another_refuses():
    assert_close(jax.linear_transpose(ops.tenth, normal(3))(jnp.ones(3)), [np.full(3, 0.1)])
    with pytest.raises(
        NotImplementedError, match="guarded_root: it is not known to be linear in x"
    ):
        jax.linear_transpose(ops.guarded_root, normal(3))(jnp.ones(3))


def test_a_linearized_op_transposes_and_back():
    r, angle, ones = normal(3), normal(3, seed=1), jnp.ones(3)
    _, push = jax.linearize(lambda r: ops.polar(r, angle).u, r)
    pull = jax.linear_transpose(push, r)
    assert_close(
        (push(ones), pull(ones), jax.linear_transpose(pull, r)((ones,))), [np.exp(angle)] * 3
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_each_body_has_forward_mode_on_request(dtype, x64):
    x, p = normal(4, 3, dtype=dtype), np.array(2.5, dtype)
    plain = lambda x, p: (jnp.abs(x) ** p).sum(-1) ** (1 / p)
    assert_close(jax.jacfwd(items.norm, (0, 1))(x, p), jax.jacfwd(plain, (0, 1))(x, p))


def test_an_argument_of_fixed_dtype_is_never_taken_for_a_constant():
    slope = lambda scale: jax.jvp(lambda x: items.scaled(x, scale), (3.0,), (1.0,))[1]
    assert slope(2.0) == 12
    with pytest.raises(NotImplementedError, match="scaled: it has no derivative of order 2"):
        jax.jit(jax.jacfwd(slope))(2.0)
