"""A ViT's training step under optimize_for

One step of ViT-Ti/16 in plain Flax Linen, in float32: the loss, its gradient and an AdamW update,
for 12 layers of width 192 on 8 images of 224 x 224. Dropout of 0.1 follows the embedding, the
attention weights, and each dense layer that ends a branch or has the activation. The only change is
`jax.value_and_grad(jo.optimize_for(loss))`. The suite stops unless both give the same gradients,
which they do only if they drop the same elements.

By default Flax shares one mask of attention weights among all images and heads. In the second row
each has its own, as in PyTorch.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jax_ops as jo
from benchmarks import harness
from benchmarks.models.training import Trainer

LAYERS, WIDTH, HEADS, CLASSES = 12, 192, 3, 1000
BATCH, SIDE, PATCH = 8, 224, 16
RATE = 0.1


class ViT(linen.Module):
    shares_mask: bool
    layers: int = LAYERS

    @linen.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def dropout(x: jax.Array) -> jax.Array:
            return linen.Dropout(RATE, deterministic=False)(x)

        x = linen.Conv(WIDTH, (PATCH, PATCH), PATCH, "VALID")(images).reshape(BATCH, -1, WIDTH)
        token = self.param("token", linen.initializers.normal(), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (BATCH, 1, 1)), x], 1)
        x = dropout(x + self.param("positions", linen.initializers.normal(), x.shape[1:]))
        for _ in range(self.layers):
            attention = linen.MultiHeadAttention(
                HEADS, dropout_rate=RATE, broadcast_dropout=self.shares_mask, deterministic=False
            )
            x += dropout(attention(linen.LayerNorm()(x)))
            h = dropout(linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x))))
            x += dropout(linen.Dense(WIDTH)(h))
        return linen.Dense(CLASSES)(linen.LayerNorm()(x[:, 0]))


def contenders(model: ViT) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    images = jnp.asarray(rng.standard_normal((BATCH, SIDE, SIDE, 3), np.float32))
    labels = jnp.asarray(rng.integers(CLASSES, size=BATCH, dtype=np.int32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), images)

    def initial(path: Any, w: jax.ShapeDtypeStruct) -> np.ndarray:
        return 0.02 * rng.standard_normal(w.shape, np.float32) + (path[-1].key == "scale")

    def loss(params: Any, images: jax.Array, labels: jax.Array, key: jax.Array) -> jax.Array:
        logits = model.apply(params, images, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    arrays = jax.tree.map_with_path(initial, shapes), images, labels
    ours, plain = (
        Trainer(f, *arrays, rate=1e-4, is_random=True) for f in (jo.optimize_for(loss), loss)
    )
    ours.check_against(plain)
    return {harness.OURS: ours, "jax.jit": plain}


def run() -> Iterator[harness.Row]:
    tokens = (SIDE // PATCH) ** 2 + 1
    flops = 6 * BATCH * tokens * WIDTH * (LAYERS * (12 * WIDTH + 2 * tokens) + 2 * PATCH**2)
    for shares_mask, masks in ((True, "one mask for all heads"), (False, "a mask for each head")):
        seconds = harness.race(contenders(ViT(shares_mask)), turns=5)
        yield harness.Row(f"training step, {masks}", seconds, 1.4, flops=flops)
