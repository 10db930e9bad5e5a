"""An op works at each limit that docs/schema.md states. Past them, see also tests/schema."""

import jax
import numpy as np
import pytest
from support import assert_close, kernels, normal

import jax_ops as jo

TWELVE = (2, *[1] * 10, 2)


def test_twelve_leading_dimensions_also_when_sharded():
    mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    total, rows = kernels("items").total, jax.NamedSharding(mesh, jax.P("x"))
    for x in (normal(*TWELVE, 3), normal(*TWELVE[1:], 3).swapaxes(0, -2)):
        assert_close(total(jax.device_put(x, rows)), x.sum(-1))


def test_twelve_core_dimensions_which_are_all_that_a_python_op_takes():
    core = ", ".join("abcdefghijkl")
    op, x = jo.op(f"f(x: float32[{core}]) -> float32[{core}]")(np.negative), normal(*TWELVE)
    assert_close(op(x), -x)
    with pytest.raises(ValueError, match="f: a Python op takes arrays of at most 12 dimensions"):
        op(x[None])


def test_vmap_counts_towards_the_leading_dimensions():
    with pytest.raises(ValueError, match="total: with vmap's, it has more than 12 leading"):
        jax.vmap(kernels("items").total)(normal(2, *TWELVE, 3))


def test_sixty_four_parameters_in_a_schema_of_the_greatest_length():
    schema = f"f({', '.join(f'x{k}: float32' for k in range(63))}) -> float32"
    op = jo.op(schema.ljust(4096))(lambda *xs: np.dot(xs, range(63)))
    assert op(*np.arange(63, dtype=np.float32)) == sum(k * k for k in range(63))
    with pytest.raises(jo.SchemaError, match="the limit is 4096"):
        jo.op(schema.ljust(4097))


def test_a_list_counts_once():
    assert kernels("items").running([np.ones(1, np.float32)] * 100)[-1] == 100
