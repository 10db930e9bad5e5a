"""The GPT of examples/train_gpt.py in Flax Linen, which any JAX can import, and in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jax_ops as jo
from benchmarks import machine

LAYERS, WIDTH, HEADS, LENGTH, BATCH, VOCABULARY = 4, 256, 4, 1024, 2, 256
LEARNING_RATE = 1e-3
# Of the matrix products, with half of each causal score matrix.
FLOPS = 6 * BATCH * LENGTH * WIDTH * (LAYERS * (12 * WIDTH + LENGTH) + VOCABULARY)
TEXT = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32)


class Block(linen.Module):
    plain: bool
    dtype: Any

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = linen if self.plain else jo.flax.linen
        dense, norm = (partial(f, dtype=self.dtype) for f in (layers.Dense, layers.LayerNorm))
        attend = jax.nn.dot_product_attention if self.plain else jo.flax.attention_fn
        h = norm(name="attention_norm")(x)
        q, k, v = (
            dense(WIDTH, use_bias=name != "key", name=name)(h).reshape(BATCH, LENGTH, HEADS, -1)
            for name in ("query", "key", "value")
        )
        x += dense(WIDTH, name="out")(attend(q, k, v, is_causal=True).reshape(x.shape))
        fused = {} if self.plain else {"activation": "gelu"}
        h = dense(4 * WIDTH, name="up", **fused)(norm(name="mlp_norm")(x))
        return x + dense(WIDTH, name="down")(linen.gelu(h) if self.plain else h)


class GPT(linen.Module):
    """Gives the loss. With `plain` it uses Flax and Optax alone, on the same parameters."""

    plain: bool
    dtype: Any = jnp.float32

    @linen.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        layers = linen if self.plain else jo.flax.linen
        x = linen.Embed(VOCABULARY, WIDTH, dtype=self.dtype, name="tokens")(text[:, :-1])
        x += self.param("positions", linen.initializers.normal(), (LENGTH, WIDTH)).astype(x.dtype)
        for k in range(LAYERS):
            x = Block(self.plain, self.dtype, name=f"block{k}")(x)
        x = layers.LayerNorm(dtype=self.dtype, name="norm")(x)
        logits = layers.Dense(VOCABULARY, use_bias=False, dtype=self.dtype, name="head")(x)
        if self.plain:
            wide = logits.astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(wide, text[:, 1:]).mean()
        return jo.nn.softmax_cross_entropy(logits, text[:, 1:]).mean()


def in_torch(params: Any, expected_loss: float) -> dict[str, Callable[[], Any]]:
    """A training step, eager and compiled. Each must start from the loss that JAX has."""
    import torch
    from torch.nn import functional as f

    torch.set_num_threads(machine.cores())
    text = torch.tensor(TEXT, dtype=torch.int64)

    def linear(x: Any, w: Any) -> Any:
        return f.linear(x, w["kernel"].T, w.get("bias"))

    def norm(x: Any, w: Any) -> Any:
        return f.layer_norm(x, x.shape[-1:], w["scale"], w["bias"], 1e-6)

    def block(x: Any, w: Any) -> Any:
        h = norm(x, w["attention_norm"])
        q, k, v = (
            linear(h, w[name]).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        h = f.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(h.transpose(1, 2).flatten(2), w["out"])
        h = f.gelu(linear(norm(x, w["mlp_norm"]), w["up"]), approximate="tanh")
        return x + linear(h, w["down"])

    def head(x: Any, w: Any) -> Any:
        logits = linear(norm(x, w["norm"]), w["head"])
        return f.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    def trainer(block: Callable[..., Any], head: Callable[..., Any]) -> Callable[[], Any]:
        w = jax.tree.map(
            lambda x: torch.tensor(np.asarray(x), requires_grad=True), params["params"]
        )
        optimizer = torch.optim.AdamW(jax.tree.leaves(w), LEARNING_RATE, fused=True)

        def step() -> Any:
            x = f.embedding(text[:, :-1], w["tokens"]["embedding"]) + w["positions"]
            for k in range(LAYERS):
                x = block(x, w[f"block{k}"])
            loss = head(x, w)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        np.testing.assert_allclose(step(), expected_loss, rtol=1e-4)
        return step

    # One compiled block serves all layers, which keeps the compile short.
    compiled = (torch.compile(part, dynamic=False) for part in (block, head))
    return {"PyTorch": trainer(block, head), "torch.compile": trainer(*compiled)}
