"""Inputs for the tests of the default back end, and their comparison with plain JAX."""

import jax
import numpy as np
from support import assert_close, normal

import jax_ops as jo

# Square, so that a mistaken axis would not show as a mistaken shape.
X, G, B, W = normal(2, 8, 8) + 0.5, normal(8), normal(8, seed=1), normal(8, 8) / 3
LABELS = np.arange(16).reshape(2, 8) % 7
Q, K, V = (normal(2, 8, 4, 8, seed=seed) for seed in range(3))
TRIANGLE = np.tri(8, dtype=bool)
# The second sequence is all padding, so each of its queries sees no key.
PADDING = np.arange(8) < np.array([5, 0])[:, None, None, None]


def names(f, *args, **options):
    return sorted(entry.name for entry in jo.optimize_for(f, **options).explain(*args).replaced)


def check(f, *args, expected, tol=2e-5, gradients=True):
    fast = jo.optimize_for(f)
    report = fast.explain(*args)
    # Whether what lies between the layers gains depends on the machine.
    found = [entry.name for entry in report.replaced if entry.name != "runs"]
    assert sorted(found) == sorted(expected), report

    def results(g):
        if not gradients:
            return g(*args)
        y, pull_back = jax.vjp(g, *args)
        pulled = pull_back(normal(*y.shape, seed=9).astype(y.dtype))
        return y, [dx for dx in jax.tree.leaves(pulled) if dx.dtype != jax.float0]

    assert_close(*jax.jit(lambda: (results(fast), results(f)))(), tol)
