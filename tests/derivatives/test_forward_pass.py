"""Forward passes that run only under differentiation, and sources of a new kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, inline, kernels, lowered, normal

import jax_ops as jo
from jax_ops._core.definition import Rank, Source
from jax_ops._core.derivatives.passes import Pass, Switch

X, W = normal(3, 4), normal(4)


def cubes(x):
    return (x**3).sum()


TRANSFORMS = {
    "value_and_grad": jax.value_and_grad,
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "grad_of_vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x) @ jnp.arange(3.0)),
    "vmap_of_grad": lambda f: jax.vmap(jax.grad(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.map(f, x).sum()),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@pytest.fixture
def cube():
    """It saves its slope only if `keep` is set, and records each call's `keep`."""

    @jo.op("cube(x: T[n], *, keep: bool = False) -> (y: T, slope: saved T[n] | None)")
    def cube(x, keep):
        cube.kept.add(keep)
        return cubes(x), 3 * x * x

    cube.kept = set()
    cube.def_shape(lambda x, keep: {} if keep else {"slope": None})
    cube.def_vjp(lambda inputs, outputs, dy, keep: (dy[..., None] * outputs.slope,))
    cube.def_reference(lambda x, keep: cubes(x))
    cube.def_forward(lambda x, keep: None if keep else cube(x, keep=True))
    return cube


def test_only_differentiation_runs_the_forward_pass(cube):
    assert_close(jax.vmap(cube)(X), (X**3).sum(-1))
    assert cube.kept == {False}
    cube.kept.clear()
    assert_close(jax.jit(jax.value_and_grad(cube))(W), (cubes(W), 3 * W * W))
    assert cube.kept == {True}


@each_transform
def test_a_forward_pass_serves_every_transform(cube, transform):
    assert_close(jax.jit(transform(lambda x: cube(x).sum()))(X), jax.jit(transform(cubes))(X))


def test_a_forward_pass_learns_what_is_wanted_and_keeps_mapped_sums_apart():
    count, seen = kernels("items").count, []

    @count.def_forward(symbolic_zeros=True)
    def forward(x, w, wanted):
        seen.append(wanted)
        return w * x.size

    ws = jnp.arange(3.0)
    counts = lambda ws: jax.vmap(count)(X, ws)
    assert_close(jax.jvp(counts, (ws,), (ws,)), (4 * ws, 4 * ws))
    assert seen == [(False, True)]
    assert "jax_ops" not in lowered(jax.jacfwd(counts), ws)


def test_a_bad_forward_pass_is_named():
    square = kernels("items").square
    square.def_forward(lambda x: x[:2])
    with pytest.raises(ValueError, match=r"square: its forward pass's out has shape \(2,\)"):
        jax.jacfwd(square)(W)


PAIRS = """
void plain(jo::In<float> x, jo::Out<float> y) { *y = *x * *x; }
void saving(jo::In<float> x, jo::Out<float> y, jo::Out<float> s) { *y = *x * *x, *s = 2 * *x; }
void grad(jo::In<float> s, jo::In<float> dy, jo::Out<float> dx) { *dx = *s * *dy; }
JO_LIBRARY(m) {
  m.op("square(x: T) -> T").each(plain).forward("saving");
  m.op("saving(x: T) -> (y: T, slope: saved T)").each(saving).vjp("grad");
  m.op("grad(slope: T, dy: T) -> T").each(grad);
}
"""


def test_a_library_names_a_forward_pass_and_a_later_rule_replaces_it():
    square = inline(PAIRS).square
    assert "saving" not in lowered(square, 3.0)
    assert jax.value_and_grad(square)(3.0) == (9, 6)
    assert 'op = "square"' not in lowered(jax.value_and_grad(square), 3.0)
    square = inline(PAIRS).square
    square.def_vjp(lambda inputs, y, dy: (7 * dy,))
    assert jax.grad(square)(3.0) == 7


@pytest.mark.slow
def test_a_forward_pass_must_take_the_same_arguments():
    with pytest.raises(jo.SchemaError, match=r"square: its .forward op grad\(.* must be another"):
        inline(PAIRS.replace('forward("saving")', 'forward("grad")'))


def test_a_new_source_is_one_class_and_follows_the_rules():
    class Doubling(Source):
        rank = Rank.GENERATED

        def jvp(self, point, tangents):
            return [2 * point.operands[0] * tangents[0]]

        vjp = jvp

    ops = kernels("items")
    for op in (ops.square, ops.square_with_jvp):
        op._definition.add(Doubling())
    assert jax.hessian(ops.square)(3.0) == 2
    assert "square_dot" in lowered(jax.jacfwd(ops.square_with_jvp), 3.0)


def with_gradient(x):
    return [cubes(x), 3 * x * x]


PASSES = {
    "plain": Pass(lambda x: [cubes(x)]),
    "tangents_only": Pass(lambda x: [cubes(x) + 1], gives_value=False),
    "rule": Pass(with_gradient, rule=lambda kept, dots: [(kept[0] * dots[0]).sum()]),
}


@each_transform
@pytest.mark.parametrize("chosen", PASSES.values(), ids=PASSES)
def test_a_switch_has_the_derivatives_of_its_pass(chosen, transform):
    switch = Switch("cubes", lambda x: [jax.lax.stop_gradient(cubes(x))], lambda _: chosen)
    assert_close(jax.jit(transform(lambda x: switch(x)[0]))(X), jax.jit(transform(cubes))(X))


def test_a_switch_runs_its_plain_function_and_transposes():
    switch = Switch("double", lambda x: [x + x], lambda _: Pass(lambda x: [2 * x]))
    assert "multiply" not in lowered(jax.vmap(switch), X)
    assert_close(jax.linear_transpose(switch, W)([np.ones_like(W)]), np.full(4, 2))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_forward_pass_serves_sharded_rows(cube, kind):
    mesh = jax.make_mesh((2,), "x", (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(4, 3), jax.P("x"))
        assert_close(jax.jit(jax.grad(lambda x: cube(x).sum()))(x), 3 * normal(4, 3) ** 2)


def test_a_forward_pass_takes_and_returns_matrices():
    twice = jo.op("twice(a: csr T[m, n]) -> csr T[m, n]")(lambda a: 2 * a)
    twice.def_forward(lambda a: a.with_data(2 * a.data))
    a = jo.sparse.CSR.from_dense(X)
    gradient = jax.grad(lambda data: twice(a.with_data(data)).to_dense().sum())(a.data)
    assert_close(gradient, np.full(12, 2))
