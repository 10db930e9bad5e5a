"""Trains a small GPT on the bytes of a text file, on jax_ops.flax and then on plain Flax.

    python examples/train_gpt.py [FILE] [--steps 40]

Both start from the same weights and see the same batches, so their losses should agree. Each runs
in a process of its own, which keeps their peak memories apart. Without a file, the text is Python's
language reference, which comes with Python.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jax_ops as jo

VOCABULARY = 256
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Config:
    layers: int = 4
    width: int = 256
    heads: int = 4
    length: int = 1024
    batch: int = 2


class Block(nnx.Module):
    def __init__(self, config: Config, plain: bool, dtype: Any, rngs: nnx.Rngs) -> None:
        layers, width = nnx if plain else jo.flax.nnx, config.width
        options = {"dtype": dtype, "rngs": rngs}
        fused = {} if plain else {"activation": "gelu"}
        self.plain, self.heads = plain, config.heads
        self.attention_norm = layers.LayerNorm(width, **options)
        self.query = layers.Linear(width, width, **options)
        self.key = layers.Linear(width, width, use_bias=False, **options)
        self.value = layers.Linear(width, width, **options)
        self.out = layers.Linear(width, width, **options)
        self.mlp_norm = layers.LayerNorm(width, **options)
        self.up = layers.Linear(width, 4 * width, **options, **fused)
        self.down = layers.Linear(4 * width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        attend = nnx.dot_product_attention if self.plain else jo.flax.attention_fn
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).reshape(*x.shape[:-1], self.heads, -1)
            for layer in (self.query, self.key, self.value)
        )
        x += self.out(attend(q, k, v, is_causal=True).reshape(x.shape))
        h = self.up(self.mlp_norm(x))
        return x + self.down(nnx.gelu(h) if self.plain else h)


class GPT(nnx.Module):
    """With `plain` it uses Flax and Optax alone. The parameters are the same either way.

    `dtype` is that of the activations; the parameters are float32.
    """

    def __init__(
        self, config: Config, *, plain: bool = False, dtype: Any = None, rngs: nnx.Rngs
    ) -> None:
        layers = nnx if plain else jo.flax.nnx
        options = {"dtype": dtype, "rngs": rngs}
        self.plain = plain
        self.tokens = nnx.Embed(VOCABULARY, config.width, **options)
        self.positions = nnx.Embed(config.length, config.width, **options)
        self.blocks = nnx.List([Block(config, plain, dtype, rngs) for _ in range(config.layers)])
        self.norm = layers.LayerNorm(config.width, **options)
        self.head = layers.Linear(config.width, VOCABULARY, use_bias=False, **options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits of each next token."""
        x = self.tokens(tokens)
        x += self.positions.embedding[: tokens.shape[-1]].astype(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def loss(self, text: jax.Array) -> jax.Array:
        logits, labels = self(text[:, :-1]), text[:, 1:]
        if self.plain:
            wide = logits.astype(np.float32)
            return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()
        return jo.nn.softmax_cross_entropy(logits, labels).mean()


def trainer(model: GPT) -> tuple[Callable[..., Any], Any]:
    """Returns a jitted `step(state, text) -> (state, loss)`, and its first state."""
    graph, params = nnx.split(model)
    optimizer = optax.adamw(LEARNING_RATE)

    def step(state: Any, text: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: nnx.merge(graph, p).loss(text))(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    return jax.jit(step, donate_argnums=0), (params, optimizer.init(params))


@dataclass
class Run:
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def train(text: bytes, config: Config, steps: int, plain: bool) -> Run:
    step, state = trainer(GPT(config, plain=plain, rngs=nnx.Rngs(0)))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.frombuffer(text, np.uint8), config.length + 1
    )
    rng = np.random.default_rng(0)
    losses, seconds = [], []
    for _ in range(steps):
        batch = windows[rng.integers(len(windows), size=config.batch)].astype(np.int32)
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    # The first step compiles.
    return Run(losses, statistics.median(seconds[1:]), peak_bytes())


def peak_bytes() -> int:
    """Of the GPU, or else of this whole process, JAX and its compiler included."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_new_process(function: Callable[..., Run], *args: Any) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def parse_arguments() -> tuple[bytes, Config, int]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    for field in fields(Config):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    options = parser.parse_args()
    sizes = {field.name: getattr(options, field.name) for field in fields(Config)}
    if min(sizes.values()) < 1 or options.steps < 2 or options.width % options.heads:
        parser.error("sizes must be positive, --steps 2 or more, and --width a multiple of --heads")
    try:
        text = options.file.read_bytes() if options.file else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= options.length:
        parser.error(f"the text has {len(text)} bytes, but needs more than --length")
    return text, Config(**sizes), options.steps


def main() -> None:
    text, config, steps = parse_arguments()
    print(f"Training twice on {len(text):,} bytes: {config}", flush=True)
    ours, plain = (in_new_process(train, text, config, steps, plain) for plain in (False, True))

    def show(label: str, a: float, b: float, digits: int) -> None:
        print(f"{label:18}{a:12.{digits}f}{b:12.{digits}f}")

    print(f"{'':18}{'jax_ops':>12}{'plain Flax':>12}")
    for k in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        show(f"loss at step {k}", ours.losses[k], plain.losses[k], 4)
    show("step time (ms)", 1e3 * ours.step_seconds, 1e3 * plain.step_seconds, 1)
    show("peak memory (MB)", ours.peak_bytes / 1e6, plain.peak_bytes / 1e6, 0)
    gap = max(abs(a - b) for a, b in zip(ours.losses, plain.losses))
    print(f"The losses differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main()
