"""Each axis of each operand on an explicit mesh axis: what works in plain JAX works here."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support import assert_close, normal

from jax_ops import nn


def rms_norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def layer_norm(x, scale, bias):
    return rms_norm(x - x.mean(-1, keepdims=True), scale) + bias


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * (labels[..., None] == np.arange(logits.shape[-1]))).sum(
        -1
    )


def fused_loss(classes, reduction):
    def plain(x, w, labels, where):
        losses = jnp.where(where, cross_entropy(x @ w, labels), 0)
        return losses.sum() / where.sum() if reduction else losses

    ours = lambda *xs, f=nn.linear_cross_entropy: f(*xs[:3], where=xs[3], reduction=reduction)
    return ours, plain, dict(x="ik", w="kn", labels="i", where="i"), dict(i=8, k=32, n=classes)


def dense(k, n):
    plain = lambda x, w, b: jax.nn.silu(x @ w + b)
    return (
        partial(nn.linear, activation="silu"),
        plain,
        dict(x="ik", w="kn", b="n"),
        dict(i=8, k=k, n=n),
    )


def attention(t, s):
    functions = (
        lambda *xs, f=f: f(*xs[:5], key_value_seq_lengths=xs[5], is_causal=True)
        for f in (nn.dot_product_attention, jax.nn.dot_product_attention)
    )
    axes = dict(q="bthd", k="bshd", v="bshd", bias="bhts", where="bhts", labels="b")
    return *functions, axes, dict(b=2, t=t, s=s, h=2, d=8)


def masked(f):
    return lambda x, where: jnp.where(where, f(x, where=where), 0)


ROWS = dict(i=8, k=64)
# Ours, the plain form, the operands with a letter for each axis, and the sizes.
CASES = {
    "rms_norm": (nn.rms_norm, rms_norm, dict(x="ik", scale="k"), ROWS),
    "layer_norm": (nn.layer_norm, layer_norm, dict(x="ik", scale="k", bias="k"), ROWS),
    "softmax": (masked(nn.softmax), masked(jax.nn.softmax), dict(x="ik", where="ik"), ROWS),
    "log_softmax": (
        masked(nn.log_softmax),
        masked(jax.nn.log_softmax),
        dict(x="ik", where="k"),
        ROWS,
    ),
    "gelu": (nn.gelu, jax.nn.gelu, dict(x="ik"), ROWS),
    "cross entropy": (nn.softmax_cross_entropy, cross_entropy, dict(x="ik", labels="i"), ROWS),
    "tiny cross entropy": (
        nn.softmax_cross_entropy,
        cross_entropy,
        dict(x="ik", labels="i"),
        dict(i=2, k=8),
    ),
    "linear": dense(256, 320),
    "small linear": dense(8, 8),
    "losses": fused_loss(1100, None),
    "mean loss": fused_loss(1100, "mean"),
    "few classes": fused_loss(40, "mean"),
    "attention": attention(8, 8),
    "few queries": attention(2, 16),
    "tiny attention": attention(2, 4),
}


def operand(name, shape):
    x = normal(*shape, seed=ord(name[0]))
    return {"where": x > -1, "labels": np.int32(abs(x) * 9) % 4 + 1}.get(name, x / 3)


def placements(axes):
    """An axis is split in every operand that has it, in one alone, and in all but that one."""
    for letter, name in product(sorted(set("".join(axes.values()))), [None, *axes]):
        for alone in (True, False):
            yield tuple(
                tuple("x" if a == letter and (other == name) == alone else None for a in own)
                for other, own in axes.items()
            )


def step(function, *arrays):
    def loss(*arrays):
        y = function(*arrays)
        return jnp.sin(y).sum(), y

    floats = [k for k, x in enumerate(arrays) if x.dtype == np.float32]
    return function(*arrays), jax.grad(loss, floats, has_aux=True)(*arrays)


def check(name, keep):
    ours, plain, axes, sizes = CASES[name]
    arrays = tuple(operand(name, [sizes[a] for a in own]) for name, own in axes.items())
    expected = jax.jit(partial(step, plain))(*arrays)
    checked = 0
    for specs in filter(keep, dict.fromkeys(placements(axes))):
        with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
            placed = jax.device_put(arrays, tuple(jax.P(*spec) for spec in specs))
            try:
                types = jax.jit(partial(step, plain)).trace(*placed).out_info
            except Exception:
                continue
            found = jax.jit(partial(step, ours))(*placed)
        assert_close(found, expected, 1e-4)
        # A scan needs this of its carry.
        if any(specs[0]) and types[0].sharding.spec == jax.P(*specs[0]):
            assert jax.typeof(found[0]).sharding.spec == types[0].sharding.spec
        checked += 1
    assert checked


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_placement(name):
    check(name, lambda specs: True)


@pytest.mark.parametrize("name", ["mean loss", "linear", "layer_norm"])
def test_features_of_the_input(name):
    check(name, lambda specs: specs[0][-1] and not any(map(any, specs[1:])))
