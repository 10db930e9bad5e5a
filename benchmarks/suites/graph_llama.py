"""SmolLM2-135M under optimize_for

The published model in plain Flax linen, from [generate_text.py](../../examples/generate_text.py).
Prefill takes 500 tokens into a cache of 512 positions, and gives the last one's logits. A decode
step takes one more token, and is awaited before the next starts. The suite downloads the weights,
and stops unless the float32 logits of both agree with those of the transformers library.

ONNX Runtime has the model in its fused operators, with its cache updated in place. Its int8 models
are from `quantize_dynamic` and from `MatMulNBits` with blocks of 64; unlike ours, both also round
the activations. `torch.compile` has the model of transformers, with frozen weights and no cache.
A step's bytes are its weights and the cache that it sees. Perplexity is on 2,000 tokens of Python's
language reference, in four pieces.
"""

from collections.abc import Callable, Iterator, Mapping
from pydoc_data.topics import topics

import jax
import numpy as np
from scipy.special import log_softmax

import jax_ops as jo
from benchmarks import harness
from benchmarks.harness import OURS, Row
from benchmarks.models import comparison, llama_in_onnx
from examples import generate_text
from examples.generate_text import Config, Llama

PROMPT, POSITIONS, PIECES = 500, 512, 4
TOPICS = "objects", "execmodel", "exceptions", "naming"

# Takes tokens, the position of the first, and how many of the last should have their logits.
Prepare = Callable[..., Callable[[], np.ndarray]]


def in_jax(config: Config, variables: Mapping, **options: bool) -> Prepare:
    """Under optimize_for with these options, or under jax.jit if there are none."""

    def apply(tokens: jax.Array, cache: list, start: jax.Array, last: int) -> tuple:
        return Llama(config).apply(variables, tokens, cache, start, last)

    fast = jo.optimize_for(apply, donate_argnames="cache", **options)
    plain = jax.jit(Llama(config).apply, static_argnums=4, donate_argnums=2)
    cache = generate_text.empty_cache(config, POSITIONS)

    def prepare(tokens: np.ndarray, start: int, last: int = 1) -> Callable[[], np.ndarray]:
        tokens, start = jax.device_put((tokens, np.int32(start)))

        def run() -> np.ndarray:
            nonlocal cache
            arguments = tokens, cache, start, last
            logits, cache = fast(*arguments) if options else plain(variables, *arguments)
            return np.asarray(logits)

        return run

    return prepare


def perplexity(prepare: Prepare, text: np.ndarray) -> float:
    losses = []
    for piece in text[: PIECES * POSITIONS].reshape(PIECES, POSITIONS):
        logits = prepare(piece[None, :PROMPT], 0, PROMPT)()[0]
        losses.append(-log_softmax(logits, -1)[range(PROMPT), piece[1 : PROMPT + 1]])
    return float(np.exp(np.mean(losses)))


def run() -> Iterator[Row]:
    import torch
    import transformers
    from tokenizers import Tokenizer

    folder = generate_text.download(generate_text.MODEL)
    config, variables = generate_text.load(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = np.int32(tokenizer.encode(" ".join(" ".join(map(topics.get, TOPICS)).split())).ids)
    prompt, token = text[None, :PROMPT], text[None, PROMPT : PROMPT + 1]

    files = llama_in_onnx.files("SmolLM2-135M", config, variables["params"])
    peers = {kind: llama_in_onnx.stepper(path, config, POSITIONS) for kind, path in files.items()}
    floats = {
        OURS: in_jax(config, variables, int8=False),
        "jax.jit": in_jax(config, variables),
        "ONNX Runtime": peers["float32"],
    }
    rounded = {
        OURS: in_jax(config, variables, int8=True),
        "ONNX Runtime, dynamic": peers["dynamic"],
        "ONNX Runtime, blocks": peers["blocks"],
    }

    source = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        expected = source(torch.tensor(text[None, : PROMPT + 1]), logits_to_keep=2).logits.numpy()
    for name, prepare in floats.items():
        found = np.hstack([prepare(prompt, 0)(), prepare(token, PROMPT)()])
        comparison.check(name, found, expected)

    exact = perplexity(floats[OURS], text)
    found = {name: perplexity(prepare, text) for name, prepare in rounded.items()}
    for name, value in found.items():
        print(f"Perplexity with int8, {name}: {value:.3f}, {value / exact - 1:+.2%} on {exact:.3f}")
    rises = {name: 100 * (value / exact - 1) for name, value in found.items()}
    yield Row("rise of perplexity with int8", {OURS: rises[OURS], "limit": 2}, 1, unit="%")
    yield Row("rise of perplexity with int8, against ONNX Runtime", rises, unit="%")

    prefills = {name: prepare(prompt, 0) for name, prepare in floats.items()}
    prefills["torch.compile"] = comparison.torch_compiled(
        lambda tokens: source(tokens, logits_to_keep=1, use_cache=False).logits, prompt
    )
    prefills["int8"] = rounded[OURS](prompt, 0)
    seconds = harness.race(prefills, turns=5)
    weights = sum(array.size for array in jax.tree.leaves(variables))
    in_layers = weights - config.vocab_size * config.hidden_size
    flops = 2 * PROMPT * (in_layers + config.num_hidden_layers * PROMPT * config.hidden_size)
    yield from comparison.against_peers("prefill", seconds, jit_target=1, flops=flops)
    yield Row("prefill with int8", {OURS: seconds["int8"], "our float32": seconds[OURS]})

    steps = {name: prepare(token, PROMPT) for name, prepare in floats.items()}
    steps |= {f"int8 {name}": prepare(token, PROMPT) for name, prepare in rounded.items()}
    seconds = harness.race(steps, turn_seconds=0.15)
    cache = 8 * config.num_hidden_layers * PROMPT * config.num_key_value_heads * config.head_width
    yield from comparison.against_peers(
        "decode step", seconds, jit_target=1, bytes_moved=4 * weights + cache
    )
    with_int8 = {name: seconds[f"int8 {name}"] for name in rounded}
    figures = {OURS: with_int8[OURS], "our float32": seconds[OURS]}
    yield Row("decode step with int8", figures, 2.5, bytes_moved=weights + cache)
    yield Row("decode step with int8, against ONNX Runtime", with_int8, 1)
