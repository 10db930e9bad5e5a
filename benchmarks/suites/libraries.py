"""Other libraries, unedited

Functions of one item from diffrax, dynamax, BlackJAX and Flax (`benchmarks/models/libraries.py`),
in float32. Each runs as `jax.vmap(jo.optimize_for(f))`, against the better of `jax.vmap(f)` and
`lax.map`. The suite stops unless the results agree, or for NUTS the draws' quartiles.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks import harness
from benchmarks.models import libraries

Function = Callable[..., Any]

# The name, the maker and the target.
DIFFERENTIATED = [
    ("diffrax: Lotka-Volterra by Tsit5", libraries.lotka_volterra, 4),
    ("dynamax: lgssm_filter", libraries.kalman, 20),
    ("dynamax: hmm_filter", libraries.hmm, 5),
]


def forms(function: Function) -> dict[str, Function]:
    return {
        harness.OURS: jax.vmap(jo.optimize_for(function)),
        "jax.vmap": jax.vmap(function),
        "lax.map": lambda *args: lax.map(lambda item: function(*item), args),
    }


def with_gradient(function: Function) -> Function:
    return jax.value_and_grad(lambda *args: function(*args).mean())


def assert_close(ours: Any, plain: Any) -> None:
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(plain)):
        np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max())


def assert_same_posterior(ours: jax.Array, plain: jax.Array) -> None:
    """Rounding soon parts two chains, so only their draws' distribution can agree."""
    a, b = (np.quantile(draws[..., 0], [0.25, 0.5, 0.75]) for draws in (ours, plain))
    np.testing.assert_allclose(a, b, atol=0.5)


def row(
    work: str, functions: dict[str, Function], args: tuple, target: float, check: Function
) -> harness.Row:
    contenders = {name: harness.jitted(function, *args) for name, function in functions.items()}
    check(contenders[harness.OURS](), contenders["jax.vmap"]())
    return harness.Row(work, harness.race(contenders, turns=3), target)


def run() -> Iterator[harness.Row]:
    for items in (64, 1024):
        for name, make, target in DIFFERENTIATED:
            function, args = make(items)
            values = forms(function)
            yield row(f"{name}, {items:,} items", values, args, target, assert_close)
            gradients = {key: with_gradient(each) for key, each in values.items()}
            yield row(f"{name}, {items:,} items, gradient", gradients, args, target, assert_close)
        chain, args = libraries.nuts(items)
        yield row(
            f"BlackJAX: NUTS, {items:,} chains",
            forms(chain),
            args,
            10 if items > 64 else 5,
            assert_same_posterior,
        )
    for cell in ("GRU", "LSTM"):
        for width, items in ((16, 1), (16, 16), (256, 1), (256, 16)):
            apply, (params, xs) = libraries.recurrent(f"{cell}Cell", items, width)
            work = f"Flax: {cell} of width {width}, batch {items}"
            yield row(work, forms(partial(apply, params)), (xs,), 1, assert_close)
