"""The Llama of examples/generate_text.py in ONNX Runtime's own fused operators.

Its transformer optimiser has no recipe for this model, so the graph is written out here, with all
that the optimiser would aim for: one product for queries, keys and values, norms fused with the
residual sum, and GroupQueryAttention, which rotates and updates its cache in place.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import in_onnx
from benchmarks.models.in_onnx import FUSED
from examples.generate_text import Config

POSITIONS = 2048


def _graph(config: Config, params: Mapping) -> Any:
    add, epsilon = in_onnx.Builder(), config.rms_norm_eps

    def add_and_norm(x: str, change: str, norm: Mapping) -> tuple[str, str]:
        op = "SkipSimplifiedLayerNormalization"
        normed, *_, total = add(
            op, x, change, norm["scale"], results=4, domain=FUSED, epsilon=epsilon
        )
        add.nodes[-1].output[1] = add.nodes[-1].output[2] = ""
        return total, normed

    rates = config.rope_theta ** -np.linspace(0, 1, config.head_width // 2, endpoint=False)
    angles = np.outer(range(POSITIONS), rates)
    rotation = [add.weight(np.float32(f(angles))) for f in (np.cos, np.sin)]
    layers = [params[f"layers_{i}"] for i in range(config.num_hidden_layers)]
    norms = [*(layer["input_layernorm"] for layer in layers), params["norm"]]
    table = np.asarray(params["embed_tokens"]["embedding"])
    inputs = {
        "tokens": (np.int32, [1, "length"]),
        "last_position": (np.int32, [1]),
        "total_length": (np.int32, []),
        "kept": (np.int32, ["count"]),
    }
    outputs = {}
    cache = np.float32, [1, config.num_key_value_heads, "positions", config.head_width]

    x = add("Gather", table, "tokens")
    normed = add("SimplifiedLayerNormalization", x, norms[0]["scale"], epsilon=epsilon)
    for i, layer in enumerate(layers):
        kernels = {k[:-5]: v["kernel"] for k, v in (layer["self_attn"] | layer["mlp"]).items()}
        past = f"keys_{i}", f"values_{i}"
        mixed, *present = add(
            "GroupQueryAttention",
            add("MatMul", normed, np.hstack([kernels[name] for name in "qkv"])),
            *("", "", *past, "last_position", "total_length", *rotation),
            results=3,
            domain=FUSED,
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            do_rotary=1,
        )
        inputs |= dict.fromkeys(past, cache)
        outputs |= dict.fromkeys(present, cache)
        x, normed = add_and_norm(
            x, add("MatMul", mixed, kernels["o"]), layer["post_attention_layernorm"]
        )
        gate, up = (add("MatMul", normed, kernels[name]) for name in ("gate", "up"))
        hidden = add("Mul", add("QuickGelu", gate, domain=FUSED, alpha=1.0), up)
        x, normed = add_and_norm(x, add("MatMul", hidden, kernels["down"]), norms[i + 1])
    logits = add("MatMul", add("Gather", normed, "kept", axis=1), table.T)
    return add.model(inputs, outputs | {logits: (np.float32, [1, "count", config.vocab_size])})


def files(name: str, config: Config, params: Mapping) -> dict[str, Path]:
    """In float32, and after each of ONNX Runtime's quantisers. Both round activations too."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization import matmul_nbits_quantizer as in_blocks

    logging.disable(logging.WARNING)  # The quantisers report on every node.

    def dynamic(path: Path) -> None:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            plain, path, op_types_to_quantize=["MatMul"], per_channel=True, extra_options=options
        )

    def blocks(path: Path) -> None:
        settings = in_blocks.DefaultWeightOnlyQuantConfig(
            block_size=64, is_symmetric=True, accuracy_level=4, bits=8
        )
        quantizer = in_blocks.MatMulNBitsQuantizer(onnx.load(plain), bits=8, algo_config=settings)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    plain = in_onnx.cached(name, lambda path: onnx.save(_graph(config, params), path))
    quantised = {f.__name__: in_onnx.cached(f"{name}-{f.__name__}", f) for f in (dynamic, blocks)}
    return {"float32": plain, **quantised}


def stepper(path: Path, config: Config, positions: int) -> Callable[..., Callable[[], np.ndarray]]:
    """Makes functions that share one cache. Each gives the logits after its `last` tokens."""
    from onnxruntime import OrtValue

    session = in_onnx.session(path)
    shape = 1, config.num_key_value_heads, positions, config.head_width
    pairs = zip(session.get_inputs()[4:], session.get_outputs())
    cache = {
        (past.name, present.name): OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
        for past, present in pairs
    }

    def prepare(tokens: np.ndarray, start: int, last: int = 1) -> Callable[[], np.ndarray]:
        binding, length = session.io_binding(), tokens.shape[1]
        logits = np.empty((1, last, config.vocab_size), np.float32)
        given = {
            "tokens": np.ascontiguousarray(tokens),
            "last_position": np.int32([start + length - 1]),
            "total_length": np.array(start + length, np.int32),
            "kept": np.arange(length - last, length, dtype=np.int32),
        }
        for (past, present), value in cache.items():
            binding.bind_ortvalue_input(past, value)
            binding.bind_ortvalue_output(present, value)
        binding.bind_ortvalue_output(
            session.get_outputs()[-1].name, OrtValue.ortvalue_from_numpy(logits)
        )
        for name, array in given.items():
            binding.bind_cpu_input(name, array)

        def run(_alive: object = given) -> np.ndarray:
            session.run_with_iobinding(binding)
            return logits

        return run

    return prepare
