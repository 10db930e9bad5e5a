"""Training under optimize_for

One step of the plain-Flax GPT of `examples/train_gpt.py`: the loss, its gradient and an AdamW
update, for 4 layers of width 256 on 2 sequences of 1,024 bytes, in float32. The only change is
`jax.value_and_grad(jo.optimize_for(loss))`. The suite stops unless both give the same gradients.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jax_ops as jo
from benchmarks import harness
from benchmarks.models.comparison import partitioning_row
from examples.train_gpt import GPT, LEARNING_RATE, VOCABULARY, Config

CONFIG = Config()


def trainer(loss: Any, model: GPT, text: jax.Array) -> tuple[Callable[[], Any], float]:
    """A contender that returns Adam's first moments, and the seconds that it took to compile."""
    optimizer = optax.adamw(LEARNING_RATE)

    def step(model: GPT, moments: Any, text: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(model, text)
        updates, moments = optimizer.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, value

    state = jax.jit(lambda model: (model, optimizer.init(model)))(model)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*state, text)
    start = time.perf_counter()
    compiled = lowered.compile()
    seconds = time.perf_counter() - start

    def run() -> Any:
        nonlocal state
        *state, _ = jax.block_until_ready(compiled(*state, text))
        return state[1][0].mu

    return run, seconds


def run() -> Iterator[harness.Row]:
    shape = CONFIG.batch, CONFIG.length + 1
    text = jax.device_put(np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32))
    model, fast = GPT(CONFIG, plain=True, rngs=nnx.Rngs(0)), jo.optimize_for(GPT.loss)
    ours, _ = trainer(fast, model, text)
    plain, compile_seconds = trainer(GPT.loss, model, text)
    for a, b in zip(jax.tree.leaves(ours()), jax.tree.leaves(plain())):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())

    width = CONFIG.width
    per_token = CONFIG.layers * (12 * width + CONFIG.length) * width + width * VOCABULARY
    flops = 6 * CONFIG.batch * CONFIG.length * per_token
    seconds = harness.race({harness.OURS: ours, "jax.jit": plain}, turns=5)
    yield harness.Row("training step", seconds, 1.8, flops=flops)
    yield partitioning_row(fast.explain(model, text).seconds, compile_seconds)
