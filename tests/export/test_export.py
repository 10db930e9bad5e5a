import copy
import operator
import os
import pickle
import pydoc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import EXAMPLES, assert_close, example, kernels, normal, run_python

import jax_ops as jo

SCALE = """
#include <jax_ops/op.h>
void scale(jo::In<float> x, jo::Out<float> y) { *y = %d * *x; }
JO_LIBRARY(m) { m.op("scale(x: T) -> T").each(scale); }
"""


@pytest.mark.slow
def test_a_trained_model_runs_in_a_process_that_has_loaded_its_libraries(tmp_path):
    digits = example("train_digits")
    model, images = digits.Classifier(digits.rms_norm, digits.swish), normal(7, 64)
    digits.step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), images, np.arange(7))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), jnp.float32)
    (tmp_path / "model").write_bytes(
        jo.export(jax.jit(lambda x: model(x)))(spec).serialize(vjp_order=1)
    )
    np.save(tmp_path / "images.npy", images)
    printed = run_python(
        """
        import pathlib, sys, jax, jax_ops, numpy as np
        folder, examples = map(pathlib.Path, sys.argv[1:])
        call = jax.export.deserialize((folder / "model").read_bytes()).call
        images = np.load(folder / "images.npy")
        jax_ops.load(examples / "rms_norm.cc")
        try:
            call(images)
        except jax.errors.JaxRuntimeError as error:
            print(error)
        jax_ops.load(examples / "swish.cc")
        np.savez(folder / "results", call(images), jax.grad(lambda x: call(x).sum())(images[:3]))
        """,
        tmp_path,
        EXAMPLES,
    )
    assert "the library 'swish' is not loaded" in printed
    expected = model(images), jax.grad(lambda x: model(x).sum())(images[:3])
    assert_close(list(np.load(tmp_path / "results.npz").values()), expected, 1e-4)


def test_named_results_keys_and_vmap_export_with_symbolic_sizes():
    draws, key = kernels("bodies").draws, jax.random.PRNGKey(0)
    function = jax.jit(jax.vmap(lambda x: draws(x, key)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.float32)
    again = jax.export.deserialize(jo.export(function)(spec).serialize()).call(normal(3, 5))
    assert again._fields == ("uniform", "normal", "integer")
    assert_close(again, function(normal(3, 5)), 0)


def test_random_bits_drawn_in_jax_code_export_with_symbolic_sizes():
    draws, key = kernels("bodies").draws, jax.random.PRNGKey(0)
    second = jax.grad(lambda x: jax.grad(lambda x: draws(x, key).normal.sum())(x).sum())
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.float32)
    ones = np.ones((3, 5), np.float32)
    assert_close(jo.export(jax.jit(second))(spec).call(ones), 2 * draws(ones, key).normal, 1e-4)


def test_a_symbolic_core_dimension_works_or_is_refused_by_name():
    items = kernels("items")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, n"), jnp.float32)
    assert_close(jo.export(jax.jit(items.total))(spec).call(normal(1, 5)), normal(1, 5).sum(1))
    with pytest.raises(ValueError, match="reverse: its kernel needs a size that is symbolic"):
        jo.export(jax.jit(items.reverse))(spec)
    with pytest.raises(ValueError, match=r"running: its C\+\+ shape function needs concrete"):
        jo.export(jax.jit(items.running))([spec])


def test_a_sharded_call_with_symbolic_sizes_stays_whole():
    mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    rows = jax.NamedSharding(mesh, jax.P("x"))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, b, 3"), jnp.float32, sharding=rows)
    call = jo.export(jax.jit(kernels("items").total))(spec).call
    assert_close(call(jax.device_put(normal(4, 5, 3), rows)), normal(4, 5, 3).sum(-1))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_program_exports(kind):
    affine, mesh = (
        kernels("items").affine,
        jax.make_mesh((8,), "x", (kind,), devices=jax.devices("cpu")),
    )
    with jax.set_mesh(mesh):
        x, w = jax.device_put(normal(8, 3), jax.P("x")), jax.device_put(normal(3), jax.P())
        stored = jo.export(jax.jit(jax.grad(lambda w, x: affine(x, w).sum())))(w, x).serialize()
        assert_close(jax.jit(jax.export.deserialize(stored).call)(w, x), normal(8, 3).sum(0))


@pytest.mark.slow
def test_the_persistent_cache_hits_across_processes_and_never_runs_old_code(tmp_path):
    def run(factor):
        (tmp_path / "scale.cc").write_text(SCALE % factor)
        code = """
            import sys, jax, jax_ops, numpy as np
            jax.config.update("jax_num_cpu_devices", 2)
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,))
            x = jax.device_put(np.ones(4, np.float32), jax.NamedSharding(mesh, jax.P("x")))
            y = np.asarray(jax.jit(jax_ops.load(sys.argv[1]).scale)(x))
            print(int(y[3]), "/jax/compilation_cache/cache_hits" in events)
        """
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return run_python(code, tmp_path / "scale.cc", **settings).strip()

    assert [run(2), run(2), run(3)] == ["2 False", "2 True", "3 False"]


@pytest.mark.slow
def test_two_processes_on_a_cold_cache_train_as_one_does(tmp_path):
    settings = {**os.environ, "JAX_OPS_CACHE_DIR": str(tmp_path), "JAX_OPS_CUDA": "0"}
    command = [sys.executable, EXAMPLES / "train_distributed.py"]
    printed = subprocess.run(
        command, env=settings, check=True, capture_output=True, text=True
    ).stdout
    two, one = (float(part.split(":")[1]) for part in printed.split(","))
    assert two == pytest.approx(one, abs=1e-5)
    assert one < 0.1
    assert len(list(tmp_path.rglob("*.so"))) == 1


@pytest.mark.slow
def test_an_op_pickles_with_its_rules_into_another_process(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    product, kepler = kernels("bodies").product, jo.load("kepler.cc").kepler
    product.def_reference(operator.mul)
    (tmp_path / "ops").write_bytes(pickle.dumps((product, kepler, kepler(0.0, 0.0))))
    monkeypatch.chdir(tmp_path)
    code = """
        import pickle, jax
        product, kepler, result = pickle.load(open("ops", "rb"))
        print(jax.grad(product)(2.0, 3.0), kepler(0.0, 0.0).cos, result.cos)
    """
    assert run_python(code).split() == ["3.0", "1.0", "1.0"]


def test_every_kind_of_op_pickles():
    for op in (
        jo.load_inline(SCALE % 2).scale,
        jo.elementwise("twice(x: T) -> T", "return x + x;", dtypes=["float32"]),
        jo.op("twice(x: T) -> T")(twice),
    ):
        assert pickle.loads(pickle.dumps(op))(4.0) == 8
        assert copy.deepcopy(op) is op
    decorated = example("python_bessel")
    for op in (value for value in vars(decorated).values() if isinstance(value, jo.Op)):
        assert pickle.loads(pickle.dumps(op)) is op


def twice(x):
    return 2 * x


def test_help_shows_the_signature():
    assert "swish(x: T, *, beta: float = 1.0) -> T" in pydoc.plain(
        pydoc.render_doc(jo.load(EXAMPLES / "swish.cc").swish)
    )


@pytest.mark.slow
def test_a_program_refuses_a_build_that_takes_another_call(tmp_path):
    source = tmp_path / "changed.cc"
    source.write_text(SCALE % 2)
    (tmp_path / "program").write_bytes(jo.export(jax.jit(jo.load(source).scale))(1.0).serialize())
    edited = (SCALE % 2).replace("> y)", "> y, jo::Scratch<float>)")
    source.write_text(edited.replace("(scale)", '(scale).scratch("4")'))
    code = """
        import sys, jax, jax_ops
        jax_ops.load(sys.argv[1])
        try:
            jax.export.deserialize(open(sys.argv[2], "rb").read()).call(1.0)
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "the library 'changed' is not loaded, or" in run_python(
        code, source, tmp_path / "program"
    )
