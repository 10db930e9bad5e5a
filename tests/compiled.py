"""What the tests of jo.kernel share."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from support import lowered

import jax_ops as jo
from jax_ops import _build, _compiler
from jax_ops._compiler import pipeline
from jax_ops._compiler.gpu import plans
from jax_ops._compiler.rewrite import schedules

TOLERANCES = {"float16": 2e-2, "bfloat16": 8e-2, "float32": 2e-5, "complex64": 5e-5}
_ON_A_GPU = {"items": (False, False), "rows": (True, False), "maps": (True, True)}


@contextmanager
def lanes_for(what):
    """Overrules the choice between a lane for each of the "items", and lanes along the "rows".
    A GPU has rows with "maps" too.

    It fails unless a kernel was planned, and every one came out that way.
    """
    found, plan, for_gpu = [], _compiler.plan, plans.schedules

    def choose(flow, convention, target, items):
        if what == "rows":
            return schedules.along_rows(flow, target, items)
        return schedules.across_items(flow, convention, target, items)

    def on_a_gpu(*args):
        return [
            each for each in for_gpu(*args) if (each.has_rows, each.has_maps) == _ON_A_GPU[what]
        ]

    def noted(*args):
        made = plan(*args)
        found.append(made.lanes)
        return made

    with (
        mock.patch.object(pipeline, "choose", choose),
        mock.patch.object(plans, "schedules", on_a_gpu),
        mock.patch.object(_compiler, "plan", noted),
        mock.patch.multiple(_build, recall=lambda key: [], remember=lambda key, paths: None),
    ):
        yield
    has_items = [
        words.startswith(("each item has a lane", "each item has a thread")) for words in found
    ]
    assert set(has_items) == {what == "items"}, found


def strict(function, **options):
    return jo.kernel(function, strict=True, **options)


def assert_same(actual, expected, tol=None):
    """Equal pytrees and types. Floats are close, to their type's tolerance, and the rest equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    faults = []
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        try:
            if jnp.issubdtype(a.dtype, jnp.inexact):
                limit = tol or TOLERANCES.get(a.dtype.name, 1e-11)
                wide = np.complex128 if a.dtype.kind == "c" else np.float64
                np.testing.assert_allclose(np.asarray(a, wide), np.asarray(b, wide), limit, limit)
            else:
                np.testing.assert_array_equal(a, b)
        except AssertionError as error:
            faults.append(f"{name}: {str(error)[:700]}")
    assert not faults, "\n".join(faults)


def check(function, *args, in_axes=0, tol=None):
    """The kernel of a function equals the function, over a batch."""
    expected = jax.jit(jax.vmap(function, in_axes))(*args)
    assert_same(jax.jit(jax.vmap(strict(function), in_axes))(*args), expected, tol)


def with_gradient(function, args):
    """The value, and the gradient of a loss that weighs its elements, for each inexact argument."""

    def loss(*args):
        value = function(*args)
        floats = [y for y in jax.tree.leaves(value) if jnp.issubdtype(y.dtype, jnp.inexact)]
        weights = (np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in floats)
        return sum((y * weight).real.sum() for y, weight in zip(floats, weights)), value

    wanted = [k for k, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jax.jit(jax.grad(loss, wanted, has_aux=True))(*args)


def check_gradient(function, *args, in_axes=0, tol=None, reference=None):
    expected = with_gradient(jax.vmap(reference or function, in_axes), args)
    assert_same(with_gradient(jax.vmap(strict(function), in_axes), args), expected, tol)


def calls(function, *args, platform="cpu"):
    """How many of our custom calls the lowered function makes."""
    return lowered(function, *args, platform=platform).count("custom_call @jax_ops")
