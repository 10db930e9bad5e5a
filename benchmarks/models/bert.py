"""A BERT encoder, such as all-MiniLM-L6-v2, from the transformers library's BertModel."""

from typing import Any

import jax
from flax import nnx

from benchmarks.models import weights


class Block(nnx.Module):
    def __init__(self, source: Any) -> None:
        attention, joined = source.attention.self, source.attention.output
        self.heads = attention.num_attention_heads
        self.query, self.key, self.value, self.out = map(
            weights.linear, (attention.query, attention.key, attention.value, joined.dense)
        )
        self.up, self.down = map(weights.linear, (source.intermediate.dense, source.output.dense))
        self.attention_norm = weights.layer_norm(joined.LayerNorm)
        self.mlp_norm = weights.layer_norm(source.output.LayerNorm)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        q, k, v = (
            layer(x).reshape(*x.shape[:-1], self.heads, -1)
            for layer in (self.query, self.key, self.value)
        )
        attended = nnx.dot_product_attention(q, k, v, mask=mask).reshape(x.shape)
        x = self.attention_norm(x + self.out(attended))
        return self.mlp_norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    def __init__(self, source: Any) -> None:
        tables = source.embeddings
        self.tokens = weights.embed(tables.word_embeddings)
        self.positions = weights.embed(tables.position_embeddings)
        self.segments = weights.embed(tables.token_type_embeddings)
        self.norm = weights.layer_norm(tables.LayerNorm)
        self.blocks = nnx.List(map(Block, source.encoder.layer))

    def __call__(self, tokens: jax.Array, is_token: jax.Array) -> jax.Array:
        """The last hidden state."""
        x = self.tokens(tokens) + self.positions.embedding[: tokens.shape[-1]]
        x = self.norm(x + self.segments.embedding[0])
        for block in self.blocks:
            x = block(x, is_token[:, None, None, :])
        return x
