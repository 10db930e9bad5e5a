"""Random programs against JAX: values, gradients and memory, wherever the transforms stand.

The examples are the same in every run. `--minutes=N` draws new ones for so long.
"""

import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, lanes_for, strict
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from random_programs import SHAPES, program
from support import normal

import jax_ops as jo
from jax_ops import _compiler
from jax_ops._compiler import thresholds

ORDERS = ["wrap vmap", "vmap wrap", "wrap", "grad wrap", "wrap grad"]
ORDERS += ["grad vmap wrap", "grad wrap vmap", "wrap grad vmap"]
ORDERS += ["vmap grad wrap", "vmap wrap grad", "wrap vmap grad"]

cases = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**20),
        "steps": st.sampled_from([3, 6, 10]),
        "order": st.sampled_from(ORDERS),  # The outermost first.
        "wrapper": st.sampled_from(["items", "rows", "kernel", "optimize_for", "eager to gain"]),
        "batch": st.sampled_from([2, 7, 9, 35]),
        "shared": st.tuples(*[st.booleans()] * (len(SHAPES) - 1)),
    }
)


def differentiated(function):
    def loss(*args):
        values = jax.tree.leaves(function(*args))
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in values), values

    return jax.grad(loss, range(len(SHAPES)), has_aux=True)


def run(seed, steps, order, wrapper, batch, shared):
    in_axes = (*(None if is_shared else 0 for is_shared in shared), 0)
    has_batch = "vmap" in order
    shapes = [(batch,) * (has_batch and axis == 0) + shape for shape, axis in zip(SHAPES, in_axes)]
    args = [
        jnp.asarray(normal(*shape, seed=seed + k, dtype=float)) for k, shape in enumerate(shapes)
    ]
    wrap = {"kernel": jo.kernel, "items": strict, "rows": strict}.get(wrapper, jo.optimize_for)

    def transformed(wrap, bounded):
        function = program(seed, steps, bounded)
        transforms = {
            "wrap": wrap,
            "grad": differentiated,
            "vmap": partial(jax.vmap, in_axes=in_axes),
        }
        for word in reversed(order.split()):
            function = transforms[word](function)
        return jax.jit(lambda *xs: function(*xs)).lower(*args).compile()

    # Only a kernel has reverse mode through a while loop, and only from outside.
    has_while = "grad" not in order or (
        wrap is not jo.optimize_for and order.index("grad") < order.index("wrap")
    )
    plans, plan = [], _compiler.plan
    forced = (
        lanes_for(wrapper)
        if wrapper == "rows" or (wrapper == "items" and "vmap" in order.partition("wrap")[0])
        else nullcontext()
    )
    # With no margin, optimize_for compiles programs as small as these.
    eager = mock.patch.multiple(thresholds, MARGIN=0.01, LEAST_GAIN=0)
    with (
        mock.patch.object(_compiler, "plan", lambda *a: plans.append(plan(*a)) or plans[-1]),
        forced,
        eager if wrapper == "eager to gain" else nullcontext(),
    ):
        ours = transformed(wrap, not has_while)
    theirs = transformed(jax.jit, True)
    assert_same(ours(*args), theirs(*args), 1e-7)
    used, due = (each.memory_analysis().temp_size_in_bytes for each in (ours, theirs))
    # A while loop's gradient has 1,024 slots in each lane, however short the loop is.
    slack = 1 << (26 if has_while and "grad" in order else 21)
    assert used + max((each.memory.size for each in plans), default=0) <= 2 * due + slack


def search(examples, **options):
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        **options,
    )
    @given(cases)
    def test(case):
        note(case)
        try:
            run(**case)
        finally:
            jax.clear_caches()

    test()


@pytest.mark.filterwarnings("error:.*plain JAX")
@pytest.mark.slow
def test_seeded(x64):
    search(20, derandomize=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*plain JAX")
def test_for_as_long_as_asked(request, x64):
    if not (minutes := request.config.getoption("minutes")):
        pytest.skip("it needs --minutes")
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        search(12)
