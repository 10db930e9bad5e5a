import inspect

import jax
import jax.numpy as jnp
import pytest

import jax_ops as jo


def trace_examples(objects, **names):
    for documented in objects:
        example = inspect.cleandoc(documented.__doc__.split("Example:")[1])
        assert f".{documented.__name__}" in example
        jax.eval_shape(lambda code=example: exec(code, {"jax": jax, "jnp": jnp, "jo": jo, **names}))


def test_every_function_has_an_example_that_works():
    trace_examples(getattr(jo.nn, name) for name in jo.nn.__all__)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_every_layer_has_an_example_that_works(api):
    pytest.importorskip(f"flax.{api}", exc_type=ImportError)
    import flax

    layers = getattr(jo.flax, api)
    trace_examples([jo.flax.attention_fn, *(getattr(layers, n) for n in layers.__all__)], flax=flax)
