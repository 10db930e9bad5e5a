"""GPT-2 under optimize_for

The published GPT-2 in plain Flax NNX, in float32, from 1,024 tokens to their logits. The suite
downloads the weights, and stops unless the logits agree with those of the transformers library.
PyTorch is that library's model, with its fused attention, and `torch.compile` is the same with
frozen weights. ONNX Runtime has its fused Attention, and its transformer optimiser fuses the rest.

The arithmetic counts the matrix products, with half of each causal score matrix. The gemm rate is
the best of XLA, PyTorch and `jo.nn.linear` on 1,024 x 768 by 768 x 3,072. Partitioning is all that
happens between tracing and lowering, with the kernels' libraries open. XLA's time is for
the plain model. With so many rows no weight is packed.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.models import in_onnx, nnx_in_onnx
from benchmarks.models.comparison import compare
from benchmarks.models.gpt2 import GPT2

LENGTH = 1024


def run() -> Iterator[harness.Row]:
    import transformers

    source = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    config = source.config
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, LENGTH), dtype=np.int32)
    per_token = (config.n_layer * (12 * config.n_embd + LENGTH) + config.vocab_size) * config.n_embd
    model = GPT2(source)
    graph = partial(nnx_in_onnx.gpt2, model, tokens.shape)
    yield from compare(
        model,
        [tokens],
        lambda tokens: source(tokens, use_cache=False).logits,
        in_onnx.optimised(f"gpt2-{LENGTH}", "gpt2", graph, {"tokens": tokens}),
        target=1.25,
        flops=2 * LENGTH * per_token,
        turns=5,
    )
