"""Each deliberately wrong op fails the check that is meant for it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import jax_ops as jo
from jax_ops._base import _jax
from jax_ops.testing import OpCheckError, opcheck


@pytest.fixture(scope="module")
def wrong():
    return jo.load(Path(__file__).with_name("wrong.cc"))


def failure(op, check, match, *args, **attrs):
    with pytest.raises(OpCheckError, match=f"(?s)failed the check '{check}': .*{match}") as caught:
        opcheck(op, *args, **attrs)
    assert caught.value.check == check
    return caught.value


@pytest.mark.parametrize(
    ("name", "check", "match", "smallest"),
    [
        ("writes_before", "bounds", "before the start of out", (1,)),
        ("writes_whole_vectors", "bounds", "past the end of out", (9,)),
        ("writes_when_empty", "bounds", "past the end of y", (0,)),
        ("updates_past_end", "bounds", "past the end of p", (1,)),
        ("reads_past_end", "bounds", "reads outside", (1,)),
        ("skips_last", "outputs", "unwritten", (1,)),
        ("never_zeroes", "outputs", "reads it first", (1,)),
        ("overwrites_input", "inputs", "changed x", (1,)),
        ("counts_calls", "determinism", "earlier call", ()),
        ("not_parallel", "sharding", "cut along its leading axes and n", (2,)),
        ("ignores_batched_weight", "vmap", "in a loop over x, w", ()),
        ("assigns_share", "vmap", "summed in a loop", (1,)),
        ("differs_by_dtype", "dtypes", "in float32", ()),
    ],
)
def test_a_wrong_kernel_fails_at_its_smallest_input(wrong, name, check, match, smallest):
    assert failure(wrong[name], check, match).inputs[0].shape == smallest


def test_a_declaration_excuses_nondeterminism(wrong):
    assert "nondeterministic" in opcheck(wrong.admits_counting).skipped["determinism"]


def scaled_square(dtype="float64"):
    schema = "square(x: T, *, scale: float = 1.0) -> T"
    return jo.op(schema, batched=True, dtypes=[dtype])(lambda x, scale: scale * x * x)


def test_a_wrong_value():
    op = scaled_square()
    op.def_reference(lambda x, scale: scale * x * jnp.abs(x))
    error = failure(op, "reference", "by the reference")
    assert (error.inputs[0] < 0).any()


def test_a_double_kernel_that_computes_in_float():
    op = jo.op("f(x: T) -> T", dtypes=["float64"])(lambda x: np.float64(np.sin(np.float32(x))))
    op.def_reference(jnp.sin)
    failure(op, "reference", "")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_jvp_that_forgets_an_attribute(dtype):
    op = scaled_square(dtype)
    op.def_jvp(lambda xs, _, dots, scale: 2 * xs[0] * dots[0])
    assert failure(op, "jvp", "direction of x.*finite differences").attrs == {"scale": 0.75}


def test_a_vjp_that_drops_an_argument():
    op = jo.op("f(x: float32, w: float32) -> float32", batched=True)(np.multiply)
    op.def_vjp(lambda xs, _, dy: (dy * xs[1], None))
    failure(op, "vjp", "direction of w")
    assert "vjp" in opcheck(op, 2.0, 3.0, nondifferentiable=["w"]).passed


def test_rules_that_differ_by_less_than_finite_differences_can_tell():
    op = scaled_square("float32")
    op.def_jvp(lambda xs, _, dots, scale: 2 * scale * xs[0] * dots[0])
    op.def_vjp(lambda xs, _, dy, scale: 2.01 * scale * xs[0] * dy)
    failure(op, "vjp", "forward mode gives")


def test_a_complex_vjp_that_conjugates():
    op = scaled_square("complex64")
    op.def_vjp(lambda xs, _, dy, scale: 2 * scale * xs[0].conj() * dy)
    failure(op, "vjp", "")


def test_a_wrong_transpose():
    op = jo.op("f(x: float32[n]) -> float32[n]")(np.cumsum)
    op.def_transpose(lambda _, dy: op(dy))
    assert failure(op, "transpose", "not linear in x").inputs[0].shape == (2,)


def test_a_rule_that_is_right_only_at_first_order():
    op = scaled_square()
    op.def_vjp(lambda xs, _, dy, scale: 2 * scale * jax.lax.stop_gradient(xs[0]) * dy)
    failure(op, "second order", "direction of x")


def test_a_jvp_that_is_right_only_at_first_order_beside_a_right_vjp():
    op = scaled_square("float32")
    op.def_jvp(lambda xs, _, dots, scale: 2 * scale * jax.lax.stop_gradient(xs[0]) * dots[0])
    op.def_vjp(lambda xs, _, dy, scale: 2 * scale * xs[0] * dy)
    failure(op, "second order", "direction of x", 2.0)


def test_a_vjp_that_is_right_only_when_every_cotangent_is_wanted():
    op = jo.op("f(x: float32, w: float32) -> float32", batched=True)(np.multiply)

    @op.def_vjp(symbolic_zeros=True)
    def asks_of_x_alone(xs, _, dy, wanted):
        return (dy * xs[1], dy * xs[0]) if wanted[0] else (None, None)

    failure(op, "vjp", "direction of w", 2.0, 3.0)


def test_a_vjp_that_is_nan_beside_a_kink_does_not_pass():
    op = jo.op("f(x: float32) -> float32", batched=True)(np.abs)
    op.def_vjp(lambda xs, _, dy: dy * np.nan)
    op.def_jvp(lambda xs, _, dots: jnp.sign(xs[0]) * dots[0])
    assert "not finite" in opcheck(op, np.float32([-1, 0, 2])).skipped["vjp"]


def test_a_batched_function_that_mixes_items():
    op = jo.op("f(x: float32[n]) -> float32[n]", batched=True)(lambda x: x / np.abs(x).sum())
    failure(op, "vmap", "in a loop")


def test_a_shape_that_is_wrong_at_one_size():
    op = jo.op("f(x: float32[n]) -> float32[n]")(np.squeeze)
    assert failure(op, "sizes", "returned shape").inputs[0].shape == (1,)


def test_a_listed_dtype_that_fails():
    op = jo.op("f(x: T) -> T", dtypes=["float32", "int32"], batched=True)(np.sin)
    failure(op, "dtypes", "returned float64")


def test_another_value_on_what_stands_in_for_a_gpu(monkeypatch):
    cpus, asked = jax.local_devices(backend="cpu"), []

    def local_devices(backend):
        asked.append(backend)
        return cpus

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(_jax, "has_cuda_device", lambda: True)
    op = jo.op("f(x: float32) -> float32")(lambda x: x + ("cuda" in asked))
    failure(op, "cuda", "on the CPU", 1.0)


def test_given_inputs_shrink_along_their_leading_axes(wrong):
    assert failure(wrong.skips_last, "outputs", "", normal(6, 4)).inputs[0].shape == (1, 4)
