"""Linear cross entropy in bfloat16

The work and method of [the float32 suite](linear_cross_entropy.md). PyTorch is left out: its
bfloat16 products are several times slower than JAX's on a CPU without instructions for them (see
[dense layers](linear.md)).
"""

from collections.abc import Iterator

import jax.numpy as jnp

from benchmarks.harness import Row
from benchmarks.suites.linear_cross_entropy import compare


def run() -> Iterator[Row]:
    return compare(jnp.bfloat16, with_torch=False)
