"""jo.kernel(f) means f, under every transform."""

import copy
import functools
import pickle
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, check_gradient, strict
from jax import lax
from jax.sharding import AxisType
from support import lowered, normal

import jax_ops as jo


def smooth(p, ys):
    def step(level, y):
        return level + jax.nn.sigmoid(p[0]) * (y - level), (y - level) ** 2

    return lax.scan(step, p[1], ys)[1].sum()


kernel = strict(smooth)
P, YS = normal(2), normal(9, 20)


@jo.kernel
def by_name(x):
    return 2 * x


@jo.kernel("gated(x: T[d], gate: T[d], w: T[d], *, eps: float = 1e-6) -> T[d]", strict=True)
def gated(x, gate, w, *, eps):
    """A gated norm."""
    return gated_in_jax(x, gate, w, eps)


def gated_in_jax(x, gate, w, eps=1e-6):
    h = x * jax.nn.silu(gate)
    return h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + eps) * w


def total(f):
    return lambda p, ys: jnp.sin(jax.vmap(f, (None, 0))(p, ys)).sum()


TRANSFORMS = {
    "eager": lambda f: f(P, YS[0]),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0))(P, YS),
    "grad of vmap": lambda f: jax.grad(total(f), (0, 1))(P, YS),
    "jvp": lambda f: jax.jvp(total(f), (P, YS), (P[::-1], YS[::-1])),
    "hessian": lambda f: jax.hessian(total(f))(P, YS),
    "reverse twice": lambda f: jax.jacrev(jax.grad(total(f)))(P, YS),
    "third order": lambda f: jax.grad(lambda p: jax.hessian(total(f))(p, YS).sum())(P),
    "outer product": lambda f: jax.grad(
        lambda ps, ys: jax.vmap(total(f), (0, None))(ps, ys).sum(), (0, 1)
    )(normal(3, 2), normal(300, 20)),
    "inner axis": lambda f: jax.vmap(f, (None, 1))(P, YS.T),
    "checkpoint in a scan": lambda f: jax.grad(
        lambda p: lax.map(jax.checkpoint(functools.partial(f, p)), YS).sum()
    )(P),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    assert_same(TRANSFORMS[name](kernel), TRANSFORMS[name](smooth), 2e-3)


@pytest.mark.parametrize("batch", [0, 1, 7, 9, 1000])
def test_batches_that_fill_no_whole_vector(batch):
    ys = normal(batch, 20)
    gradient = lambda f: jax.jit(
        jax.value_and_grad(lambda *a: jax.vmap(f, (None, 0))(*a).sum(), (0, 1))
    )
    assert_same(gradient(kernel)(P, ys), gradient(smooth)(P, ys), 1e-4)


def test_a_batch_is_one_call_that_copies_no_shared_argument():
    nested = jax.vmap(jax.vmap(kernel, (None, 0)), (None, 0))
    assert calls(nested, P, normal(4, 9, 20)) == 1
    text = lowered(jax.grad(lambda p, ys: nested(p, ys).sum()), P, normal(4, 9, 20))
    assert text.count("custom_call @jax_ops") == 1
    assert "4x9x2xf32" not in text


def test_a_result_that_no_mapped_argument_reaches_is_not_mapped():
    def function(p, ys):
        step = lambda s, y: ((s[0] * p[0] + y * s[1], s[1] * p[1] + 1), s[1])
        (level, _), gains = lax.scan(step, (p[0], p[1]), ys)
        return level, gains

    def both(f):
        return lambda p: jax.tree.map(jnp.sum, jax.vmap(f, (None, 0), (0, None))(p, YS))

    assert_same(
        *(jax.vmap(f, (None, 0), (0, None))(P / 4, YS) for f in (strict(function), function))
    )
    assert_same(*(jax.jacrev(both(f))(P / 4) for f in (strict(function), function)), 1e-4)


def test_a_result_that_no_differentiated_argument_reaches_has_no_tangent():
    inner = strict(lambda p, x: (p * x, 2 * x, x > 0, lax.stop_gradient(p)))

    def loss(p):
        # Neither of these has a reverse mode.
        y, start, _, step = inner(p, 2.0)
        return y * lax.while_loop(lambda s: s < 9, lambda s: s + jnp.nextafter(step, 9), start)

    assert jax.eval_shape(jax.grad(loss), 1.0).shape == ()


def test_a_shared_gradient_over_many_items_is_accurate():
    scale, x = np.float32(1), 1 + abs(normal(2**22)) / 8
    slope = jax.grad(lambda s: jax.vmap(strict(jnp.multiply), (None, 0))(s, x).sum())(scale)
    np.testing.assert_allclose(slope, x.sum(dtype=np.float64), rtol=3e-7)


def test_pytrees_closures_keywords_and_static_arguments():
    State, table = namedtuple("State", "x count"), jnp.asarray(normal(100))

    def outer(wrap, scale, x):
        def function(state, options, *, how, extra=None):
            y = getattr(jnp, how)(state.x * scale) + table[options["at"]] + np.float32([1, 2]).sum()
            return {"state": State(y, state.count + 1), "nothing": extra, "weak": 2.0}

        return jax.vmap(lambda x: wrap(function)(State(x, 3), {"at": 7}, how="sin"))(x)

    wrap = functools.partial(strict, static_argnames="how")
    ours, due = outer(wrap, 2.0, YS[0]), outer(lambda f: f, 2.0, YS[0])
    assert_same(ours, jax.tree.map(jnp.asarray, due))
    assert ours["weak"].weak_type
    slope = lambda wrap: jax.grad(lambda s: outer(wrap, s, YS[0])["state"].x.sum())(2.0)
    assert_same(slope(wrap), slope(lambda f: f))


@pytest.mark.slow
def test_more_arrays_than_a_schema_may_have():
    arrays = list(normal(70, 5))
    check_gradient(lambda *xs: functools.reduce(lambda a, b: jnp.sin(a) * 0.5 + b, xs), *arrays)


def test_custom_derivatives_and_inner_transforms_are_honoured():
    @jax.custom_jvp
    def stepped(x):
        return jnp.round(x)

    stepped.defjvp(lambda xs, dots: (stepped(xs[0]), 3 * dots[0]))

    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def root(a):
        solve = lambda f, x: lax.while_loop(
            lambda x: abs(f(x)) > 1e-5, lambda x: x - f(x) / (2 * x), x
        )
        return lax.custom_root(lambda x: x * x - a, a, solve, lambda g, y: y / g(1.0))

    def function(x):
        step = lambda c, v: (clipped(c * v) + stepped(v) * lax.stop_gradient(c), c)
        scanned = lax.scan(jax.checkpoint(step), x[0], x)
        return scanned, jax.jit(jax.jacfwd(jnp.tanh))(x[:3]), root(1 + x[1] ** 2)

    check_gradient(function, YS / 4, tol=1e-4)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jax.jvp(strict(lambda x: clipped(x)), (1.0,), (1.0,))


def test_kernels_and_ops_inside_a_kernel():
    def function(inner, softmax, p, ys):
        return jax.grad(inner)(p, softmax(ys)) * inner(p, ys)

    ours = functools.partial(function, kernel, jo.nn.softmax)
    due = functools.partial(function, smooth, jax.nn.softmax)
    check_gradient(ours, P, YS, in_axes=(None, 0), reference=due, tol=1e-3)
    assert calls(strict(ours), P, YS[0]) == 1


def test_a_product_that_is_also_compared_is_not_fused():
    # If x * scale were fused into the subtraction, its rounding error would overflow exp.
    weights = jax.vmap(strict(lambda x, scale: jax.nn.softmax(x * scale)))(
        YS * 1e10, abs(normal(9))
    )
    np.testing.assert_array_equal(weights, np.eye(20)[YS.argmax(1)])


def test_a_schema_makes_an_op():
    args = normal(3, 5, 40), normal(5, 40, seed=1), normal(40)
    assert isinstance(gated, jo.Op)
    assert gated.__doc__.endswith("A gated norm.")
    loss = lambda f: jax.value_and_grad(lambda *a: jnp.sin(f(*a, eps=0.5)).sum(), (0, 1, 2))(*args)
    assert_same(loss(gated), loss(gated_in_jax), 1e-4)
    halves = [jnp.bfloat16(x) for x in args]
    slope = lambda f, x, gate, w: jax.grad(lambda w: f(x, gate, w).astype("f").sum())(w)
    assert_same(slope(gated, *halves), jnp.bfloat16(slope(gated_in_jax, *map(jnp.float32, halves))))
    with pytest.raises(ValueError, match="gated: w has d=3, but x has d=40"):
        gated(*args[:2], normal(3))


def test_a_schema_with_a_key_an_update_and_a_sum():
    @jo.kernel("walk(x: mut T, scale: T, key: Key) -> (total: like scale)", strict=True)
    def walk(x, scale, key):
        return x + scale * jax.random.normal(key), x * x

    key, x = jax.random.key(3), normal(2, 5)
    noise = jax.vmap(lambda k: jax.random.normal(jax.random.fold_in(key, k)))(np.arange(10))
    assert_same(tuple(walk(x, 2.0, key)), (x + 2 * noise.reshape(2, 5), jnp.sum(x * x)))
    assert_same(jax.grad(lambda s: walk(x, s, key).x.sum())(np.float32(2)), noise.sum())
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert "threefry" in (source := walk.explain(x, 2.0, key).source)
    assert source != walk.explain(x, 2.0, key).source


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch_is_not_gathered(kind):
    mesh = jax.make_mesh(
        (8,), ("data",), axis_types=(AxisType.Auto if kind == AxisType.Manual else kind,)
    )
    ys, mapped = normal(48, 20), jax.vmap(kernel, (None, 0))
    if kind == AxisType.Manual:
        mapped = jax.shard_map(mapped, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    due = jax.value_and_grad(total(smooth), (0, 1))(P, ys)
    with jax.set_mesh(mesh):
        args = P, jax.device_put(ys, jax.P("data"))
        step = jax.jit(jax.value_and_grad(lambda *a: jnp.sin(mapped(*a)).sum(), (0, 1)))
        compiled = step.lower(*args).compile()
        assert_same(compiled(*args), due, 1e-3)
    assert "all-gather" not in compiled.as_text()
    assert "smooth_vjp" in compiled.as_text()


@pytest.mark.filterwarnings("ignore:.*runs as plain JAX")
@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("is_manual", [True, False])
def test_a_closure_over_sharded_arrays(is_manual, is_compiled):
    def batch(wrap, p, ys):
        def item(y):
            y = y if is_compiled else jnp.fft.fft(y, 1000)[::50].real
            count = lax.while_loop(lambda k: k < 3, lambda k: k + 1, 0)
            return lax.scan(lambda c, v: (c * p[0] + v, None), y[0] * count, y)[0]

        return jax.vmap(wrap(item))(ys)

    ys, ours = normal(16, 20), functools.partial(batch, jo.kernel)
    due = jax.grad(lambda *a: batch(lambda f: f, *a).sum(), (0, 1))(P, ys)
    if is_manual:
        ours = jax.shard_map(ours, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    with jax.set_mesh(jax.make_mesh((8,), ("data",), axis_types=(AxisType.Explicit,))):
        args = jax.device_put(P, jax.P()), jax.device_put(ys, jax.P("data"))
        assert_same(jax.jit(jax.grad(lambda *a: ours(*a).sum(), (0, 1)))(*args), due, 1e-3)


def test_inside_a_flax_layer():
    linen = pytest.importorskip("flax.linen")

    class Smoother(linen.Module):
        function: object

        @linen.compact
        def __call__(self, x):
            p = self.param("p", linen.initializers.normal(1), (2,))
            return jax.vmap(self.function, (None, 0))(p, linen.Dense(20)(x)).mean()

    params = Smoother(kernel).init(jax.random.key(0), YS)
    assert_same(*(jax.grad(Smoother(f).apply)(params, YS) for f in (kernel, smooth)), 1e-4)


def test_as_a_method():
    @jax.tree_util.register_pytree_node_class
    class Scaler:
        def __init__(self, scale):
            self.scale = scale

        tree_flatten = lambda self: ((self.scale,), None)
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))
        apply = strict(lambda self, x: self.scale * x)

    assert Scaler(3.0).apply(2.0) == 6


def test_pickling_and_copying():
    for named in (by_name, gated):
        assert pickle.loads(pickle.dumps(named)) is named
    for again in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert_same(again(P, YS[0]), smooth(P, YS[0]))
    op = pickle.loads(pickle.dumps(jo.kernel("smooth(p: T[2], ys: T[n]) -> T")(smooth)))
    assert_same(op(P, YS), jax.vmap(smooth, (None, 0))(P, YS))


@pytest.mark.slow
def test_opcheck():
    for report in (jo.testing.opcheck(kernel, P, YS[0]), jo.testing.opcheck(gated)):
        assert {"bounds", "reference", "vmap", "jvp", "vjp"} <= set(report.passed)
