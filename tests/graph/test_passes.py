"""Passes that edit nodes and weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from graph.backends import Take, backend
from support import assert_close, example, normal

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


def test_batch_norm_folds_into_nnx_layers():
    rngs, images = nnx.Rngs(0), 3 * normal(4, 6, 6, 3) + 1
    model = nnx.Sequential(
        nnx.Conv(3, 6, (3, 3), rngs=rngs),
        nnx.BatchNorm(6, momentum=0.1, rngs=rngs),
        nnx.Linear(6, 6, use_bias=False, rngs=rngs),
        nnx.BatchNorm(6, momentum=0.1, rngs=rngs),
    )
    nnx.jit(lambda m: m(images))(model)
    model.eval()
    fast = jo.optimize_for(model, example("fold_batch_norm").FOLD)
    assert_close(fast(images), jax.jit(model.__call__)(images), 1e-4)
    text = fast.lower(images).as_text()
    assert "rsqrt" not in text and "multiply" not in text and text.count("stablehlo.add") == 2


def test_folding_is_skipped_for_weights_that_are_arguments():
    model = linen.Sequential([linen.Dense(4), linen.BatchNorm(use_running_average=True)])
    variables = jax.tree.map(lambda x: x + 0.5, jax.jit(model.init)(jax.random.key(0), X))
    fold = example("fold_batch_norm").FOLD
    fast = jo.optimize_for(model.apply, fold)
    assert "has no value" in fast.explain(variables, X).missed[0].reason
    closed = jo.optimize_for(lambda x: model.apply(variables, x), fold)
    assert closed.explain(X).replaced
    assert_close(closed(X), fast(variables, X))
