"""A GPT's training step

One step of `examples/train_gpt.py`: the loss, its gradient and an AdamW update, for 4 layers of
width 256 with 4 heads, on 2 sequences of 1,024 bytes.

Plain Flax is the same model on Flax's own layers, jitted, with its state donated. PyTorch runs
eagerly on as many threads, with its fused attention, layer norm, cross entropy and AdamW. It is
left out on a GPU, and in bfloat16, where its products take many times as long (see
[dense layers](linear.md)). The arithmetic counts the matrix products, with half of each causal
score matrix.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import harness, machine
from examples.train_gpt import GPT, LEARNING_RATE, VOCABULARY, Config, trainer

CONFIG = Config()
TARGETS = {"plain Flax": 2, "PyTorch": 1.3}


def in_jax(text: np.ndarray, plain: bool, dtype: Any) -> tuple[Callable[[], Any], int]:
    """A contender, and XLA's temporary memory for it."""
    step, state = trainer(GPT(CONFIG, plain=plain, dtype=dtype, rngs=nnx.Rngs(0)))
    compiled, tokens = step.lower(state, text).compile(), jax.device_put(text)

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(compiled(state, tokens))

    return run, compiled.memory_analysis().temp_size_in_bytes


def in_torch(text: np.ndarray) -> Callable[[], Any]:
    import torch
    from torch.nn import functional as f

    torch.set_num_threads(machine.cores())
    state = nnx.to_flat_state(nnx.state(GPT(CONFIG, plain=True, rngs=nnx.Rngs(0))))
    params = {path: torch.tensor(np.asarray(w[...]), requires_grad=True) for path, w in state}
    optimizer = torch.optim.AdamW(params.values(), LEARNING_RATE, fused=True)
    tokens = torch.tensor(text, dtype=torch.int64)

    def weight(*path: Any) -> Any:
        return params.get(path)

    def linear(x: Any, *path: Any) -> Any:
        return f.linear(x, weight(*path, "kernel").T, weight(*path, "bias"))

    def norm(x: Any, *path: Any) -> Any:
        return f.layer_norm(x, x.shape[-1:], weight(*path, "scale"), weight(*path, "bias"), 1e-6)

    def run() -> None:
        x = f.embedding(tokens[:, :-1], weight("tokens", "embedding"))
        x = x + weight("positions", "embedding")
        for at in (("blocks", k) for k in range(CONFIG.layers)):
            h = norm(x, *at, "attention_norm")
            q, k, v = (
                linear(h, *at, name).unflatten(-1, (CONFIG.heads, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            h = f.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(h.transpose(1, 2).flatten(2), *at, "out")
            h = f.gelu(linear(norm(x, *at, "mlp_norm"), *at, "up"), approximate="tanh")
            x = x + linear(h, *at, "down")
        logits = linear(norm(x, "norm"), "head")
        optimizer.zero_grad()
        f.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    return run


def flops() -> float:
    width = CONFIG.width
    per_token = CONFIG.layers * (12 * width + CONFIG.length) * width + width * VOCABULARY
    return 6 * CONFIG.batch * CONFIG.length * per_token


def run() -> Iterator[harness.Row]:
    shape = CONFIG.batch, CONFIG.length + 1
    text = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)
    for dtype in map(jnp.dtype, ("float32", "bfloat16")):
        contenders, temporary = {}, {}
        for name, plain in ((harness.OURS, False), ("plain Flax", True)):
            contenders[name], temporary[name] = in_jax(text, plain, dtype)
        if not machine.on_gpu() and dtype == jnp.float32:
            contenders["PyTorch"] = in_torch(text)
        seconds = harness.race(contenders, turns=9)
        for peer in list(contenders)[1:]:
            figures = {name: seconds[name] for name in (harness.OURS, peer)}
            target = None if machine.on_gpu() else TARGETS[peer]
            yield harness.Row(f"step, {dtype}, against {peer}", figures, target, flops=flops())
        yield harness.Row(f"XLA's temporary memory, {dtype}", temporary, unit="bytes")
