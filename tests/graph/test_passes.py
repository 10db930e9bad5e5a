"""Passes that edit nodes and weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.backends import Take, backend
from support import assert_close, normal

import jax_ops as jo
from jax_ops.graph import BackendError

X, W = normal(2, 3), normal(3, 4)


def find(graph, op):
    return next(node for node in graph.nodes if node.op == op)


def test_a_pass_quantises_a_weight_once():
    runs = []

    def quantise(graph):
        runs.append(graph)
        w = find(graph, "dot_general").inputs[1]
        small = graph.weight(np.round(w.constant * 16).astype(np.int8))
        graph.replace(w, graph.add(lambda q: q.astype(w.dtype) / 16, small))

    fast = jo.optimize_for(lambda x: x @ W, backend(quantise))
    for x in (X, 2 * X):
        assert_close(fast(x), x @ (np.round(W * 16) / 16))
    assert len(runs) == 1 and "%arg0: tensor<3x4xi8>" in fast.lower(X).as_text()


def test_a_call_without_a_rule_takes_the_derivative_of_what_it_replaces():
    def on_host(x):
        result = jax.ShapeDtypeStruct((2, 4), x.dtype)
        return jax.pure_callback(lambda a: np.tanh(np.asarray(a) @ W), result, x)

    def fuse(graph):
        graph.replace(find(graph, "tanh").outputs[0], graph.call(on_host, *graph.inputs))

    def f(x):
        return jnp.tanh(x @ W).sum()

    fast = jo.optimize_for(f, backend(fuse))
    assert fast.explain(X).replaced[0].ops == ("dot_general", "tanh")
    assert_close(jax.value_and_grad(fast)(X), jax.value_and_grad(f)(X))


def test_a_value_may_be_replaced_by_a_function_of_itself():
    def clip(graph):
        y = find(graph, "exp").outputs[0]
        graph.replace(y, graph.add(lambda a: jnp.minimum(a, 1), y))

    assert_close(
        jo.optimize_for(lambda x: -jnp.exp(x), backend(clip))(X), -np.minimum(np.exp(X), 1)
    )


def test_later_steps_see_an_edited_constant():
    def double(graph):
        node = find(graph, "neg")
        assert_close(node.outputs[0].constant, -W)
        graph.set_input(node, 0, graph.weight(2 * W))

    strategy = Take("dot_general")
    fast = jo.optimize_for(lambda x: x @ jnp.negative(W), backend(double, strategy))
    assert_close(fast(X), X @ (-2 * W))
    assert_close(strategy.seen[0].inputs[1].constant, -2 * W)


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda g: g.replace(g.outputs[0], g.weight(W)), r"float32\[3,4\] in the place of"),
        (lambda g: g.replace(g.outputs[0], X), "takes Values, not ndarray"),
        (lambda g: g.set_input(g.nodes[0], 0, g.outputs[0]), "depend on its own result"),
        (lambda g: g, "returns None"),
    ],
)
def test_a_faulty_pass_is_named(edit, text):
    with pytest.raises(BackendError, match=f"'tested' failed in the pass <lambda>: .*{text}"):
        jo.optimize_for(lambda x: jnp.sin(jnp.cos(x)), backend(edit))(X)


def test_a_call_on_the_value_that_it_replaces_has_the_derivative_of_the_identity():
    def rounds(graph):
        y = find(graph, "sin").outputs[0]
        graph.replace(y, graph.call(jnp.round, y, derivative="original"))

    fast = jo.optimize_for(lambda x: jnp.sin(x), backend(rounds))
    assert_close(jax.value_and_grad(fast)(1.0), (1.0, np.cos(1)))


def test_an_original_derivative_that_cannot_be_found_is_an_error():
    def forgets_an_input(graph):
        graph.replace(
            graph.outputs[0], graph.call(jnp.round, graph.inputs[0], derivative="original")
        )

    fast = jo.optimize_for(jnp.add, backend(forgets_an_input))
    assert fast(1.25, 0.0) == 1
    with pytest.raises(NotImplementedError, match=r"the replacement round: .*all the inputs"):
        jax.grad(fast)(1.25, 0.0)


def test_signatures_share_what_is_precomputed_from_a_weight():
    runs = []

    def scaled(w, factor):
        runs.append(factor)
        return w * factor

    def triple(graph):
        node = find(graph, "dot_general")
        graph.set_input(node, 1, graph.precompute(scaled, node.inputs[1], 3))

    fast = jo.optimize_for(lambda x: x @ W, backend(triple))
    assert_close([fast(X), fast(X[0])], [3 * X @ W, 3 * X[0] @ W])
    assert runs == [3]
    with pytest.raises(BackendError, match=r"precompute was given float32\[3,4\], which is not"):
        jo.optimize_for(jnp.dot, backend(triple))(X, W)


@pytest.mark.parametrize("effect", [False, True])
def test_a_custom_derivative_keeps_its_rule_when_a_pass_adds_a_weight_to_its_body(effect):
    @jax.custom_vjp
    def f(x, y):
        if effect:
            jax.debug.callback(lambda _: None, x)
        return jnp.sin(x) + y

    f.defvjp(lambda x, y: (f(x, y), x), lambda x, dz: (dz * x, dz))

    def shift(graph):
        for y in [node.outputs[0] for node in graph.nodes if node.op == "sin"]:
            graph.replace(y, graph.add(jnp.add, y, graph.weight(W[:, 0])))

    def total(x):
        return jax.lax.map(lambda row: f(row, 2 * row), x)

    fast = jo.optimize_for(total, backend(shift))
    assert_close(fast(X), np.sin(X) + W[:, 0] + 2 * X)
    assert_close(jax.grad(lambda x: fast(x).sum())(X), X + 2)
