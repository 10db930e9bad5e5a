"""Attention on a GPU that has cuDNN. Programs are lowered for one, or run with a stand-in."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from support import assert_close, lowered, needs_gpu, normal

from jax_ops.nn import _attention, _cudnn, dot_product_attention

Q, K, V = (
    normal(4, 24, heads, 16, seed=seed, dtype=jnp.bfloat16) for seed, heads in enumerate((4, 2, 2))
)
MANY = jnp.stack([Q, -Q, Q / 2])
causal = partial(dot_product_attention, is_causal=True)


@pytest.fixture
def flash_gpu(monkeypatch):
    binding = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(_attention, "_has_flash_gpu", lambda: True)
    monkeypatch.setattr(binding, "check_cudnn_version", lambda: 91100)
    # Tracing remembers whether there was such a GPU.
    _attention._attend.clear_cache()
    yield binding
    _attention._attend.clear_cache()


def step(function):
    return jax.value_and_grad(lambda *xs: jnp.float32(function(*xs)).var(), (0, 1, 2))


TRANSFORMS = {
    "grad": lambda f, q, k, v: step(f)(q, k, v),
    "vmap over axis 1": lambda f, q, k, v: jax.vmap(f, (1, None, None))(MANY.swapaxes(0, 1), k, v),
    "vmap of grad": lambda f, q, k, v: jax.vmap(step(f), (0, None, None))(MANY, k, v),
    "grad of vmap": lambda f, q, k, v: step(jax.vmap(f, (0, None, None)))(MANY, k, v),
    "jacrev": lambda f, q, k, v: jax.vmap(jax.vjp(f, q, k, v)[1])(MANY),
    "jvp": lambda f, *qkv: jax.jvp(f, qkv, qkv),
    "second order": lambda f, *qkv: jax.jvp(step(f), qkv, qkv),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_keep_cudnn(flash_gpu, name):
    text = lowered(partial(TRANSFORMS[name], causal), Q, K, V, platform="cuda")
    assert "__cudnn" in text
    assert ("dot_general" in text) == (name in ("jvp", "second order"))


@pytest.mark.parametrize("name", ["vmap of grad", "grad of vmap", "jacrev"])
def test_values_with_xla_standing_in_for_cudnn(monkeypatch, name):
    plain = jax.nn.dot_product_attention
    stand_in = lambda *xs, implementation, **options: plain(*xs, **options)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    op = _cudnn._ops.__wrapped__()
    for declared in op:
        kernels = declared._definition.kernels
        kernels |= {("cpu", dtypes): kernel for (_, dtypes), kernel in kernels.items()}

    def ours(q, k, v):
        out, _ = op[0](q.reshape(4, 24, 2, 2, 16), k, v, scale=0.25, before=5, after=0)
        return out.reshape(q.shape)

    theirs = partial(plain, is_causal=True, local_window_size=5)
    run = jax.jit(TRANSFORMS[name], static_argnums=0)
    for y, due in zip(*(jax.tree.leaves(run(f, Q, K, V)) for f in (ours, theirs)), strict=True):
        assert_close(y / abs(due).max(), due / abs(due).max(), 0.03)


@pytest.mark.parametrize(
    "kind, specs, has_cudnn",
    [
        (AxisType.Explicit, [jax.P("x")] * 3, True),
        (AxisType.Explicit, [jax.P(None, None, "x")] * 3, True),
        (AxisType.Explicit, [jax.P(None, "x"), jax.P(), jax.P()], True),
        (AxisType.Auto, [jax.P("x")] * 3, True),
        (AxisType.Auto, [jax.P(None, "x")] * 3, True),
        ("shard_map", [jax.P("x")] * 3, True),
        ("in_shardings", [jax.P(None, "x")] * 3, False),
    ],
)
def test_cudnn_never_meets_the_partitioner(flash_gpu, kind, specs, has_cudnn):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto if isinstance(kind, str) else kind,))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    if kind == "in_shardings":
        traced = jax.jit(step(causal), in_shardings=shardings).trace(Q, K, V)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    else:
        f = (
            jax.shard_map(causal, out_specs=specs[0], in_specs=specs[0])
            if kind == "shard_map"
            else causal
        )
        with jax.set_mesh(mesh):
            text = lowered(step(f), *jax.device_put((Q, K, V), shardings), platform="cuda")
    assert "CustomSPMDPartitioning" not in text
    assert ("__cudnn" in text, "dot_general" in text) == (has_cudnn, not has_cudnn)


def test_an_exported_program_has_no_cudnn(flash_gpu):
    exported = jax.export.export(jax.jit(step(causal)), platforms=["cuda"])(Q, K, V)
    assert "dot_general" in exported.mlir_module()


def test_xla_runs_where_cudnn_cannot(flash_gpu, monkeypatch):
    one = Q[:, :1], K[:, :1], V[:, :1]
    assert "__cudnn" not in lowered(step(causal), *one, platform="cuda")

    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(flash_gpu, "check_cudnn_version", missing)
    assert "__cudnn" not in lowered(step(causal), Q[:3], K[:3], V[:3], platform="cuda")


def test_a_cpu_beside_the_gpu_keeps_its_kernel(flash_gpu):
    assert "attention_grad" in lowered(step(causal), Q, K, V)


@needs_gpu
@pytest.mark.parametrize("name", TRANSFORMS)
def test_on_a_gpu(name):
    run = jax.jit(TRANSFORMS[name], static_argnums=0)
    ours = run(causal, *jax.device_put((Q, K, V), jax.devices("cuda")[0]))
    theirs = run(partial(jax.nn.dot_product_attention, is_causal=True), Q, K, V)
    for y, due in zip(*map(jax.tree.leaves, jax.device_get((ours, theirs))), strict=True):
        assert_close(y / abs(due).max(), due / abs(due).max(), 0.05)
