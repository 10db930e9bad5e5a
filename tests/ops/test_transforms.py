import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, lowered, normal

items, bodies, calls = kernels("items"), kernels("bodies"), kernels("calls")


def test_vmap_adds_a_leading_dimension_whichever_axis_is_mapped():
    x = jnp.array([[1.0, 2], [3, 4]])
    assert jax.vmap(items.total)(x).tolist() == [3, 7]
    assert jax.vmap(items.total, 1)(x).tolist() == [4, 6]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [((0, 0), (1, None)), ((2, None), (None, 0)), ((None, 1), (2, 1)), ((1, 2), (0, 1))],
)
def test_nested_vmap_takes_any_axes(outer, inner):
    def grown(shape, *steps):
        for axis, size in steps:
            shape = shape if axis is None else (*shape[:axis], size, *shape[axis:])
        return shape

    x, w = (normal(*grown(s, (i, 4), (o, 2))) for s, i, o in zip([(3, 5), (5,)], inner, outer))
    twice = lambda f: jax.vmap(jax.vmap(f, inner), outer)(x, w)
    assert_close(twice(items.affine), twice(jnp.multiply))
    assert_close(
        twice(lambda x, w: items.affine_grad(x, w, None, x).dw), twice(lambda x, w: (x * x).sum(0))
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_is_one_custom_call_that_copies_nothing(axis):
    mapped = jax.jit(jax.vmap(items.affine, (axis, None), axis))
    compiled = mapped.lower(normal(64, 32, 256), normal(256)).compile()
    assert compiled.as_text().count("custom_call_target") == 1
    assert compiled.memory_analysis().temp_size_in_bytes == 0


def test_vmap_keeps_an_absent_argument_absent_and_may_be_empty():
    assert jax.vmap(lambda x: items.affine(x, x, None))(np.ones((0, 3))).shape == (0, 3)


def test_vmap_loops_over_whole_arrays():
    a, b = normal(4, 2, 3), normal(2)
    flat, _ = jax.vmap(lambda a: calls.concat([a, b]))(a)
    assert_close(flat, np.stack([np.append(row, b) for row in a]))


def test_per_example_gradients_are_kept_apart_and_a_batch_gradient_is_summed():
    x, w = normal(4, 3, 5), normal(5)
    loss = lambda w, x: items.affine(x, w).sum()
    assert_close(jax.vmap(jax.grad(loss), (None, 0))(w, x), x.sum(1))
    assert_close(jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, x).sum())(w), x.sum((0, 1)))


CONTROL = {
    "scan": lambda f: (
        lambda x: jax.lax.scan(lambda c, a: (f(a, c, x), None), x, jnp.arange(3.0))[0]
    ),
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() > 0, lambda: f(x, x, x), lambda: f(x, 2.0, x)),
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x, f(x, x, 1.0), x)),
}


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow_has_values_and_gradients(name):
    def run(f):
        loss = lambda x: jnp.sin(CONTROL[name](f)(x)).sum()
        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(normal(4, 3))

    assert_close(run(bodies.axpy), run(lambda a, x, y: a * x + y), 1e-4)


def test_while_loop_has_forward_mode():
    def run(f):
        loop = lambda x: jax.lax.while_loop(lambda c: c < 100, lambda c: f(c, x, 1.0), x)
        return jax.jvp(loop, (2.0,), (1.0,))

    assert_close(run(bodies.axpy), run(lambda a, x, y: a * x + y))


def test_ops_run_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jax.grad(jax.grad(lambda x: bodies.axpy(x, x, x)))(3.0), 2.0)


# Each maps a function of (x, w) with a result like x to another.
TRANSFORMS = [
    jax.jit,
    jax.checkpoint,
    lambda f: jax.grad(lambda x, w: jnp.sin(f(x, w)).sum()),
    lambda f: lambda x, w: x * jax.grad(lambda w: jnp.sin(f(x, w)).sum())(w),
    lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w))[1],
    lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, jnp.cos(w)),
    lambda f: lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, x / 2], 1), w).mean(0),
    lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, w / 2])).mean(0),
]


@pytest.mark.parametrize("seed", range(16))
def test_stacked_transforms_equal_plain_jax(seed):
    if seed % 2:
        ours, plain = (lambda x, w: bodies.polar(x, w).u), lambda x, w: x * jnp.exp(w)
    else:
        ours, plain = kernels("items").affine, jnp.multiply
        ours.def_reference(lambda x, w, b: x * w)
    for k in np.random.default_rng(seed).integers(len(TRANSFORMS), size=4):
        ours, plain = TRANSFORMS[k](ours), TRANSFORMS[k](plain)
    x, w = normal(2, 3) / 2, normal(3) / 2
    assert_close(jax.jit(ours)(x, w), jax.jit(plain)(x, w), 1e-4)


def test_a_platform_without_a_kernel_takes_the_reference_or_raises():
    assert "custom_call" not in lowered(
        jax.grad(lambda x: bodies.axpy(x, x, x)), 1.0, platform="tpu"
    )
    with pytest.raises(
        NotImplementedError, match=r"total: it has no kernel for tpu.*def_reference"
    ):
        lowered(items.total, normal(3), platform="tpu")


def test_x64_may_be_switched_between_calls():
    for on, _ in itertools.product([False, True], range(2)):
        with jax.enable_x64(on):
            slope = jax.grad(bodies.tenth)(1.0)
            assert (slope.dtype, slope) == (
                (np.float64, 0.1) if on else (np.float32, np.float32(0.1))
            )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_a_real_body_may_return_a_complex_number(dtype):
    def plain(r, angle):
        r, angle = r.astype(np.float32), angle.astype(np.float32)
        return r * (r + 1j * angle**2), (r + angle).astype(dtype)

    def everything(f, *args):
        loss = lambda *xs: ((2 - 3j) * f(*xs)[0]).real.sum()
        return jax.vmap(f, (0, None))(*args), jax.grad(loss)(*args), jax.hessian(loss, 1)(*args)

    args = normal(2, 3, dtype=dtype), normal(3, dtype=dtype)
    assert [y.dtype for y in bodies.wave(*args)] == [np.complex64, dtype]
    ours, due = (jax.jit(everything, static_argnums=0)(f, *args) for f in (bodies.wave, plain))
    assert_close(ours, due, 2e-2 if dtype is jnp.bfloat16 else 1e-5)
