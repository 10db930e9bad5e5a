"""Choosing, reviewing and running subgraphs."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.backends import OnHost, Take, backend, groups
from support import assert_close, normal

import jax_ops as jo
from jax_ops.graph import BackendError

X = normal(2, 3)


def test_connected_nodes_make_one_group():
    def f(x):
        return jnp.cos(jnp.exp(jnp.sin(x))), jnp.sin(2 * x)

    fast = jo.optimize_for(f, backend(OnHost("sin", "exp")))
    assert groups(fast, X) == [("sin", "exp"), ("sin",)]
    assert_close(fast(X), f(X))


def test_a_group_that_would_make_a_cycle_is_split():
    def f(x):
        a = jnp.exp(x)
        return a + jnp.sin(a)

    fast = jo.optimize_for(f, backend(Take("exp", "add")))
    assert groups(fast, X) == [("exp",), ("add",)]
    assert_close(fast(X), f(X))


def test_two_groups_do_not_make_a_cycle_between_them():
    class Pairs(Take):
        def grow_output(self, group, node, user):
            return (node.op, user.op) in {("exp", "add"), ("sin", "mul")}

    def f(x):
        a, b = jnp.exp(x), jnp.sin(x)
        return a + b, a * b

    strategy = Pairs("exp", "sin")
    strategy.grow_input = lambda *_: False
    fast = jo.optimize_for(f, backend(strategy))
    assert len(groups(fast, X)) > 2
    assert_close(fast(X), f(X))


def test_a_group_with_a_late_input_stays_whole():
    def f(x):
        return jnp.exp(x) + jnp.sin(jnp.exp(jnp.sin(x)))

    assert groups(jo.optimize_for(f, backend(Take("exp", "add"))), X) == [("exp",), ("exp", "add")]


def test_a_selector_seeds_grows_and_filters():
    class AroundTanh(Take):
        def grow_input(self, group, node, producer):
            return producer.op == "sin"

        def grow_output(self, group, node, user):
            return len(group) < 4

        def filter(self, group):
            return [node for node in group if node.op != "cos"]

    def f(x):
        return jnp.abs(jnp.cos(jnp.exp(jnp.tanh(jnp.sin(-x)))))

    fast = jo.optimize_for(f, backend(AroundTanh("tanh")))
    assert groups(fast, X) == [("sin", "tanh", "exp")]
    assert_close(fast(X), f(X))


def test_the_review_sees_types_options_and_weights_and_attaches_attributes():
    w = normal(3, 2)

    class Folds(Take):
        def review(self, subgraph):
            x, weight = subgraph.inputs
            assert (x.shape, x.dtype, x.constant) == ((2, 3), np.float32, None)
            if not weight.is_constant:
                return subgraph.reject("no value")
            subgraph.attrs["w"] = weight.constant * subgraph.options["gain"]
            return True

        def build(self, subgraph):
            return lambda x, _: x * subgraph.attrs["w"]

    folds = backend(Folds("mul"), gain=1)
    assert_close(jo.optimize_for(lambda x: x * jnp.asarray(w).T, folds, gain=3)(X), 3 * X * w.T)
    report = jo.optimize_for(jnp.multiply, folds).explain(X, X)
    assert not report.replaced and [miss.reason for miss in report.missed] == ["no value"]


def test_weights_are_a_snapshot_and_reach_the_executable_as_arguments():
    weights = {"kernel": jnp.asarray(normal(3, 400)), "offset": normal(400)}

    def f(x):
        return jax.jit(lambda x: x @ weights["kernel"])(x) + weights["offset"]

    fast, before = jo.optimize_for(f, backend(Take("dot_general"))), f(X)
    text = fast.lower(X).as_text()
    assert len(text) < 3000 and "tensor<3x400xf32>" in text.split("{\n")[1]
    weights["kernel"] *= 2
    weights["offset"] += 1
    assert_close(fast(X), before)
    assert_close(jo.optimize_for(f, backend())(X), f(X))


@pytest.mark.parametrize("change", ["replace", "in place", "scalar", "swap", "donate"])
def test_a_new_shape_is_refused_once_a_weight_has_changed(change):
    w = [jnp.asarray(normal(3)), jnp.asarray(normal(3, seed=1)), normal(3), jnp.float32(2)]
    fast = jo.optimize_for(lambda x: (x * w[0] + w[1] + w[2]) * w[3], backend())
    fast.explain(X)
    match change:
        case "replace":
            w[0] = 2 * w[0]
        case "in place":
            w[2] += 1
        case "scalar":
            w[3] = jnp.float32(3)
        case "swap":
            w[:2] = w[1], w[0]
        case "donate":
            w[0] = jax.jit(jnp.sin, donate_argnums=0)(w[0])
    with pytest.raises(RuntimeError, match=r"has changed since the first call.*optimize_for again"):
        fast(X[:1])


def test_signatures_may_read_different_weights():
    heads = [jnp.asarray(normal(3, seed=k)) for k in range(3)]
    fast = jo.optimize_for(lambda x, k: x * heads[k] + np.full(3, len(x), "f"), backend())
    for x, k in [(X, 0), (X, 1), (X, 2), (X[:1], 1)]:
        assert_close(fast(x, k), x * heads[k] + len(x))
    heads[0] = -heads[0]
    with pytest.raises(RuntimeError, match="has changed"):
        fast(X[:1], 0)


def test_back_ends_and_strategies_chain():
    def f(x):
        return jnp.exp(jnp.sin(jnp.cos(x)))

    first, second = backend(OnHost("sin"), OnHost("cos")), jo.graph.Backend("b", [OnHost("exp")])
    fast = jo.optimize_for(f, [first, second])
    assert [entry.backend for entry in fast.explain(X).replaced] == ["tested", "tested", "b"]
    nested = jo.optimize_for(jo.optimize_for(f, first), second)
    *found, expected = jax.jit(lambda x: [jax.jacrev(g)(x) for g in (fast, nested, f)])(X)
    assert_close(found, [expected] * 2)


def test_effects_keep_their_order():
    log = []

    def f(x):
        ref = jax.new_ref(x)
        a = jnp.exp(x)
        jax.debug.callback(lambda _: log.append(1), jnp.sin(x), ordered=True)
        ref[...] = a
        early = ref[...]
        jax.debug.callback(lambda _: log.append(2), x, ordered=True)
        ref[...] = x
        return a + early + ref[...]

    result = jo.optimize_for(f, backend(Take(test=lambda node: node.op in ("exp", "add"))))(X)
    jax.effects_barrier()
    assert log == [1, 2]
    assert_close(result, 2 * np.exp(X) + X)


W = normal(2, 3, seed=1)
NESTED = {
    "scan": lambda x: jax.lax.scan(
        lambda c, a: (jnp.sin(c * W) + a, c), x, jnp.arange(3.0), reverse=True
    ),
    "cond": lambda x: jax.lax.cond(x[0, 0] > 0, lambda a: jnp.sin(a * W), jnp.negative, x),
    "remat2": jax.checkpoint(lambda x: jnp.sin(x * W)),
    "jit": jax.jit(
        lambda x: jnp.sin(x * W),
        in_shardings=jax.NamedSharding(
            jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P()
        ),
    ),
    "while": lambda x: jax.lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1] * W)), (0, x)
    )[1],
}


@pytest.mark.parametrize("op", NESTED)
def test_the_walk_enters_bodies_and_knows_their_weights(op):
    class Folds(Take):
        def build(self, subgraph):
            w = subgraph.inputs[1].constant.copy()
            return lambda x, _: x * w

    f, xs = NESTED[op], np.stack([X, -X])
    fast = jo.optimize_for(f, backend(OnHost("sin"), Folds("mul")))
    assert [entry.inside for entry in fast.explain(X).replaced] == [(op,), (op,)]
    derive = jax.jacfwd if op == "while" else jax.jacrev
    both = jax.jit(lambda xs: [(jax.vmap(g)(xs), derive(g)(xs[0])) for g in (fast, f)])
    assert_close(*both(xs))


def test_a_while_loop_under_vmap_stops_for_each_item():
    def repeat(x, count):
        return jax.lax.while_loop(
            lambda c: c[0] < count, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x)
        )

    fast = jo.optimize_for(jax.vmap(repeat), backend(Take("sin")))
    assert_close(
        fast(X, np.array([0, 2])), [np.array([0, 2]), np.stack([X[0], np.sin(np.sin(X[1]))])]
    )


def test_a_ref_that_is_closed_over_is_updated_at_every_call():
    total = jax.new_ref(jnp.zeros_like(X))

    def add(x):
        total[...] += jnp.sin(x)

    fast = jo.optimize_for(
        lambda x: jax.lax.fori_loop(0, 2, lambda *_: add(x), None), backend(Take("sin"))
    )
    fast(X), fast(X)
    assert_close(total[...], 4 * np.sin(X))


def test_a_result_keeps_its_weak_type():
    assert jo.optimize_for(jnp.sin, backend(OnHost("sin")))(1.0).weak_type


def test_signatures_share_the_copy_of_a_numpy_weight():
    w = normal(3, 400)
    fast = jo.optimize_for(lambda x: x @ w, backend())
    fast.explain(X), fast.explain(X[0])
    assert len({id(plan.weights[0]) for plan in fast._plans.values()}) == 1


def test_a_strategy_may_set_its_name():
    strategy = Take("sin")
    strategy.name = "sines"
    assert jo.optimize_for(jnp.sin, backend(strategy)).explain(X).replaced[0].name == "sines"


def test_a_branch_on_a_float_gets_a_hint():
    with pytest.raises(TypeError, match="optimize_for traces floats"):
        jo.optimize_for(lambda x, rate: x if rate > 0 else -x)(X, 0.1)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_custom_derivative_is_kept(kind, whole):
    f = getattr(jax, f"custom_{kind}")(lambda x: jnp.sin(x) * W)
    if kind == "jvp":
        f.defjvp(lambda xs, ts: (f(*xs), 7 * ts[0]))
    else:
        f.defvjp(lambda x: (f(x), None), lambda _, c: (7 * c,))
    strategy = Take(f"custom_{kind}_call") if whole else OnHost("sin")
    if whole:
        strategy.build = lambda _: lambda *arrays: jnp.sin(arrays[-1]) * W
    strategy.offset = 1.0
    fast = jo.optimize_for(f, backend(strategy))
    assert len(groups(fast, X)) == 1
    assert_close(fast(X), f(X) + (0 if whole else W))
    gradient = jax.jit(jax.grad(lambda xs: jax.vmap(fast)(xs).sum()))(np.stack([X, X]))
    assert_close(gradient, np.full((2, 2, 3), 7))


def test_an_op_without_a_rule_gives_the_value_and_the_jaxpr_gives_the_derivatives():
    strategy = OnHost("sin")
    strategy.offset = 1.0
    fast = jo.optimize_for(lambda x: jnp.sin(x), backend(strategy))
    assert_close(jax.value_and_grad(fast)(0.5), (np.sin(0.5) + 1, np.cos(0.5)))
    assert_close(jax.hessian(fast)(0.5), -np.sin(0.5))


def host_sine(rule):
    op = jo.op("host_sine(x: T) -> T", batched=True)(lambda x: np.sin(x))
    if rule == "first order":
        op.def_vjp(lambda inputs, _, dy: (dy * host_cosine(inputs[0]),))
    return op


@jo.op("host_cosine(x: T) -> T", batched=True)
def host_cosine(x):
    return np.cos(x)


@jax.custom_vjp
def reverse_only(x):
    return jnp.sin(x)


reverse_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (dy * jnp.cos(x),))


@pytest.mark.parametrize("rule", ["none", "first order", "reverse only"])
def test_the_replaced_nodes_give_each_derivative_that_an_op_lacks(rule):
    strategy = Take("sin")
    strategy.build = lambda _: reverse_only if rule == "reverse only" else host_sine(rule)
    fast = jo.optimize_for(lambda x: jnp.sin(x), backend(strategy))
    found = jax.jit(lambda x: [d(fast)(x) for d in (jax.grad, jax.jacfwd, jax.hessian)])(0.5)
    assert_close(found, [np.cos(0.5), np.cos(0.5), -np.sin(0.5)])


def test_a_linear_op_without_a_rule_transposes():
    strategy = Take("neg")
    strategy.build = lambda _: jo.op("negate(x: T) -> T", batched=True)(lambda x: -x)
    fast = jo.optimize_for(jnp.negative, backend(strategy))
    assert_close(jax.linear_transpose(fast, X)(W), -W)


def test_a_replacement_transposes_and_leaves_unmapped_results_unmapped():
    def f(x, w):
        doubled = w + w
        return x * doubled, doubled

    fast = jo.optimize_for(f, backend(Take("add", "mul")))
    assert_close(jax.vmap(fast, (0, None), (0, None))(X, W[0]), f(X, W[0]))
    assert_close(jax.linear_transpose(lambda x: fast(x, W)[0], X)(X), 2 * X * W)


@pytest.mark.parametrize(("derivative", "slope"), [("auto", 2), ("own", 2), ("original", 1)])
def test_an_op_with_a_rule_uses_it_unless_told_otherwise(derivative, slope):
    strategy = Take("sin", derivative=derivative)
    strategy.build = lambda subgraph: lambda x: 2 * x
    assert jax.grad(jo.optimize_for(jnp.sin, backend(strategy)))(0.0) == slope


def test_it_keeps_the_signature_pytrees_and_static_arguments():
    def f(tree, axis, *, scale=1.0, mode="sin"):
        return {"y": getattr(jnp, mode)(tree["x"]).sum(axis) * scale}

    strategy = Take("sin")
    fast = jo.optimize_for(f, backend(strategy))
    assert inspect.signature(fast) == inspect.signature(f)
    for axis, options in [(0, {"scale": 2.0}), (0, {"scale": 3.0}), (1, {"mode": "cos"})]:
        assert_close(fast({"x": X}, axis, **options), f({"x": X}, axis, **options))
    assert len(strategy.seen) == 1


def test_a_closed_over_tracer_is_no_weight():
    def loss(w):
        return jo.optimize_for(lambda x: jnp.sin(x * w).sum(), backend(Take("mul")))(X)

    assert_close(jax.jit(jax.grad(loss))(W), X * np.cos(X * W))


def test_it_runs_inside_shard_map():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    fast = jo.optimize_for(lambda x: jnp.sin(x * W[0]), backend(Take("sin", "mul")))
    f = jax.shard_map(fast, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert_close(jax.grad(lambda x: jax.jit(f)(x).sum())(X), W[0] * np.cos(X * W[0]))


def test_the_explanation_names_lines_and_draws_the_graph():
    report = jo.optimize_for(lambda x: jnp.cos(jnp.exp(x) * W), backend(Take("exp"))).explain(X)
    assert "tested: Take (float32[2,3]) -> float32[2,3] at " in str(report)
    assert "test_partition.py" in report.replaced[0].source
    inside = report.to_dot().split("subgraph cluster")[1].split("}")[0]
    assert '"exp"' in inside and '"cos"' not in inside and '"weight"' in report.to_dot()


def test_a_registered_back_end_is_found_by_name():
    jo.graph.register_backend(jo.graph.Backend("sines", [Take("sin")]))
    assert groups(jo.optimize_for(jnp.sin, "sines"), X) == [("sin",)]


def test_unknown_names_are_errors():
    with pytest.raises(ValueError, match=r"no back end is named 'nope', only .*'default'"):
        jo.optimize_for(jnp.sin, "nope")
    with pytest.raises(TypeError, match=r"'gian' is no option of the back end 'tested'.*gain"):
        jo.optimize_for(jnp.sin, backend(gain=1), gian=2)


@pytest.mark.parametrize(
    ("method", "behaviour", "text"),
    [
        ("supports", lambda node: 1 / 0, "the selection of Take: ZeroDivisionError"),
        ("filter", lambda group: [None], "not in its group"),
        ("review", lambda subgraph: None, r"Take.review for sin.*returned None"),
        ("build", lambda subgraph: 3, "Take.build.*not a function"),
        ("build", lambda _: jnp.ravel, r"returns \[float32\[6\]\], where \[float32\[2,3\]\] is"),
        ("build", lambda _: jnp.isnan, r"returns \[bool\[2,3\]\]"),
    ],
)
def test_a_faulty_strategy_is_named(method, behaviour, text):
    strategy = Take("sin")
    setattr(strategy, method, behaviour)
    with pytest.raises(BackendError, match=f"the back end 'tested' failed in .*{text}"):
        jo.optimize_for(jnp.sin, backend(strategy))(X)
