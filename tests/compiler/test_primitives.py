"""Every primitive at every dtype, against JAX. One kernel holds many, to save builds."""

import jax
import jax.numpy as jnp
import numpy as np
import primitive_cases as cases
import pytest
from compiled import check, check_gradient, lanes_for, strict
from jax import lax
from primitive_cases import DTYPES, sample

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

# With a lane for each item, in registers and in buffers, and with lanes along the rows.
FORMS = [("items", 4), ("items", 19), ("rows", 19)]


def matrix(dtypes, quick):
    """float32 in each form, and the other dtypes in one each. All but the `quick` ones are slow."""
    rows = [(dtype, *FORMS[(k + 1) % 3]) for k, dtype in enumerate(dtypes) if dtype != "float32"]
    rows += [("float32", *form) for form in FORMS]
    params = [pytest.param(*row, marks=() if row in quick else pytest.mark.slow) for row in rows]
    return pytest.mark.parametrize(("dtype", "lanes", "size"), params)


@pytest.fixture(autouse=True)
def settings(request, x64):
    with lanes_for(request.node.callspec.params.get("lanes", "items")):
        yield


@matrix(DTYPES, [("float32", "rows", 19)])
def test_elementwise(dtype, lanes, size):
    check(cases.elementwise, *(sample(dtype, 9, size, seed=k, edges=True) for k in range(2)))


@matrix([d for d in DTYPES if "float" in d or "complex" in d], [("float32", "items", 19)])
def test_math(dtype, lanes, size):
    size = 1 if size == 4 else size
    check(cases.math, *(sample(dtype, 9, size, seed=k, edges=True) for k in range(2)))


# Those left out move as signed integers do, and uint8 has the unsigned reductions.
MOVED = [dtype for dtype in DTYPES if dtype not in ("uint16", "uint32", "uint64")]


@matrix(MOVED, [("float32", "items", 4)])
def test_movement_reductions_and_indexing(dtype, lanes, size):
    def function(x, v, at):
        return cases.movement(x, v), cases.reductions(x, v), cases.indexing(x, v, at)

    at = np.random.default_rng(0).integers(-size - 2, size + 2, (9, 3))
    x, v = sample(dtype, 9, 4, size), sample(dtype, 9, size, seed=1)
    check(function, x, v, at)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "size"), FORMS[1:])
def test_nan_infinity_and_zeros_in_reductions(lanes, size):
    x, v = sample("float32", 9, 4, size, edges=True), sample("float32", 9, size, edges=True)
    check(lambda x, v: {**cases.reductions(x, v), "own": None, "cumlogsumexp": None}, x, v)


@pytest.mark.parametrize(
    ("lanes", "size"), [pytest.param(*f, marks=pytest.mark.slow) for f in FORMS[::2]]
)
def test_gradients_of_movement_reductions_and_indexing(lanes, size):
    def function(x, v, at):
        return cases.movement(x, v), cases.reductions(x, v), cases.indexing(x, v, at)

    at = np.random.default_rng(0).integers(-size - 2, size + 2, (9, 3))
    check_gradient(
        function, sample("float64", 9, 4, size), sample("float64", 9, size), at, tol=1e-9
    )


@pytest.mark.parametrize(
    ("dtype", "lanes", "size"),
    [
        ("float32", "items", 3),
        pytest.param("float64", "items", 6, marks=pytest.mark.slow),
        pytest.param("float64", "rows", 9, marks=pytest.mark.slow),
        pytest.param("complex64", "items", 2, marks=pytest.mark.slow),
    ],
)
def test_linear_algebra(dtype, lanes, size):
    a, b = sample(dtype, 9, size, size), sample(dtype, 9, size)
    check(cases.linear_algebra, a, b, tol=1e-9 if dtype in ("float64", "complex128") else 2e-4)


@pytest.mark.parametrize("lanes", ["items", pytest.param("rows", marks=pytest.mark.slow)])
def test_random_numbers_are_those_of_jax(lanes):
    with jax.enable_x64(False):
        check(cases.randomness, jax.random.split(jax.random.key(1), 9), sample("float32", 9))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_jax_writes_in_other_primitives(dtype):
    check(cases.special_functions, sample(dtype, 9), sample(dtype, 9, seed=1), tol=1e-4)


@pytest.mark.parametrize("lanes", ["rows"])
def test_threads_share_one_large_item(lanes):
    def function(x):
        blurred = lax.fori_loop(
            0, 3, lambda _, u: (u + jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) / 3, x
        )
        return jax.vmap(lambda row: jnp.cumsum(jax.nn.softmax(row))[-9:])(blurred), jnp.sin(
            x.ravel()
        )

    x = sample("float32", 1, 701, 1003)
    assert strict(function).explain(x[0]).source.count("task.share") >= 3
    check(function, x)


@pytest.mark.parametrize("lanes", ["items", "rows"])
def test_long_sums_are_as_accurate_as_pairwise_ones(lanes):
    x = 1 + sample("float32", 2, 1_000_003) / 8
    total, running = jax.vmap(strict(lambda x: (x.sum(), jnp.cumsum(x))))(x)
    np.testing.assert_allclose(total, x.sum(1, np.float64), rtol=2e-6)
    np.testing.assert_allclose(running, np.cumsum(x, 1, np.float64), rtol=2e-6)
