"""all-MiniLM-L6-v2 under optimize_for

The published encoder in plain Flax NNX, in float32, on 8 sequences of 256 tokens, of which up to
the last 14 are padding. The suite downloads the weights, and stops unless the hidden states agree
with those of the transformers library.

The peers and the other rows are as [for GPT-2](graph_gpt2.md).
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.models import in_onnx, nnx_in_onnx
from benchmarks.models.bert import Bert
from benchmarks.models.comparison import compare

BATCH, LENGTH = 8, 256


def run() -> Iterator[harness.Row]:
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    source = transformers.BertModel.from_pretrained(name, add_pooling_layer=False).eval()
    config = source.config
    tokens = np.random.default_rng(0).integers(1000, 30000, (BATCH, LENGTH), dtype=np.int32)
    is_token = np.arange(LENGTH) < LENGTH - 2 * np.arange(BATCH)[:, None]
    inputs = {"tokens": tokens, "lengths": is_token.sum(1, dtype=np.int32)}
    width = config.hidden_size
    per_layer = (4 * width + 2 * config.intermediate_size + 2 * LENGTH) * width
    model = Bert(source)
    graph = partial(nnx_in_onnx.bert, model, tokens.shape)
    yield from compare(
        model,
        [tokens, is_token],
        lambda tokens, is_token: source(tokens, is_token).last_hidden_state,
        in_onnx.optimised(f"all-MiniLM-L6-v2-{BATCH}x{LENGTH}", "bert", graph, inputs),
        target=1.3,
        flops=2 * tokens.size * config.num_hidden_layers * per_layer,
        turns=7,
    )
