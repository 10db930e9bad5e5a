"""Sets the compiler's estimates beside measured times: `python -m benchmarks.estimates PROGRAM`.

For each region that `jo.optimize_for` weighs in one of benchmarks/programs, it prints what XLA and
a kernel were expected to take on one item, and what they take. A cost counts as 0.15 ns.
"""

import sys
from collections import Counter
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_ops as jo
from benchmarks import harness, programs
from jax_ops import _compiler
from jax_ops._base import _jax, jaxprs

_MICROSECONDS = 0.15e-3


def _sample(aval: Any) -> jax.Array:
    return jnp.full(aval.shape, 0.5 if jnp.issubdtype(aval.dtype, jnp.inexact) else 1, aval.dtype)


def compare(jaxpr: Any, found: _compiler.Estimate) -> str:
    function, args = jaxprs.as_function(jaxpr), list(map(_sample, jaxpr.in_avals))
    forms = {"xla": function, "kernel": jo.kernel(function, strict=True)}
    times = harness.race({name: harness.jitted(f, *args) for name, f in forms.items()}, 3, 0.03)
    names = Counter(each.primitive.name for each in _jax.equations(jaxpr))
    return (
        f"XLA {found.xla * _MICROSECONDS:,.0f} us, took {times['xla'] * 1e6:,.0f}; "
        f"kernel {found.kernel * _MICROSECONDS:,.0f} us, took {times['kernel'] * 1e6:,.0f}; "
        f"{'left' if found.objection(False) else 'taken'}: {', '.join(names)[:100]}"
    )


def main(name: str) -> None:
    program = programs.load(*programs.MODULES)[name]
    jax.config.update("jax_enable_x64", program.x64)
    f, args, _ = program.make()
    weighed, estimate = {}, _compiler.estimate

    def noted(jaxpr: Any, description: Any, target: Any, items: int, own: Any) -> Any:
        found = estimate(jaxpr, description, target, items, own)
        if items == 1:
            weighed[description.name] = jaxpr, found
        return found

    with mock.patch.object(_compiler, "estimate", noted):
        jo.optimize_for(f).lower(*args)
    for pair in weighed.values():
        print(compare(*pair), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
