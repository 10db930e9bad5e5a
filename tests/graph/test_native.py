"""Back ends written in C++."""

import lzma
import platform
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.backends import groups
from support import EXAMPLES, assert_close, normal

import jax_ops as jo
from jax_ops.graph import BackendError

X, W = normal(2, 3), normal(3, 4)


@pytest.fixture(scope="module", autouse=True)
def library():
    sources = [EXAMPLES / "exp_log_backend.cc", Path(__file__).with_name("backends.cc")]
    return jo.load(sources, cflags=["-O0"])


def f(x):
    a = jnp.exp(x)
    return jnp.log(jnp.exp(a)) + jnp.log(2 + jnp.sin(a))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("exp_log", [("exp", "exp", "log"), ("log",)]), ("exp_log_chains", [("exp", "exp", "log")])],
)
def test_the_example_runs_exp_and_log(name, expected):
    fast, xs = jo.optimize_for(f, name), np.stack([X, -X])
    assert groups(fast, X) == expected
    text = fast.lower(X).as_text()
    assert f"jo_backend_{name}" in text and "exponential" not in text
    both = jax.jit(lambda xs: [(jax.vmap(g)(xs), jax.jacrev(g)(xs[0])) for g in (fast, f)])
    assert_close(*both(xs))


def test_an_option_makes_the_review_reject():
    report = jo.optimize_for(f, "exp_log", reject=True).explain(X)
    assert not report.replaced
    assert {miss.reason for miss in report.missed} == {"the option reject is set"}


def test_a_filter_that_keeps_nothing_is_explained():
    report = jo.optimize_for(f, "exp_log_chains", min_nodes=4).explain(X)
    assert not report.replaced and "filter kept no node" in report.missed[0].reason


def test_a_library_stands_for_its_back_ends(library):
    assert_close(jo.optimize_for(f, library)(X), f(X))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for x86-64")
def test_a_back_end_that_was_built_by_the_first_release_runs(tmp_path):
    """The file holds examples/exp_log_backend.cc, with its back ends renamed, and never changes."""
    stored = Path(__file__).with_name("backend_abi1.xz").read_bytes()
    (tmp_path / "libstored.so").write_bytes(lzma.decompress(stored))
    jo.load(tmp_path / "libstored.so")
    fast = jo.optimize_for(f, "stored_exp_log")
    assert groups(fast, X) == [("exp", "exp", "log"), ("log",)]
    assert_close(fast(X), f(X))


def test_the_review_reads_a_weight_and_the_op_keeps_state():
    w = normal(2, 3, seed=1)
    fast = jo.optimize_for(lambda x: jax.lax.select(x > 0, w, x), "tested_natively", per_run=0.5)
    for run in range(3):
        assert_close(fast(X), np.where(X > 0, w, X) + w[0, 0] + 0.5 * run)


def test_a_pass_rewrites_nodes_and_adds_a_weight():
    fast = jo.optimize_for(lambda x: jax.lax.logistic((x @ W) * 3), "tested_natively")
    assert_close(fast(X), np.maximum(X @ W * 3, 0))
    assert "multiply" not in fast.lower(X).as_text()
    report = jo.optimize_for(lambda x, w: (x @ w) * 3, "tested_natively").explain(X, W)
    assert report.missed[0].reason == "no weight"


@pytest.mark.parametrize(
    ("where", "error", "text"),
    [
        ("supports", BackendError, "the selection of select.*no supports"),
        ("review", BackendError, "select.review.*no review"),
        ("pass", BackendError, "the pass fold_scale.*no pass"),
        ("shape", BackendError, r"float32\[3,4\] in the place of float32\[2,4\]"),
        ("build", jax.errors.JaxRuntimeError, "no build"),
        ("run", jax.errors.JaxRuntimeError, "no run"),
        (3, BackendError, "the option fail must be str"),
    ],
)
def test_a_fault_names_the_back_end(where, error, text):
    def g(x):
        y = (x @ W) * 3
        return jnp.where(y > 0, y, -y)

    with pytest.raises(error, match=f"tested_natively.*{text}"):
        jax.block_until_ready(jo.optimize_for(g, "tested_natively", fail=where)(X))
