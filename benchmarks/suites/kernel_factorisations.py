"""Factorisations inside a kernel

One float64 matrix at a time, under `jo.kernel(f, strict=True)`, against the LAPACK routine that
`jax.jit` calls. Each call loops over eight matrices, so that dispatch counts for little. A solve
has as many right-hand sides as rows.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as jo
from benchmarks.harness import OURS, Row
from benchmarks.kernels import operations, races

_WORKS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Cholesky": partial(lax.linalg.cholesky, symmetrize_input=False),
    "LU": lambda a: lax.linalg.lu(a)[0],
    "triangular solve": lambda a: lax.linalg.triangular_solve(a, a, left_side=True, lower=True),
}


def measure(name: str, size: int) -> Row:
    x = np.random.default_rng(0).standard_normal((8, size, size))
    args, what = [jnp.asarray(x @ x.mT / size + np.eye(size))], f"{name} of {size}"
    function = partial(lax.map, _WORKS[name])
    forms = {OURS: jo.kernel(function, strict=True), "LAPACK": function}
    seconds = races.checked_race(what, races.contenders(forms, args, False), "float64")
    # A register holds half as many doubles, and the peak is of float32.
    return Row(what, seconds, 1, flops=2 * (operations.count(function, *args) or 0))


def run() -> Iterator[Row]:
    jax.config.update("jax_enable_x64", True)
    return (measure(name, size) for name in _WORKS for size in (8, 20, 50, 100, 200))
