import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, kernels, lowered, normal


@pytest.fixture
def ops():
    return kernels("items")


@pytest.fixture
def product():
    return kernels("bodies").product


def forward(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def orders(f, x):
    """Both first and all four second derivatives."""
    modes = (forward, jax.grad)
    return [float(g(x)) for g in [m(f) for m in modes] + [m(n(f)) for m in modes for n in modes]]


def test_each_mode_takes_its_own_rule(ops):
    ops.square.def_jvp(lambda inputs, y, dots: 2 * inputs[0] * dots[0])
    ops.square.def_vjp(lambda inputs, y, dy: (20 * inputs[0] * dy,))
    assert orders(ops.square, 3.0) == [6, 60, 2, 20, 2, 20]


@pytest.mark.parametrize("source", ["jvp", "vjp", "reference"])
def test_one_source_gives_both_modes_and_the_next_order(ops, source):
    rules = {
        "jvp": lambda inputs, y, dots: 2 * inputs[0] * dots[0],
        "vjp": lambda inputs, y, dy: (2 * inputs[0] * dy,),
        "reference": lambda x: x * x,
    }
    getattr(ops.square, f"def_{source}")(rules[source])
    assert orders(ops.square, 3.0) == [6, 6, 2, 2, 2, 2]
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert jacobian(ops.square)(jnp.array([1.0, 2])).tolist() == [[2, 0], [0, 4]]


def test_a_rule_may_call_its_own_op(product):
    product.def_vjp(lambda inputs, y, dy: (product(dy, inputs[1]), product(dy, inputs[0])))
    cube = lambda x: product(x, product(x, x))
    assert orders(cube, 2.0) == [12, 12, 12, 12, 12, 12]
    assert forward(forward(forward(cube)))(2.0) == 6


def test_a_rule_that_only_leads_back_to_itself_raises(product):
    product.def_jvp(lambda inputs, y, dots: product(dots[0], inputs[1]))
    with pytest.raises(NotImplementedError, match="product: it has no reverse-mode"):
        jax.grad(product)(2.0, 3.0)


def test_a_missing_rule_names_the_op_the_transform_and_the_fix(ops):
    with pytest.raises(NotImplementedError, match=r"square: it has no reverse-mode.*grad.*def_vjp"):
        jax.grad(ops.square)(1.0)
    with pytest.raises(NotImplementedError, match=r"square: it has no forward-mode.*def_jvp"):
        jax.jit(forward(ops.square))(1.0)
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(ops.square(x)))(3.0) == 9


def test_a_missing_rule_names_the_differentiated_arguments(ops):
    with pytest.raises(NotImplementedError, match=r"jacrev\) by x\..* linear in x, def_transpose"):
        jax.grad(ops.square)(1.0)


def test_an_opaque_rule_serves_its_mode_and_the_reference_serves_the_rest(ops):
    assert forward(ops.square_with_jvp)(3.0) == 6
    with pytest.raises(NotImplementedError, match=r"(?s)square_with_jvp: .*square_dot: it has no"):
        jax.grad(ops.square_with_jvp)(3.0)
    square = kernels("items").square_with_jvp
    square.def_reference(lambda x: x * x)
    assert orders(square, 3.0) == [6, 6, 2, 2, 2, 2]
    assert "square_dot" in lowered(forward(square), 3.0)


def test_a_backward_op_may_skip_an_input_but_never_gives_it_zero(ops):
    assert jax.grad(ops.triple, (0, 2))(2.0, 3.0, 4.0) == (12, 6)
    with pytest.raises(NotImplementedError, match="triple_grad does not return db"):
        jax.grad(ops.triple, 1)(2.0, 3.0, 4.0)


def test_a_higher_order_through_a_saved_result_raises(ops):
    ops.cube.def_vjp(lambda inputs, outputs, dy: (dy * outputs.slope,))
    assert (ops.cube(2.0), jax.grad(ops.cube)(2.0), forward(ops.cube)(2.0)) == (8, 12, 12)
    for mode in (forward, jax.grad):
        with pytest.raises(NotImplementedError, match="reads the saved result slope"):
            mode(jax.grad(ops.cube))(2.0)


def test_a_higher_order_through_a_saved_result_takes_the_reference(ops):
    ops.cube.def_vjp(lambda inputs, outputs, dy: (dy * outputs.slope,))
    ops.cube.def_reference(lambda x: x**3)
    assert orders(ops.cube, 3.0) == [27, 27, 18, 18, 18, 18]
    assert jax.grad(jax.grad(jax.grad(ops.cube)))(3.0) == 6
    # Where the reference stands in for the kernel, nothing has computed the saved result.
    assert "%arg0" in lowered(jax.grad(ops.cube), 3.0, platform="tpu").split("{\n", 2)[2]


def test_only_what_the_rule_reads_is_kept(product):
    product.def_vjp(lambda inputs, y, dy: (dy * inputs[1], None))
    product.def_reference(jnp.multiply)
    _, pullback = jax.vjp(lambda a: product(a, jnp.full(5, 2.0)), jnp.full(5, 3.0))
    assert [leaf.tolist() for leaf in jax.tree.leaves(pullback)] == [[2] * 5]


def test_a_transpose_gives_linear_transpose_and_both_modes(ops):
    x = normal(2, 4)
    for transform in (jax.jacfwd, jax.jacrev, lambda f: jax.linear_transpose(f, x)):
        assert_close(transform(ops.cumsum)(x), transform(lambda x: x.cumsum(-1))(x))


def test_transposes_in_python_make_an_op_bilinear(product):
    seen = []
    product.def_transpose(lambda inputs, dy: seen.append(inputs[0]) or product(dy, inputs[1]), "a")
    product.def_transpose(linear="b")(lambda inputs, dy: product(dy, inputs[0]))
    a, b = normal(2, 3), normal(3)
    run = lambda f: jax.hessian(lambda a, b: jnp.sin(f(a, b)).sum(), (0, 1))(a, b)
    assert_close(run(product), run(jnp.multiply))
    assert seen[0] == jax.ShapeDtypeStruct((2, 3), np.float32)


def test_a_rule_sees_equal_ranks_and_may_be_told_of_zeros(product):
    seen = set()

    @product.def_jvp(symbolic_zeros=True)
    def jvp(inputs, y, dots):
        seen.add((inputs[1].shape, dots[0]))
        return inputs[0] * dots[1]

    @product.def_vjp(symbolic_zeros=True)
    def vjp(inputs, y, dy, wanted):
        seen.add(wanted)
        return None, inputs[0] * dy

    a = normal(2, 3)
    assert_close(jax.grad(lambda b: product(a, b).sum())(normal(3)), a.sum(0))
    assert seen == {((1, 3), None), (False, True)}


def test_rules_see_lists(ops):
    ops.running.def_vjp(lambda inputs, ys, dys: ([sum(dys[k:]) for k in range(len(dys))],))
    grads = jax.grad(lambda xs: ops.running(xs)[1].sum())([normal(2, 3), normal(3), normal(3)])
    assert_close(grads, [np.ones((2, 3)), np.full(3, 2), np.zeros(3)])


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda inputs, y, dy: dy, TypeError, "one value for each argument: a, b"),
        (lambda inputs, y, dy: None, TypeError, "returned None"),
        (lambda inputs, y, dy: (dy[:2], dy), ValueError, r"cotangent of a has shape \(2,\)"),
        (lambda inputs, y, dy: (dy.sum(), dy), ValueError, r"where \(3,\) is due"),
        (lambda inputs, y, dy: ("dy", dy), TypeError, "not an array"),
    ],
)
def test_a_bad_rule_is_named(product, rule, error, message):
    product.def_vjp(rule)
    with pytest.raises(error, match=f"product: .*{message}"):
        jax.grad(lambda a: product(a, a).sum())(normal(3))


def test_a_bad_reference_is_named(ops):
    ops.total.def_reference(lambda x: x)
    with pytest.raises(ValueError, match=r"total: the reference returned shape \(3,\)"):
        jax.grad(ops.total)(normal(3))


def test_rules_freeze_at_the_first_use(ops):
    ops.square(1.0)
    with pytest.raises(RuntimeError, match="square: def_vjp came after the op's first use"):
        ops.square.def_vjp(print)


def test_a_rule_that_guards_against_zero_tangents_still_transposes(ops):
    ops.square.def_jvp(lambda xs, y, dots: jnp.where(dots[0] == 0, 0, 2 * xs[0] * dots[0]))
    assert jax.grad(ops.square)(3.0) == 6


def test_a_rule_op_that_skips_an_input_still_sees_every_item(ops):
    assert jax.grad(ops.count, 1)(jnp.ones(6), 2.0) == 6
