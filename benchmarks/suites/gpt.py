"""A GPT's training step

One step of the model of `examples/train_gpt.py`, in Flax Linen: the loss, its gradient and an AdamW
update, for 4 layers of width 256 with 4 heads, on 2 sequences of 1,024 bytes.

Plain Flax is the same model on Flax's own layers, jitted, with its state donated. PyTorch has as
many threads, and its fused attention, layer norm, cross entropy and AdamW. It runs both eagerly and
under `torch.compile`, and the faster counts. It is left out on a GPU, and in bfloat16, where its
products take many times as long on a CPU without instructions for them. The arithmetic counts the
matrix products, with half of each causal score matrix.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks import machine
from benchmarks.harness import OURS, Row, race
from benchmarks.models.gpt import FLOPS, GPT, LEARNING_RATE, TEXT, in_torch
from benchmarks.models.training import Trainer


def run() -> Iterator[Row]:
    params = jax.jit(GPT(plain=True).init)(jax.random.key(0), TEXT)
    for dtype in map(jnp.dtype, ("float32", "bfloat16")):
        trainers = {
            name: Trainer(GPT(plain, dtype).apply, params, TEXT, rate=LEARNING_RATE)
            for name, plain in ((OURS, False), ("plain Flax", True))
        }
        peers = {}
        if not machine.on_gpu() and dtype == jnp.float32:
            peers = in_torch(params, trainers[OURS].check_against(trainers["plain Flax"]))
        seconds = race({**trainers, **peers}, turns=9)
        figures, target = (
            {name: seconds[name] for name in trainers},
            None if machine.on_gpu() else 2,
        )
        yield Row(f"step, {dtype}, against plain Flax", figures, target, flops=FLOPS)
        if peers:
            figures = {name: seconds[name] for name in (OURS, *peers)}
            yield Row(f"step, {dtype}, against PyTorch", figures, 1.3, flops=FLOPS)
        temporary = {
            name: trainer.compiled.memory_analysis().temp_size_in_bytes
            for name, trainer in trainers.items()
        }
        yield Row(f"XLA's temporary memory, {dtype}", temporary, unit="bytes")
