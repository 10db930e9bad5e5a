import jax
import numpy as np
import pytest
from support import assert_close, example, normal

pytest.importorskip("flax.linen")
llama = example("generate_text")
CONFIG = llama.Config(300, 272, 256, 1, num_attention_heads=4, num_key_value_heads=2)
PROMPT = [5, 250, 17, 99, 3, 64]


@pytest.fixture(scope="module")
def variables():
    def random(shape):
        values = normal(*shape.shape, seed=next(seeds))
        return jax.device_put(values / 12 if shape.ndim == 2 else 1 + values / 4)

    seeds, tokens = iter(range(100)), np.int32([PROMPT])
    cache = llama.empty_cache(CONFIG, len(PROMPT))
    shapes = jax.eval_shape(llama.Llama(CONFIG).init, jax.random.key(0), tokens, cache, 0)
    return jax.tree.map(random, shapes)


def logits_in_numpy(params, tokens):
    """Those after each token, from the whole text at once, with pairs as complex numbers."""

    def norm(x, layer):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * layer["scale"]

    def heads(x, name):
        return (x @ layer["self_attn"][name]["kernel"]).reshape(len(x), -1, 68).swapaxes(0, 1)

    params = jax.tree.map(np.float64, params)
    layer, table = params["layers_0"], params["embed_tokens"]["embedding"]
    x, turns = (
        table[tokens],
        np.exp(1j * np.outer(range(len(tokens)), 1e5 ** -(np.arange(34) / 34))),
    )
    q, k, v = (heads(norm(x, layer["input_layernorm"]), f"{name}_proj") for name in "qkv")
    q, k = ((y[..., :34] + 1j * y[..., 34:]) * turns for y in (q, k))
    weights = np.tril(np.exp((q @ k[[0, 0, 1, 1]].conj().swapaxes(1, 2)).real / 68**0.5))
    mixed = weights / weights.sum(-1, keepdims=True) @ v[[0, 0, 1, 1]]
    x = x + np.hstack(mixed) @ layer["self_attn"]["o_proj"]["kernel"]
    gate, up, down = (layer["mlp"][f"{name}_proj"]["kernel"] for name in ("gate", "up", "down"))
    h = norm(x, layer["post_attention_layernorm"])
    x = x + (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    return norm(x, params["norm"]) @ table.T


@pytest.mark.slow
def test_all_three_ways_generate_the_likeliest_tokens(variables, capsys):
    texts = llama.compare(CONFIG, variables, PROMPT, 12)
    assert texts["float32"] == texts["jax.jit"] and len(set(texts["float32"])) > 3
    for name, tol in (("float32", 1e-5), ("int8", 0.1)):
        logits = logits_in_numpy(variables["params"], PROMPT + texts[name][:-1])[-12:]
        assert_close(logits[range(12), texts[name]] - logits.max(1), np.zeros(12), tol)
    assert capsys.readouterr().out.count("tokens a second") == 3


def test_a_step_leaves_no_product_to_xla_and_copies_no_cache(variables):
    step = llama.compiled_steps(CONFIG, variables)["int8"]
    arguments = np.int32([[1]]), llama.empty_cache(CONFIG, 2048), np.int32(0)
    assert [miss for miss in step.explain(*arguments).missed if miss.backend == "XLA"] == []
    memory = step.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < arguments[1][0][0].nbytes
