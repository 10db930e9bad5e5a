"""Exported programs name the built-in ops, so those are stored formats too."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_close, normal, run_python

import jax_ops as jo
from jax_ops._native import builtin

HERE = Path(__file__).parent
X, W, LABELS = normal(2, 32, 128), normal(128, 1152) / 11, np.arange(64).reshape(2, 32) * 17
GRAPH = normal(32, 32) * (normal(32, 32, seed=1) > 1)


def declared():
    return {f"{name} {op.schema}" for name in builtin.NAMES for op in builtin.load_builtin(name)}


def test_the_declared_schemas_are_the_frozen_ones():
    """A new op adds a line to builtin1.txt. No line of a release may change."""
    assert declared() == set((HERE / "builtin1.txt").read_text().splitlines())


# For each library, a function of W that needs it, and the same in plain JAX.
USES = {
    "products": (lambda w: jo.nn.linear(X, w), lambda w: X @ w),
    "rows": (jo.nn.softmax, jax.nn.softmax),
    "sparse": (
        lambda w: jo.sparse.CSR.from_dense(GRAPH, capacity=200) @ w[:32],
        lambda w: GRAPH @ w[:32],
    ),
}


@pytest.mark.parametrize(
    "name", sorted({path.parent.name for path in ROOT.glob("xla_ffi/kernels/*/*.cc")})
)
@pytest.mark.slow
def test_every_library_opens_on_import(name, tmp_path):
    ours, reference = USES[name]
    program = jo.export(jax.jit(ours))(W)
    assert f'library = "{name}"' in program.mlir_module()
    (tmp_path / "program").write_bytes(program.serialize())
    assert_close(run_after_import(tmp_path / "program", [W], tmp_path), reference(W))


def run_after_import(program, args, folder):
    """The results of a stored program, in a process that only imports the package."""
    np.savez(folder / "in.npz", *args)
    code = """
    import sys, jax, jax_ops, numpy as np
    program = jax.export.deserialize(open(sys.argv[1], "rb").read())
    np.savez(sys.argv[3], *jax.tree.leaves(program.call(*np.load(sys.argv[2]).values())))
    """
    run_python(code, program, folder / "in.npz", folder / "out.npz", JAX_PLATFORMS="cpu")
    return list(np.load(folder / "out.npz").values())


def fused(x, w):
    """builtin1.jaxexport holds its value and gradients."""
    h = jo.nn.layer_norm(x, w[:, 0], w[:, 1], eps=1e-6)
    q = jo.nn.linear(h, w[:, :128], w[0, :128], activation="gelu").reshape(2, 32, 2, 64)
    h = jo.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)
    h = jax.vmap(lambda h: jo.sparse.CSR.from_dense(GRAPH, capacity=200) @ h)(h)
    return jo.nn.linear_cross_entropy(h, w, LABELS, reduction="mean")


def plain(x, w):
    h = jax.nn.standardize(x, epsilon=1e-6) * w[:, 0] + w[:, 1]
    q = jax.nn.gelu(h @ w[:, :128] + w[0, :128]).reshape(2, 32, 2, 64)
    h = GRAPH @ jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)
    return -jnp.take_along_axis(jax.nn.log_softmax(h @ w), LABELS[..., None], -1).mean()


def test_a_stored_program_runs_in_a_process_that_only_imports_the_package(tmp_path):
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(X, W)
    assert_close(run_after_import(HERE / "builtin1.jaxexport", [X, W], tmp_path), expected)
