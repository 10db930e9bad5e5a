"""Every form of the schema, per item and batched, on the CPU kernel and on the GPU's callback."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_close, normal

import jax_ops as jo
from jax_ops._base import _dtypes


@pytest.fixture(params=["item", "batched", "staged"])
def define(request):
    def make(schema, function):
        op = jo.op(schema, batched=request.param == "batched")(function)
        if request.param == "staged":
            kernels = op._definition.kernels
            kernels |= {("cpu", d): kernels["cuda", d] for d in op._definition.served}
        return op

    return make


def test_leading_dimensions_broadcast(define):
    dot = define("dot(x: T[d], w: T[d]) -> T", lambda x, w: (x * w).sum(-1))
    x, w = normal(3, 1, 5), normal(4, 5)
    assert_close(dot(x, w), (x * w).sum(-1))
    assert_close(jax.vmap(dot, (1, None))(w.T, x[0, 0]), w @ x[0, 0])
    assert dot(x[:0], w).shape == (0, 4)
    assert_close(dot(x[..., :0], w[:, :0]), np.zeros((3, 4)))


def test_optional_arguments_lists_and_several_results(define):
    def body(xs, b):
        return sum(xs) + (0 if b is None else b), [-x for x in xs]

    op = define("f(xs: list[T[d]], b: T[d] | None = None) -> (total: T[d], ys: list[T[d]])", body)
    op.def_shape(lambda xs, b: {"ys": len(xs)})
    x, y = normal(2, 3), normal(3)
    assert_close(op([x, y]), (x + y, [-x, -np.stack([y, y])]))
    assert_close(op([x], y).total, x + y)


def test_attributes_of_every_kind_arrive(define):
    seen = []
    schema = (
        "f(x: T, *, a: bool, b: int, c: float, d: str, e: dtype, f: list[int], g: list[str],"
        " h: float | None = None) -> T"
    )
    op = define(schema, lambda x, **attrs: seen.append(attrs) or x)
    attrs = dict(a=True, b=-(2**63), c=-0.0, d="é\0", e=np.dtype("int8"), f=(), g=("x", ""), h=None)
    op(1.0, **attrs).block_until_ready()
    assert repr(seen) == repr([attrs])


def test_like_results_are_summed_but_not_over_vmap(define):
    op = define("f(x: T[d], w: T[d]) -> (dx: like x, dw: like w)", lambda x, w: (x * w, x))
    x, w = normal(2, 3, 4), normal(4)
    assert_close(op(x, w), (x * w, x.sum((0, 1))))
    assert_close(jax.vmap(op, (0, None))(x, w).dw, x.sum(1))
    assert_close(op(x[:0], w).dw, np.zeros(4))
    ones = jnp.ones((600, 1), jnp.bfloat16)
    assert op(ones, ones[0]).dw == 600


def test_a_batched_function_may_sum_a_like_result_itself():
    @jo.op("f(x: T[d], w: T[d]) -> (dw: like w)", batched=True)
    def f(x, w):
        return x.sum(tuple(k for k, size in enumerate(w.shape[:-1]) if size == 1), keepdims=True)

    x = normal(2, 3, 4)
    assert_close(jax.vmap(f, (0, None))(x, normal(4)), x.sum(1))


def test_mut_arguments_are_updated_in_place(define):
    def add(total, x):
        total += x

    op = define("add(total: mut T, x: T) -> ()", add)
    start = jnp.zeros(2)
    assert_close(op(op(start, 6.0), 6.0), np.full(2, 12))
    assert_close(start, np.zeros(2))
    ref = jax.new_ref(start)
    jax.jit(lambda x: op(ref, x))(jnp.arange(2.0))
    assert_close(ref[...], np.arange(2))


def test_a_filled_result_may_come_back_short(define):
    op = define("head(x: T[n]) -> (y: T[n] = -1, z: int32 = 7)", lambda x: (x[..., :1], None))
    y, z = op(jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    assert (y.tolist(), z.tolist()) == ([[1, -1], [3, -1]], [7, 7])


def test_whole_arrays(define):
    op = define("flip(x: T[...]) -> T[...]", lambda x: np.flip(x))
    x = normal(2, 3, 4)
    assert_close(jax.vmap(op)(x), x[:, ::-1, ::-1])


def test_every_dtype(define, x64):
    seen = []
    op = define("same(x: T[n]) -> T[n]", lambda x: seen.append(x.dtype) or x)
    arrays = [(np.arange(3) * 1.1).astype(dtype) for dtype in _dtypes.CODES]
    for x, y in zip(arrays, jax.jit(lambda xs: list(map(op, xs)))(arrays)):
        assert (y.dtype, np.asarray(y).tobytes()) == (x.dtype, x.tobytes())
    assert set(seen) == set(_dtypes.CODES)


def noise(x, key):
    return x + np.vectorize(lambda rng: rng.random(), otypes=[x.dtype])(key)


NOISE = "noise(x: T, key: Key) -> T"


def test_keys_are_generators_that_vmap_does_not_change(define):
    op, x = define(NOISE, noise), np.zeros((3, 4), np.float32)
    keys = jax.random.split(jax.random.key(0), 3)
    drawn = op(x, keys[0])
    assert len(np.unique(drawn)) == 12
    assert_close(drawn, jo.op(NOISE)(noise)(x, jax.random.key_data(keys[0])), 0)
    assert_close(jax.vmap(op)(x, keys), np.stack([op(x[0], key) for key in keys]), 0)
    assert_close(jax.vmap(op, (0, None))(x, keys[0]), np.stack([drawn[0]] * 3), 0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharding_changes_neither_draws_nor_sums(define, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    op = define(NOISE, noise)
    total = define("total(x: T, w: T) -> (dw: like w)", lambda x, w: x)
    x, key = normal(4, 6), jax.random.key(1)
    both = jax.jit(lambda x: (op(x, key), total(x, 1.0)))
    assert_close(both(jax.device_put(x, NamedSharding(mesh, PartitionSpec("a", "b")))), both(x))


def test_rows_shard_without_a_gather():
    op = jo.op("total(x: T[d]) -> T")(np.sum)
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    x = jax.device_put(normal(8, 4), NamedSharding(mesh, PartitionSpec("a")))
    assert "all-gather" not in jax.jit(op).lower(x).compile().as_text()
    assert_close(op(x), normal(8, 4).sum(1))


def test_a_batched_function_gets_the_calls_axes_once():
    seen = []

    @jo.op("f(x: T[d], w: T[d]) -> T[d]", batched=True)
    def f(x, w):
        seen.append((type(x), x.shape, w.shape))
        return x * w

    jax.vmap(f, (0, None))(normal(2, 3, 4), normal(4)).block_until_ready()
    assert seen == [(np.ndarray, (2, 3, 4), (1, 1, 4))]


def test_a_batched_share_counts_once_for_each_item():
    op = jo.op("g(x: T[d], y: T[d], w: T[d]) -> like w", batched=True)(lambda x, y, w: x)
    assert op(np.ones((3, 1, 2)), np.ones((5, 2)), np.ones(2)).tolist() == [15, 15]


def test_small_shares_are_not_lost_beside_a_large_one():
    op = jo.op("g(x: T, w: T) -> like w")(lambda x, w: x)
    assert op(np.float32([2**24, *[1] * 100]), 0.0) == 2**24 + 100
