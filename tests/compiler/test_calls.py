"""A generated kernel calls ops that someone wrote in C++."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, strict
from jax import lax
from support import ROOT, normal

import jax_ops as jo

SOURCE = """
#include <jax_ops/op.h>

struct Damped {
  template <class X>
  JO_FN X operator()(X x, X y, double rate) const { return x / (1 + rate * y * y); }
};
struct Ramp {
  std::vector<float> weights;
  explicit Ramp(int64_t n) { for (int64_t i = 0; i < n; ++i) weights.push_back(float(i + 1) / n); }
};
void faded(const jo::Context& ctx, jo::In<float, 1> x, jo::Out<float, 1> y, jo::Out<bool, 0> low) {
  JO_CHECK(x[0] < 100, "too large: ", x[0]);
  const Ramp& ramp = ctx.state<Ramp>(x.size());
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[x.size() - 1 - i] * ramp.weights[i];
  low.data()[0] = x[0] < 0;
}
JO_LIBRARY(m) {
  m.op("damped(x: float32, y: float32, *, rate: float) -> float32").elementwise(Damped{});
  m.op("faded(x: float32[n]) -> (y: float32[n], low: bool[])").each(faded);
}
"""


@pytest.fixture(scope="module")
def ops():
    return jo.load_inline(SOURCE)


def damped(x, y, rate):
    return x / (1 + rate * y * y)


def faded(x):
    return x[::-1] * jnp.arange(1, len(x) + 1) / len(x), x[0] < 0


def stepping(damped, faded):
    def step(shared, x, u):
        y, low = faded(jnp.sin(x) + u)
        return jnp.where(low, y, damped(x, shared, rate=0.5) + y), low

    return lambda shared, x, us: lax.scan(lambda x, u: step(shared, x, u), x, us)


@pytest.mark.parametrize("batch", [(), (37,)])
def test_in_a_loop(ops, batch):
    ours, plain = strict(stepping(ops.damped, ops.faded)), stepping(damped, faded)
    if batch:
        ours, plain = (jax.vmap(f, (None, 0, 0)) for f in (ours, plain))
    args = normal(3), normal(*batch, 3, seed=1), normal(*batch, 50, seed=2)
    assert calls(ours, *args) == 1
    assert_same(ours(*args), plain(*args), 1e-5)


def norm(x, w, eps=1e-6):
    return x * lax.rsqrt(jnp.mean(x * x) + eps) * w


def normalising(norm):
    return lambda w, us: lax.scan(lambda x, u: (norm(jnp.sin(x) + u, w), None), w, us)[0][0]


def test_the_gradient_calls_the_ops_own_rule():
    def gradient(function):
        return jax.grad(lambda *args: jax.vmap(function, (None, 0))(*args).sum(), (0, 1))

    ours = gradient(strict(normalising(jo.load(ROOT / "examples/rms_norm.cc").rms_norm)))
    args = normal(5), normal(20, 9, 5, seed=1)
    assert calls(ours, *args) == 1
    assert_same(ours(*args), gradient(normalising(norm))(*args), 1e-4)


def test_a_reference_does_not_stand_in_for_saved_results():
    op = jo.load_inline((ROOT / "examples/rms_norm.cc").read_text()).rms_norm
    op.def_reference(norm)
    w, us = normal(5) / 4, normal(300, 5, seed=1)

    def pulled(wrap, norm):
        return wrap(lambda w: jax.vjp(lambda w: normalising(norm)(w, us), w))(w)[1](1.0)

    assert_same(pulled(jo.optimize_for, op), pulled(jax.jit, norm), 1e-4)
    with pytest.warns(UserWarning, match="does not give its saved results"):
        assert_same(pulled(jo.kernel, op), pulled(jax.jit, norm), 1e-4)


def test_only_the_lanes_of_a_branch_are_passed_and_an_error_names_the_op(ops):
    def guarded(faded):
        return lambda x, limit: lax.cond(x[0] < limit, lambda: faded(x)[0], lambda: -x)

    ours, x = jax.vmap(strict(guarded(ops.faded)), (0, None)), 100 * normal(40, 2)
    assert_same(ours(x, 50.0), jax.vmap(guarded(faded), (0, None))(x, 50.0), 1e-6)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="faded: too large"):
        np.asarray(ours(x, 1000.0))


def test_an_op_on_large_arrays_keeps_its_whole_batch(ops):
    report = jo.kernel(lambda x: jnp.sin(ops.faded(x)[0])).explain(normal(5000))
    assert "faded has a kernel of its own, and large arrays" in str(report)
