"""GPT-2, from the transformers library's GPT2LMHeadModel."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.models import weights


class Block(nnx.Module):
    def __init__(self, source: Any) -> None:
        self.heads = source.attn.num_heads
        self.attention_norm, self.mlp_norm = map(weights.layer_norm, (source.ln_1, source.ln_2))
        self.qkv, self.out, self.up, self.down = (
            weights.linear(layer, transposed=False)
            for layer in (
                source.attn.c_attn,
                source.attn.c_proj,
                source.mlp.c_fc,
                source.mlp.c_proj,
            )
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:-1], self.heads, -1) for part in parts)
        x += self.out(nnx.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT2(nnx.Module):
    def __init__(self, source: Any) -> None:
        body = source.transformer
        self.tokens, self.positions = weights.embed(body.wte), weights.embed(body.wpe)
        self.blocks = nnx.List(map(Block, body.h))
        self.norm = weights.layer_norm(body.ln_f)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits of each next token."""
        x = self.tokens(tokens) + self.positions.embedding[: tokens.shape[-1]]
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))
