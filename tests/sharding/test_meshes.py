import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from support import assert_close, kernels, normal

items, bodies = kernels("items"), kernels("bodies")
KEY = jax.random.key(0)
KINDS = {"auto": (AxisType.Auto,) * 3, "explicit": (AxisType.Explicit,) * 3}
KINDS["mixed"] = (AxisType.Explicit, AxisType.Auto, AxisType.Explicit)


def mesh_of(kind, shape=(2, 4, 1)):
    return jax.make_mesh(shape, ("a", "b", "c"), KINDS[kind], devices=jax.devices("cpu"))


def run(function, mesh, specs, *args):
    """The results, and the collectives that the compiled program has."""
    arrays = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*arrays).compile()
        found = re.findall(
            r" (all-gather|all-reduce|all-to-all|collective-permute)\S*\(", compiled.as_text()
        )
        return compiled(*arrays), set(found)


def both_ways(op):
    def function(x, w):
        y, pullback = jax.vjp(op, x, w)
        return y, pullback(y)

    return function


def random_spec(seed, rank):
    rng = np.random.default_rng(seed)
    entries = [() for _ in range(rank)]
    for name in rng.permutation(["a", "b", "c"])[: rng.integers(2, 4)]:
        entries[rng.integers(rank)] += (str(name),)
    return P(*(entry or None for entry in entries))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_rows_split_with_no_collective(kind):
    x = normal(8, 4)
    y, collectives = run(items.total, mesh_of(kind), [P(("a", "b"))], x)
    assert_close(y, x.sum(-1))
    assert not collectives
    assert y.addressable_shards[0].data.shape == (1,)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_leading_and_parallel_axes_split_and_a_weight_costs_its_all_reduce(kind, seed):
    x, w = normal(8, 16, 8, 3), normal(3)
    mesh = mesh_of(kind, [(2, 4, 1), (2, 2, 2)][seed % 2])
    got, collectives = run(both_ways(items.heads), mesh, [random_spec(seed, 3), P()], x, w)
    assert_close(got, both_ways(lambda x, w: x * w + x[..., :1])(x, w), 1e-4)
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("kind", KINDS)
def test_generated_derivatives_split_with_broadcast_operands(kind):
    x, w = normal(4, 1, 8), normal(6, 8)
    got, collectives = run(
        both_ways(bodies.polar), mesh_of(kind), [P("a", None, "b"), P(None, "b")], x, w
    )
    assert_close(got, both_ways(lambda r, a: (r * jnp.exp(a), r * a))(x, w), 1e-4)
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_core_dimension_is_gathered(kind):
    x, w = normal(4, 8), normal(8)
    got, _ = run(both_ways(items.affine), mesh_of(kind), [P("a", "b"), P("b")], x, w)
    assert_close(got, both_ways(jnp.multiply)(x, w))
    assert_close(run(items.total, mesh_of(kind), [P("a", "b")], x)[0], x.sum(-1))


@pytest.mark.parametrize("shape", [(6, 3), (7, 1), (1, 10), (2, 2)])
def test_uneven_shards_give_the_right_answer(shape):
    mesh = mesh_of("auto")

    def function(x, w):
        return both_ways(items.affine)(jax.lax.with_sharding_constraint(x, P("b", "a")), w)

    x, w = normal(*shape, 4), normal(shape[1], 4)
    assert_close(run(function, mesh, [P(), P()], x, w)[0], both_ways(jnp.multiply)(x, w), 1e-4)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_per_example_gradients_stay_sharded(kind):
    x, w = normal(8, 2, 3), normal(3)
    function = jax.vmap(jax.grad(lambda w, x: items.affine(x, w).sum()), (None, 0))
    got, collectives = run(function, mesh_of(kind), [P(), P(("a", "b"))], w, x)
    assert_close(got, x.sum(1))
    assert not collectives
    assert got.addressable_shards[0].data.shape == (1, 3)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_second_derivatives_split(kind):
    def second(f):
        return jax.grad(lambda x, w: jax.grad(lambda x: jnp.sin(f(x, w)).sum())(x).sum(), (0, 1))

    x, w = normal(8, 4), normal(4)
    got, collectives = run(
        second(lambda x, w: bodies.polar(x, w).u), mesh_of(kind), [P("b"), P()], x, w
    )
    assert_close(got, second(lambda x, w: x * jnp.exp(w))(x, w), 1e-4)
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_random_ops_give_the_unsharded_bits(kind, seed):
    def function(x, key):
        rows = jax.grad(lambda x: (items.noise_row(key, x) ** 2).sum())(x)
        return rows, jax.vmap(lambda x: bodies.draws(x, key).normal, seed, seed)(x)

    x = normal(8, 16, 8, 3)
    got, collectives = run(function, mesh_of(kind), [random_spec(seed, 3), P()], x, KEY)
    for actual, expected in zip(got, jax.jit(function)(x, KEY)):
        np.testing.assert_array_equal(actual, expected)
    assert not collectives


@pytest.mark.parametrize(
    ("kind", "shape"), [("auto", (8,)), ("explicit", (8,)), ("explicit", (2, 8))]
)
def test_a_key_for_each_row_is_not_gathered(kind, shape):
    keys, x = jax.random.split(KEY, shape), normal(2, 8, 3)
    specs = [P(*("a", "b")[-len(shape) :]), P("a", "b")]
    got, collectives = run(items.noise_row, mesh_of(kind), specs, keys, x)
    np.testing.assert_array_equal(got, items.noise_row(keys, x))
    assert not collectives


@pytest.mark.parametrize("kind", ["explicit", "mixed"])
def test_an_update_keeps_the_sharding_of_its_core_dimension(kind):
    def function(total, xs):
        return jax.lax.scan(lambda total, x: (items.add_reversed(total, x), None), total, xs)[0]

    total, xs = normal(8, 4), normal(3, 8, 4)
    got, _ = run(function, mesh_of(kind, (2, 2, 2)), [P("a", "c"), P()], total, xs)
    assert_close(got, total + xs.sum(0)[:, ::-1])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_updates_and_filled_results_split(kind):
    x = normal(8, 5)
    function = lambda x: (items.reverse(x), items.positive(x))
    got, collectives = run(function, mesh_of(kind), [P("b")], x)
    assert_close(got, (x[:, ::-1], items.positive(x)))
    assert not collectives


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("manual", [{"a", "b", "c"}, {"a"}])
def test_shard_map_tracks_varying_axes_through_scan_and_grad(kind, manual):
    def loss(op, x, w):
        return jnp.sin(jax.lax.scan(lambda c, _: (op(c, w), None), x, length=2)[0]).sum()

    def sharded(x, w):
        local = lambda x, w: jax.lax.psum(loss(items.affine, x, w), "a")
        return jax.shard_map(local, in_specs=(P("a"), P()), out_specs=P(), axis_names=manual)(x, w)

    x, w = normal(8, 3), normal(3)
    got, collectives = run(jax.grad(sharded, (0, 1)), mesh_of(kind), [P("a"), P()], x, w)
    assert_close(got, jax.grad(lambda x, w: loss(jnp.multiply, x, w), (0, 1))(x, w), 1e-4)
    assert collectives == {"all-reduce"}
