"""Generated kernels on a GPU, or on the simulated one, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import primitive_cases as cases
import pytest
from compiled import calls, check, check_gradient, lanes_for, strict
from jax import lax
from primitive_cases import sample
from simulator import gpu  # noqa: F401
from support import normal

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning"),
]


def filtered(gain, ys):
    def step(state, y):
        state = jnp.linalg.solve(jnp.eye(2) + gain @ gain.T, state + jnp.tanh(y))
        return state, lax.cond(y > 0, lambda: state[0], lambda: state[1] ** 2)

    return lax.scan(step, jnp.ones(2), ys)[1]


def test_a_loop_with_a_workspace_and_a_shared_gradient():
    args = normal(2, 2) / 2, normal(130, 70)
    assert calls(jax.vmap(strict(filtered), (None, 0)), *args, platform="cuda") == 1
    assert "thread of the GPU" in str(strict(filtered).explain(args[0], args[1][0]))
    check_gradient(filtered, *args, in_axes=(None, 0), tol=2e-4)


@pytest.mark.parametrize("size", [100, 1100, 12_000])
@pytest.mark.slow
def test_a_row_has_a_block(size):
    def loss(x, w, label):
        scores = jax.nn.log_softmax(x * lax.rsqrt(jnp.mean(x * x)) * w)
        return scores.at[label].set(0)[::-1], scores[label], jnp.any(x > 3), x.argmax()

    args = normal(5, size), normal(size), np.arange(5) * 7
    assert "has a block" in str(strict(loss).explain(args[0][0], args[1], 0))
    check_gradient(loss, *args, in_axes=(0, None, 0), tol=1e-3)


def test_reverse_mode_through_a_while_loop():
    def power(x, n):
        return lax.fori_loop(0, n, lambda _, y: y * x, jnp.ones_like(x))

    x, n = np.float32([1.001, 0.5, 2]), np.array([300, 0, 7])
    slopes = jax.vmap(jax.grad(strict(power)))(x, n)
    np.testing.assert_allclose(slopes, n * np.float64(x) ** (n - 1), rtol=1e-4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="max_steps=299"):
        jax.vmap(jax.grad(strict(power, max_steps=299)))(x, n).block_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        ("bool", "rows"),
        ("int8", "rows"),
        ("uint64", "items"),
        ("bfloat16", "rows"),
        ("float32", "items"),
        ("complex128", "items"),
    ],
)
def test_every_primitive(dtype, lanes, x64):
    def arrays(x, v, at):
        return cases.movement(x, v), cases.reductions(x, v), cases.indexing(x, v, at)

    def elements(x, y):
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return cases.elementwise(x, y), cases.math(x, y) if is_inexact else None

    at, size = np.random.default_rng(0).integers(-7, 7, (3, 3)), 9 if lanes == "rows" else 4
    with lanes_for(lanes):
        check(arrays, sample(dtype, 3, 4, size), sample(dtype, 3, size), at)
        check(elements, *sample(dtype, 2, 3, 17, edges=True))


@pytest.mark.slow
def test_random_numbers_and_linear_algebra():
    check(cases.randomness, jax.random.split(jax.random.key(1), 3), sample("float32", 3))
    check(cases.linear_algebra, sample("float32", 3, 5, 5), sample("float32", 3, 5), tol=2e-4)
