"""Generates text with SmolLM2-135M, in plain Flax: under jax.jit, optimize_for, and int8 weights.

It downloads 270 MB, and needs `pip install flax huggingface_hub safetensors "tokenizers<1"`.
"""

import argparse
import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict

import jax_ops as jo

MODEL = "HuggingFaceTB/SmolLM2-135M"

Pair = tuple[jax.Array, jax.Array]
Cache = list[Pair]  # Each layer's keys and values: (batch, positions, key heads, width).
Step = Callable[[jax.Array, Cache, jax.Array], tuple[jax.Array, Cache]]


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e5

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads


def dense(features: int, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=False, name=name)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-second, first], axis=-1) * sin


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Pair, start: jax.Array, rotation: Pair, mask: jax.Array
    ) -> tuple[jax.Array, Pair]:
        heads, key_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        q, k, v = (
            dense(count * self.config.head_width, name)(x).reshape(*x.shape[:2], count, -1)
            for name, count in (("q_proj", heads), ("k_proj", key_heads), ("v_proj", key_heads))
        )
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], rotate(k, *rotation), start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=1)
        k, v = (jnp.repeat(array, heads // key_heads, axis=2) for array in (keys, values))
        mixed = nn.dot_product_attention(rotate(q, *rotation), k, v, mask=mask)
        return dense(x.shape[-1], "o_proj")(mixed.reshape(x.shape)), (keys, values)


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (dense(self.config.intermediate_size, n)(x) for n in ("gate_proj", "up_proj"))
        return dense(x.shape[-1], "down_proj")(nn.silu(gate) * up)


class Layer(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: Pair, start: jax.Array, rotation: Pair, mask: jax.Array
    ) -> tuple[jax.Array, Pair]:
        normed = nn.RMSNorm(self.config.rms_norm_eps, name="input_layernorm")(x)
        mixed, cache = Attention(self.config, name="self_attn")(
            normed, cache, start, rotation, mask
        )
        x += mixed
        normed = nn.RMSNorm(self.config.rms_norm_eps, name="post_attention_layernorm")(x)
        return x + MLP(self.config, name="mlp")(normed), cache


class Llama(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, cache: Cache, start: jax.Array, last: int = 1
    ) -> tuple[jax.Array, Cache]:
        """The logits that follow each of the `last` tokens. The first token stands at `start`."""
        config, positions = self.config, start + jnp.arange(tokens.shape[1])
        rates = config.rope_theta ** -np.linspace(0, 1, config.head_width // 2, endpoint=False)
        angles = positions[:, None, None] * np.tile(rates, 2).astype(np.float32)
        rotation = jnp.cos(angles), jnp.sin(angles)
        mask = jnp.arange(cache[0][0].shape[1]) <= positions[:, None]

        embed = nn.Embed(config.vocab_size, config.hidden_size, name="embed_tokens")
        x, updated = embed(tokens), []
        for i, pair in enumerate(cache):
            x, pair = Layer(config, name=f"layers_{i}")(x, pair, start, rotation, mask)
            updated.append(pair)
        return embed.attend(nn.RMSNorm(config.rms_norm_eps, name="norm")(x[:, -last:])), updated


def empty_cache(config: Config, positions: int, batch: int = 1) -> Cache:
    shape = batch, positions, config.num_key_value_heads, config.head_width
    return [
        (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))
        for _ in range(config.num_hidden_layers)
    ]


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def load(folder: Path) -> tuple[Config, Mapping]:
    """A checkpoint of the transformers library, as Flax's variables in float32."""
    from safetensors.numpy import load_file

    settings = json.loads((folder / "config.json").read_text())
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    flat = {}
    for name, array in load_file(folder / "model.safetensors").items():
        path = name.replace("layers.", "layers_").split(".")[1:-1]
        kind = "embedding" if path == ["embed_tokens"] else "kernel" if array.ndim == 2 else "scale"
        flat["params", *path, kind] = jnp.asarray(
            np.ascontiguousarray(array.T if kind == "kernel" else array, np.float32)
        )
    return config, unflatten_dict(flat)


def compiled_steps(config: Config, variables: Mapping) -> dict[str, Step]:
    """Three ways to run one function, which gives the likeliest next token."""

    def step(variables: Mapping, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple:
        logits, cache = Llama(config).apply(variables, tokens, cache, start)
        return logits.argmax(-1), cache

    def with_weights(tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple:
        return step(variables, tokens, cache, start)

    jitted = jax.jit(step, donate_argnames="cache")
    return {
        "jax.jit": lambda *arguments: jitted(variables, *arguments),
        "float32": jo.optimize_for(with_weights, donate_argnames="cache"),
        "int8": jo.optimize_for(with_weights, donate_argnames="cache", int8=True),
    }


def generate(step: Step, cache: Cache, prompt: Sequence[int], count: int) -> tuple[list, float]:
    """The next tokens, and how many of them came each second after the first."""
    token, cache = step(np.int32([prompt]), cache, np.int32(0))
    tokens, start = [token.block_until_ready()], time.perf_counter()
    for position in range(len(prompt), len(prompt) + count - 1):
        token, cache = step(token, cache, np.int32(position))
        tokens.append(token)
    token.block_until_ready()
    rate = (count - 1) / (time.perf_counter() - start)
    return [token.item() for token in tokens], rate


def compare(
    config: Config, variables: Mapping, prompt: Sequence[int], count: int
) -> dict[str, list[int]]:
    texts = {}
    for name, step in compiled_steps(config, variables).items():
        generate(step, empty_cache(config, len(prompt) + count), prompt, 2)  # Compiles.
        texts[name], rate = generate(step, empty_cache(config, len(prompt) + count), prompt, count)
        print(f"{name:>7}: {rate:.0f} tokens a second", flush=True)
    return texts


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The history of the steam engine begins")
    parser.add_argument("--tokens", type=int, default=100, help="how many to generate")
    parser.add_argument("--model", default=MODEL, help="a SmolLM2 on Hugging Face, or a folder")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 2:
        parser.error("give a prompt that is not empty, and at least 2 tokens")
    folder = download(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = compare(*load(folder), tokenizer.encode(options.prompt).ids, options.tokens)
    for name in ("float32", "int8"):
        print(f"\n{name}: {options.prompt}{tokenizer.decode(texts[name])}")
    if texts["float32"] != texts["jax.jit"]:
        raise SystemExit(f"\njax.jit gave other tokens: {tokenizer.decode(texts['jax.jit'])}")
    print("\nIn float32 the tokens are those of jax.jit.")


if __name__ == "__main__":
    main()
