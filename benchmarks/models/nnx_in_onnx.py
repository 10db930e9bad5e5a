"""BERT and GPT-2 as ONNX graphs, for ONNX Runtime's transformer optimiser.

In an export of the transformers library, that optimiser misses the attention of GPT-2, and BERT's
unless it is the eager kind. So these graphs have its fused Attention already, and it fuses the
rest.
"""

from typing import Any

import numpy as np

from benchmarks.models.bert import Bert
from benchmarks.models.gpt2 import GPT2
from benchmarks.models.in_onnx import FUSED, Builder


def bert(model: Bert, shape: tuple[int, int]) -> Any:
    """From `tokens` and the `lengths` before their padding, to the last hidden state."""
    add = Builder()
    places = model.positions.embedding[: shape[1]] + model.segments.embedding[0]
    x = add("Add", add("Gather", model.tokens.embedding[...], "tokens"), places[None])
    x = add.layer_norm(x, model.norm)
    for block in model.blocks:
        layers = block.query, block.key, block.value
        kernel, bias = zip(*((layer.kernel[...], layer.bias[...]) for layer in layers))
        weights = np.hstack(kernel), np.hstack(bias)
        mixed = add("Attention", x, *weights, "lengths", domain=FUSED, num_heads=block.heads)
        x = add.layer_norm(add("Add", add.dense(mixed, block.out), x), block.attention_norm)
        hidden = add("Gelu", add.dense(x, block.up), domain=FUSED)
        x = add.layer_norm(add("Add", add.dense(hidden, block.down), x), block.mlp_norm)
    inputs = {"tokens": (np.int32, shape), "lengths": (np.int32, shape[:1])}
    return add.model(inputs, {x: (np.float32, [*shape, places.shape[1]])})


def gpt2(model: GPT2, shape: tuple[int, int]) -> Any:
    """From `tokens` to their logits."""
    add, table = Builder(), np.asarray(model.tokens.embedding[...])
    x = add("Add", add("Gather", table, "tokens"), model.positions.embedding[None, : shape[1]])
    for block in model.blocks:
        inputs = add.layer_norm(x, block.attention_norm), block.qkv.kernel[...], block.qkv.bias[...]
        mixed = add("Attention", *inputs, domain=FUSED, num_heads=block.heads, unidirectional=1)
        x = add("Add", add.dense(mixed, block.out), x)
        hidden = add(
            "FastGelu", add.dense(add.layer_norm(x, block.mlp_norm), block.up), domain=FUSED
        )
        x = add("Add", add.dense(hidden, block.down), x)
    logits = add("MatMul", add.layer_norm(x, model.norm), table.T)
    return add.model({"tokens": (np.int32, shape)}, {logits: (np.float32, [*shape, len(table)])})
