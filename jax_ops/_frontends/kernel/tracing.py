"""The context in which our own code is traced."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jax_ops._base import _jax

# While it is not None, maps.py catches each vmap, under this policy. It is part of the keys of
# JAX's caches, so what is traced in here never serves a plain jax.jit.
policy = jax.make_user_context(None)


@contextmanager
def plainly() -> Iterator[None]:
    """With no mesh, and with vmap as JAX has it."""
    with _jax.off_mesh(), policy(None):
        yield


def item_type(aval: _jax.Aval) -> jax.ShapeDtypeStruct:
    """Without any sharding, which is the op's business and not the kernel's."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))
