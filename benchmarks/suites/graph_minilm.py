"""all-MiniLM-L6-v2 under optimize_for

The published encoder in plain Flax NNX, in float32, on 8 sequences of 256 tokens, of which up to
the last 14 are padding. The suite downloads the weights, and stops unless the hidden states agree
with those of the transformers library. PyTorch is that library's model, with its fused attention.

The other rows are as [for GPT-2](graph_gpt2.md).
"""

from collections.abc import Iterator

import numpy as np

from benchmarks import harness
from benchmarks.models.bert import Bert
from benchmarks.models.comparison import compare

BATCH, LENGTH = 8, 256


def run() -> Iterator[harness.Row]:
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    source = transformers.BertModel.from_pretrained(name, add_pooling_layer=False).eval()
    config = source.config
    tokens = np.random.default_rng(0).integers(1000, 30000, (BATCH, LENGTH), dtype=np.int32)
    is_token = np.arange(LENGTH) < LENGTH - 2 * np.arange(BATCH)[:, None]
    width = config.hidden_size
    per_layer = (4 * width + 2 * config.intermediate_size + 2 * LENGTH) * width
    yield from compare(
        Bert(source),
        [tokens, is_token],
        lambda: source(torch.tensor(tokens), torch.tensor(is_token)).last_hidden_state,
        target=1.3,
        flops=2 * tokens.size * config.num_hidden_layers * per_layer,
        turns=7,
    )
