"""Kernels of every kind, to run on another platform against answers that plain JAX gave here.

    python cases.py                    lowers the shipped kernels, for `jax-ops build` to gather
    python cases.py save FILE          writes the answers
    python cases.py check FILE LIB...  compares with them. A LIB is a build of the gathered kernels

The sizes are no multiples of a vector's, so every loop has a tail.
"""

import os
import pickle
import platform
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo

EXAMPLES = Path(__file__).parents[2] / "examples"
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 2e-3, "bfloat16": 2e-2}

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("error")  # A kernel that falls back to plain JAX warns.


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def strict(f):
    return jo.kernel(f, strict=True)


def with_gradient(f):
    def both(*args):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(y)

    return both


def kalman(F, ys):
    def step(state, y):
        m, P = state
        error, variance = y - m[0], P[0, 0] + 1
        m, P = m + P[0] * error / variance, P - jnp.outer(P[0], P[0]) / variance
        return (F @ m, F @ P @ F.T + jnp.eye(2)), jnp.log(variance) + error**2 / variance

    return jax.lax.scan(step, (jnp.zeros(2), jnp.eye(2)), ys)[1].sum()


def collatz(n, table):
    """Lanes that part ways, integers and a gather."""

    def step(state):
        n, total = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), total + table[n % len(table)]

    return jax.lax.while_loop(lambda state: state[0] > 1, step, (n, table[0]))[1]


def row(x, half, key):
    noise = jax.random.uniform(key, x.shape, x.dtype)
    y = jax.nn.softmax(jnp.tanh(x) + jnp.sin(half.astype(x.dtype))) * noise
    return y, y.argmax(), x.astype(half.dtype), (x * 20).astype(jnp.int8) >> 1


def extremes(a, b):
    """A quotient shows the sign of a zero."""
    return 1 / jnp.maximum(a, b), 1 / jnp.minimum(a, b)


def recurrent(w, h):
    return jax.lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), h, length=3)[0]


def shipped(compiled):
    """Generated kernels that come from another machine: a function and its arguments."""
    keys = np.arange(6, dtype=np.uint32).reshape(3, 2)
    filters = with_gradient(jax.vmap(compiled(kalman), (None, 0)))
    edges = np.float32([0.0, -0.0, 1, -2, np.inf, np.nan])
    return {
        "extremes": (jax.vmap(compiled(extremes)), edges.repeat(6), np.tile(edges, 6)),
        "recurrent": (jax.vmap(compiled(recurrent), (None, 0)), normal(24, 24) / 4, normal(67, 24)),
        "product": (jax.vmap(compiled(jnp.matmul)), normal(2, 43, 50), normal(2, 50, 47)),
        "kalman": (filters, np.eye(2) / 2, normal(13, 20, dtype="float64")),
        "collatz": (jax.vmap(compiled(collatz), (0, None)), np.arange(1, 38), normal(11)),
        "row": (
            jax.vmap(compiled(row)),
            normal(3, 301),
            normal(3, 301, dtype="float16", seed=1),
            keys,
        ),
    }


def rms_norm(x, scale):
    return x * scale * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def dense(x, w, b):
    return jax.nn.gelu(x @ w + b)


def cross_entropy(x, w):
    return -jax.nn.log_softmax(x @ w)[:, 3]


def others():
    """What is built in, or compiles where it runs: our function, its reference and arguments."""
    x, w, b, scale = normal(37, 131), normal(131, 110) / 9, normal(110), normal(131)
    qkv = [normal(1, 45, 2, 20, seed=k) for k in range(3)]
    a = normal(29, 131) * (normal(29, 131, seed=1) > 1)
    rows, columns = a.nonzero()
    indptr = np.searchsorted(rows, np.arange(len(a) + 1))
    rounded = np.round(w * 127 / abs(w).max(0)) * abs(w).max(0) / 127
    filters = jax.vmap(kalman, (None, 0))
    differentiable = {
        "rms_norm": (jo.nn.rms_norm, rms_norm, x, scale),
        "layer_norm": (jo.nn.layer_norm, lambda x: jax.nn.standardize(x, epsilon=1e-6), x),
        "softmax": (jo.nn.softmax, jax.nn.softmax, x.astype("float64")),
        "gelu": (jo.nn.gelu, jax.nn.gelu, x),
        "linear": (lambda *args: jo.nn.linear(*args, activation="gelu"), dense, x, w, b),
        "linear_cross_entropy": (
            lambda x, w: jo.nn.linear_cross_entropy(x, w, np.full(len(x), 3)),
            cross_entropy,
            x[:5],
            normal(131, 1030) / 9,
        ),
        "attention": (
            lambda *qkv: jo.nn.dot_product_attention(*qkv, is_causal=True),
            lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True),
            *qkv,
        ),
        "csr": (
            lambda data, w: jo.sparse.CSR(data, columns, indptr, a.shape) @ w,
            lambda data, w: jnp.zeros_like(a).at[rows, columns].set(data) @ w,
            a[rows, columns],
            w,
        ),
        "jo.kernel": (jo.kernel(rms_norm), rms_norm, x, scale),
        "jo.load": (lambda x: jo.load(EXAMPLES / "swish.cc").swish(x), jax.nn.silu, x),
    }
    return {
        name: (with_gradient(ours), with_gradient(plain), *args)
        for name, (ours, plain, *args) in differentiable.items()
    } | {
        "jo.optimize_for": (jo.optimize_for(filters), filters, np.eye(2) / 2, normal(67, 200)),
        "bfloat16": (jo.nn.linear, jnp.matmul, x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)),
        "float16": (jo.nn.gelu, jax.nn.gelu, x.astype("float16")),
        "int8": (
            lambda x, w: jo.nn.linear(x, jo.nn.Int8Weight.quantize(w)),
            jnp.matmul,
            x,
            rounded,
        ),
    }


def save(path):
    cases = shipped(lambda f: f)
    cases |= {name: (plain, *args) for name, (_, plain, *args) in others().items()}
    answers = {name: jax.device_get(jax.jit(f)(*args)) for name, (f, *args) in cases.items()}
    Path(path).write_bytes(pickle.dumps(answers))


def check(path, libraries):
    answers = pickle.loads(Path(path).read_bytes())
    for library in libraries:
        jo.load(library)
        jax.clear_caches()
        with mock.patch.dict(os.environ, CXX="absent"):  # Or a kernel might be built again here.
            for name, (f, *args) in shipped(strict).items():
                compare(f"{name}, of {Path(library).name}", f, args, answers[name])
    for name, (f, _, *args) in others().items():
        compare(name, f, args, answers[name])


def compare(name, f, args, answers):
    lowered = jax.jit(f).lower(*args)
    assert "custom_call @jax_ops" in lowered.as_text(), f"{name} is left to XLA"
    results = jax.tree.leaves(lowered.compile()(*args))
    for result, answer in zip(results, jax.tree.leaves(answers), strict=True):
        tolerance = TOLERANCES.get(answer.dtype.name, 0)
        result, answer = np.asarray(result, float), np.asarray(answer, float)
        np.testing.assert_allclose(result, answer, tolerance, tolerance, err_msg=name)
    print(f"ok on {platform.machine()}: {name}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            for f, *args in shipped(strict).values():
                jax.jit(f).lower(*args)
        case ["save", path]:
            save(path)
        case ["check", path, *libraries]:
            check(path, libraries)
        case _:
            sys.exit(__doc__)
