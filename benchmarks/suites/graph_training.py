"""Training under optimize_for

One step of [the plain-Flax GPT](gpt.md): the loss, its gradient and an AdamW update, for 4 layers
of width 256 on 2 sequences of 1,024 bytes, in float32. The only change is
`jax.value_and_grad(jo.optimize_for(loss))`. The suite stops unless both give the same gradients.
PyTorch runs both eagerly and under `torch.compile`, and the faster counts.
"""

from collections.abc import Iterator

import jax

import jax_ops as jo
from benchmarks.harness import OURS, Row, race
from benchmarks.models.comparison import partitioning_row
from benchmarks.models.gpt import FLOPS, GPT, LEARNING_RATE, TEXT, in_torch
from benchmarks.models.training import Trainer


def run() -> Iterator[Row]:
    model = GPT(plain=True)
    params, fast = jax.jit(model.init)(jax.random.key(0), TEXT), jo.optimize_for(model.apply)
    ours, plain = (Trainer(loss, params, TEXT, rate=LEARNING_RATE) for loss in (fast, model.apply))
    peers = in_torch(params, ours.check_against(plain))
    seconds = race({OURS: ours, "jax.jit": plain, **peers}, turns=5)
    for label, names, target in (("jax.jit", ["jax.jit"], 1.8), ("PyTorch", peers, 1)):
        figures = {name: seconds[name] for name in (OURS, *names)}
        yield Row(f"training step, against {label}", figures, target, flops=FLOPS)
    yield partitioning_row(fast.explain(params, TEXT).seconds, plain.compile_seconds)
