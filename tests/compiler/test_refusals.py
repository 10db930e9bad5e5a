"""What cannot be compiled runs as plain JAX and says why, or raises if the kernel is strict."""

import functools
import os
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import assert_same, calls, strict
from jax import lax
from support import normal

import jax_ops as jo
from jax_ops import _build
from jax_ops._compiler import Plan, Source


def spectrum(x):
    return abs(jnp.fft.rfft(x, 1000)[..., ::100])


def test_an_unknown_primitive_is_named_with_its_line():
    place = re.escape(f"{__file__}:{spectrum.__code__.co_firstlineno + 1}")
    kernel, x = jo.kernel(spectrum), normal(3, 8)
    with pytest.warns(UserWarning, match=f"spectrum runs as plain JAX.*fft.*, at {place}") as told:
        assert_same(jax.vmap(kernel)(x), spectrum(x))
        assert_same(jax.jacrev(kernel)(x[0, :6]), jax.jacrev(spectrum)(x[0, :6]))
    assert len(told) == 1
    assert "fft" in kernel.explain(x[0]).refused
    with pytest.raises(jo.BuildError, match=f"spectrum cannot be compiled.*fft.*, at {place}"):
        strict(spectrum)(x[0])


@pytest.mark.parametrize("schema", [None, "noisy(x: T) -> T"])
def test_a_side_effect_still_happens(schema):
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x)
        return x + 1

    with pytest.warns(UserWarning, match="debug_callback has a side effect"):
        assert (jo.kernel(schema) if schema else jo.kernel)(noisy)(2.0) == 3
    jax.effects_barrier()
    assert seen == [2]


def test_a_rule_that_cannot_be_compiled_leaves_only_the_derivative_to_jax():
    @jax.custom_vjp
    def function(x):
        return 2 * x

    function.defvjp(lambda x: (2 * x, None), lambda _, g: (jnp.fft.fft(g, 1000)[::500].real,))
    kernel = jo.kernel(lambda x: function(x))
    assert kernel.explain(normal(2)).refused is None
    with pytest.warns(UserWarning, match="fft"):
        assert_same(jax.grad(lambda x: kernel(x).sum())(normal(2)), jnp.array([2.0, 0]))


def test_collectives_and_other_dtypes_run_as_plain_jax():
    with pytest.warns(UserWarning, match="psum"):
        share = jax.vmap(jo.kernel(lambda x: x / lax.psum(x, "i")), axis_name="i")(
            np.float32([1, 3])
        )
    np.testing.assert_array_equal(share, [0.25, 0.75])
    with pytest.warns(UserWarning, match="cannot hold the dtype float8"):
        assert jo.kernel(lambda x: x.astype(jnp.float8_e4m3fn).astype("f"))(1.3) == 1.25


def test_a_python_if_gets_the_error_of_jax():
    def branch(x):
        return x if x > 0 else -x

    for kernel in (jo.kernel(branch), jo.kernel("branch(x: T) -> T")(branch)):
        with pytest.raises(jax.errors.TracerBoolConversionError):
            kernel(1.0)


def test_a_large_product_stays_with_xla():
    kernel, x = jo.kernel(lambda x: x @ x), normal(300, 300)
    assert calls(kernel, x) == 0
    assert "XLA is faster at its product of [300, 300] and [300, 300]" in str(kernel.explain(x))


def test_its_shared_weight_gets_one_gradient_for_the_whole_batch():
    layer = jo.kernel("layer(x: T[d], w: T[d, d]) -> T[d]")(lambda x, w: jnp.tanh(x @ w))
    x, w = normal(7, 400), normal(400, 400) / 20
    gradient = jax.jit(jax.grad(lambda w: layer(x, w).sum()))
    assert "7x400x400" not in gradient.lower(w).as_text()
    assert_same(gradient(w), jax.grad(lambda w: jnp.tanh(x @ w).sum())(w))


def test_with_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no-such-compiler"):
        assert jax.grad(jo.kernel(lambda x: x**3 + 0.125))(2.0) == 12
    with pytest.raises(jo.BuildError, match="no-such-compiler"):
        strict(lambda x: x**3 + 0.125)(2.0)


def test_a_source_that_does_not_compile_is_our_fault_and_is_kept(monkeypatch):
    monkeypatch.setattr(Plan, "for_cpu", lambda *_: Source("not C++", (), ""))
    monkeypatch.setattr(_build, "remember", lambda *_: None)
    with pytest.warns(UserWarning, match="a bug in jax_ops") as told:
        assert jo.kernel(lambda x: x + 0.375)(1.0) == 1.375
    path = re.search(r"with the file (.*)\.\n", str(told[0].message))[1]
    assert Path(path).read_text().startswith("not C++")


def test_limits_of_size(monkeypatch):
    def huge(x):
        return jnp.cumsum(jnp.broadcast_to(x, (2**30,)))[x.astype(int)]

    with pytest.raises(
        jo.BuildError, match=r"GB of memory for each thread, and a kernel may take 2 GB"
    ):
        jax.jit(strict(huge)).lower(1.0)
    monkeypatch.setenv("JAX_OPS_KERNEL_SIZE", "50")
    with pytest.raises(
        jo.BuildError, match=r"more than 50 equations.*JAX_OPS_KERNEL_SIZE.*lax\.scan"
    ):
        strict(lambda x: sum(x * k for k in range(50)))(1.0)
    with pytest.raises(jo.BuildError, match=r"(statements|operations).*JAX_OPS_KERNEL_SIZE"):
        strict(lambda x: x @ x @ x)(normal(4, 4))
    monkeypatch.setenv("JAX_OPS_KERNEL_SIZE", "many")
    with pytest.raises(ValueError, match="JAX_OPS_KERNEL_SIZE is 'many'"):
        strict(jnp.sin)(1.0)


def test_a_strict_function_raises_for_a_part_beside_its_vmap(monkeypatch):
    def function(ys, xs):
        smooth = lambda y: lax.scan(lambda a, b: (jnp.sin(a) + b, None), 0.0, y)[0]
        power = lax.fori_loop(0, 1000, lambda _, x: jnp.tanh(x @ x @ x), xs)
        return jax.vmap(smooth)(ys), power

    monkeypatch.setenv("JAX_OPS_KERNEL_SIZE", "120")
    with pytest.raises(jo.BuildError, match="JAX_OPS_KERNEL_SIZE"):
        jax.jit(strict(function)).lower(normal(4000, 1000), normal(4, 4))


def test_a_long_chain_of_views_compiles():
    turned = lambda x: functools.reduce(lambda y, _: y.T, range(1101), -x)
    assert_same(strict(turned)(normal(6, 6)), -normal(6, 6).T)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: jo.kernel(3), TypeError, "takes a function or a schema, not 3"),
        (lambda: jo.kernel(abs, max_steps=0), ValueError, "max_steps is 0"),
        (lambda: jo.kernel(abs, dtypes=["int32"]), TypeError, "dtypes needs a schema"),
        (lambda: jo.kernel("f(x: T) -> T", static_argnames="x"), TypeError, "attributes"),
        (lambda: jo.kernel("f(x: T, y: T) -> T")(lambda x: x), jo.SchemaError, "arrays in order"),
        (
            lambda: jo.kernel("f(x: T) -> (y: T, z: saved T)")(lambda x: x),
            jo.SchemaError,
            "z is saved",
        ),
        (lambda: jo.kernel("f(x: T[n]) -> T")(lambda x: x)(normal(3)), ValueError, r"shape \(3,\)"),
        (lambda: jo.kernel("f(x: T) -> int32")(lambda x: x)(1.5), TypeError, "returned float32"),
    ],
)
def test_a_mistake_is_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_names_and_paths_stay_text(tmp_path):
    path = tmp_path / os.fsdecode(b'a "b" \\ ??/ \xff\n#error'.replace(b"/", b"")) / "größe.py"
    path.parent.mkdir()
    path.write_text(
        "def größe(tree):\n    return tree['*/ \\n #error'] * 0.625\n", encoding="utf-8"
    )
    kernel, tree = strict(runpy.run_path(str(path))["größe"]), {"*/ \n #error": 8.0}
    assert kernel(tree) == 5


def test_explain():
    def decay(rate, ys):
        return lax.scan(lambda x, y: (rate * x + y,) * 2, 0.0, ys)[1]

    told = jo.kernel(decay).explain(0.5, normal(100))
    assert "each item has a lane" in str(told)
    assert "decay, on 1 item, is one kernel" in str(told)
    assert "_ys[" in told.source
    assert f'#line {decay.__code__.co_firstlineno + 1} "{__file__}"' in told.source
    with np.printoptions(legacy="1.13"):
        assert "1.2345678f" in jo.kernel(lambda x: x * 1.2345678).explain(1.0).source
    norm = jo.kernel("norm(x: T[d]) -> T[d]")(lambda x: x / jnp.linalg.norm(x))
    assert "along an item's rows" in str(norm.explain(normal(64, 4096)))
