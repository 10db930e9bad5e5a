import ctypes
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_close, example, lowered, normal

import jax_ops as jo

DOT = "dot(x: T[d], w: T[d]) -> T"
MULTIPLY = "multiply(x: T[d], w: T[d]) -> T[d]"


@pytest.fixture(scope="module")
def capsule(tmp_path_factory):
    built = tmp_path_factory.mktemp("ffi") / "handlers.so"
    source = Path(__file__).with_name("handlers.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-isystem{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, source, "-o", built], check=True)
    library = ctypes.CDLL(built)
    return lambda name: jax.ffi.pycapsule(library[name])


def test_a_handler_sees_one_item(capsule):
    dot = jo.from_ffi(DOT, cpu=capsule("DotFloat"))
    x, w = normal(3, 1, 5), normal(4, 5)
    assert_close(dot(w[0], w[1]), w[0] @ w[1])
    assert_close(dot(x, w), (x * w).sum(-1))
    assert_close(jax.vmap(dot, (1, None))(w.T, w[0]), w @ w[0])
    assert dot(x[:0], w).shape == (0, 4)
    with pytest.raises(ValueError, match="w has d=4, but x has d=5"):
        dot(x, w.T)


def test_a_batched_handler_sees_one_full_leading_axis(capsule):
    multiply = jo.from_ffi(MULTIPLY, cpu={"execute": capsule("MultiplyRows")}, batched=True)
    x, w = normal(3, 1, 5), normal(4, 5)
    assert_close(multiply(x, w), x * w)
    assert_close(multiply(w[0], w[1]), w[0] * w[1])
    assert "while" not in lowered(jax.vmap(multiply, (0, None)), x, w)


def test_a_program_names_a_handler_by_its_code_or_version(capsule):
    def target(name, **options):
        dot = jo.from_ffi(DOT, cpu=capsule(name), **options)
        return re.search(r"jax_ops_ffi_\w+", lowered(dot, normal(3), normal(3)))[0]

    first, other, again = map(target, ["DotFloat", "DotInt", "DotFloat"])
    assert first == again and first.startswith("jax_ops_ffi_dot_from_handlers_so_")
    assert not other.startswith(first)
    assert target("DotInt", version="2") == target("DotFloat", version="2").removesuffix("_again")


def test_handlers_by_dtype(capsule):
    dot = jo.from_ffi(DOT, cpu={np.float32: capsule("DotFloat"), "int32": capsule("DotInt")})
    assert dot(jnp.arange(3), jnp.arange(3)) == 5
    assert dot(jnp.arange(3), jnp.full(3, 0.5)) == 1.5
    with pytest.raises(TypeError, match="no kernel serves T=float16"):
        dot(*jnp.ones((2, 3), jnp.float16))


def test_rules_and_like_results(capsule):
    dot = jo.from_ffi(DOT, cpu=capsule("DotFloat"))
    pull = jo.from_ffi(
        "pull(w: T[d], x: T[d]) -> (dw: like w)", cpu=capsule("MultiplyRows"), batched=True
    )
    dot.def_vjp(lambda inputs, _, dy: (dy[..., None] * inputs[1], dy[..., None] * inputs[0]))
    x, w = normal(2, 3, 5), normal(5)
    assert_close(jax.grad(lambda w: dot(x, w).sum())(w), x.sum((0, 1)))
    assert_close(pull(w, x), (w * x).sum((0, 1)))
    assert_close(jax.vmap(pull, (None, 0))(w, x), (w * x).sum(1))


def test_mut_lists_and_attributes(capsule):
    accumulate = jo.from_ffi(
        "accumulate(total: mut float32, xs: list[float32], *, scale: float = 2.0, shift: int = 0,"
        " list: list[int] = [], text: str = '', ours: int = 0) -> ()",
        cpu=capsule("Accumulate"),
        attr_types={"scale": np.float32, "shift": np.int32, "ours": None},
    )
    total = jnp.array([10.0, 20.0])
    assert_close(accumulate(total, [1.0, total], shift=3, list=[4, 5]), np.array([44, 74]))
    assert_close(accumulate(total, []), np.array([10, 20]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="asked to fail"):
        accumulate(total, [], text="fail").block_until_ready()
    with pytest.raises(ValueError, match="shift is 4294967296, but its kernel takes"):
        accumulate(total, [], shift=2**32)


def rows_on(kind, x):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_item_has_a_key_that_vmap_and_sharding_do_not_change(capsule, kind):
    word = jo.from_ffi("word(x: T, key: Key) -> uint32", cpu=capsule("FirstWord"))
    x, key = normal(8, 3), jax.random.key(0)
    whole = word(x, key)
    assert len(np.unique(whole)) == 24
    assert_close(word(rows_on(kind, x), key), whole, 0)
    assert_close(jax.vmap(word, (0, None))(x, key), np.stack([whole[0]] * 8), 0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_batched_handler_shards_without_a_gather(capsule, kind):
    multiply = jo.from_ffi(MULTIPLY, cpu=capsule("MultiplyRows"), batched=True)
    x, w = normal(8, 3, 5), normal(5)
    assert_close(multiply(rows_on(kind, x), w), x * w)
    assert "all-gather" not in jax.jit(multiply).lower(rows_on(kind, x), w).compile().as_text()


def test_a_handler_with_state(capsule):
    jax.devices()
    described = {"type_id": capsule("OffsetId"), "type_info": capsule("OffsetInfo")}
    jax.ffi.register_ffi_type("offset", described)
    stages = {"instantiate": capsule("MakeOffset"), "execute": capsule("AddOffset")}
    add = jo.from_ffi("add(x: float32, *, by: float) -> float32", cpu=stages)
    assert_close(add(jnp.arange(2.0), by=3), np.array([3, 4]))
    assert "bounds" in jo.testing.opcheck(add, 1.0, by=2).passed


def test_opcheck_guards_a_raw_handler(capsule):
    right = jo.from_ffi(MULTIPLY, cpu=capsule("MultiplyRows"), batched=True, dtypes=["float32"])
    right.def_reference(jnp.multiply)
    assert {"bounds", "reference", "vmap"} <= set(jo.testing.opcheck(right).passed)
    # The handler takes w to be as long as x.
    wrong = jo.from_ffi("dot(x: float32[n], w: float32[m]) -> float32", cpu=capsule("DotFloat"))
    with pytest.raises(jo.testing.OpCheckError, match="reads outside its arrays"):
        jo.testing.opcheck(wrong)


def test_namesakes_keep_their_own_handlers(capsule):
    first = jo.from_ffi(DOT, cpu=capsule("DotFloat"))
    second = jo.from_ffi(DOT, cpu=capsule("DotInt"), dtypes=["int32"])
    assert (first(jnp.ones(3), jnp.ones(3)), second(jnp.arange(3), jnp.arange(3))) == (3, 5)


def test_a_cuda_handler_lowers_for_cuda_only(capsule):
    dot = jo.from_ffi(DOT, cuda=capsule("DotFloat"))
    assert "jax_ops_ffi_dot" in lowered(dot, normal(3), normal(3), platform="cuda")
    with pytest.raises(NotImplementedError, match="no kernel for cpu"):
        dot(normal(3), normal(3))


@pytest.mark.parametrize(
    ("schema", "options", "error", "match"),
    [
        (DOT, {}, TypeError, "needs a handler"),
        (DOT, {"cpu": print}, TypeError, "takes a PyCapsule"),
        (DOT, {"cpu": {}}, TypeError, "takes a PyCapsule"),
        (DOT, {"cpu": 0, "attr_types": {"k": None}}, ValueError, "'k', which is no attribute"),
        ("f(x: T, *, k: float) -> T", {"cpu": 0, "attr_types": {"k": int}}, TypeError, "as int64"),
        ("f(x: T) -> (y: T = 0)", {"cpu": 0}, jo.SchemaError, "y cannot be filled"),
    ],
)
def test_bad_declarations(schema, options, error, match):
    with pytest.raises(error, match=match):
        jo.from_ffi(schema, **options)


@pytest.mark.slow
def test_the_pybind11_example_matches_scipy_and_differentiates():
    pytest.importorskip("pybind11")
    smooth, x = example("existing_handler/adopt").smooth, normal(3, 6)
    matrix = scipy.signal.lfilter([0.1], [1, -0.9], np.eye(6), axis=0)
    assert_close(jax.vmap(smooth)(x), x @ matrix.T)
    assert_close([jax.jacrev(smooth)(x[0]), jax.jacfwd(smooth)(x[0])], [matrix, matrix])
