"""Builds two C++ ops, uses them in a Flax model, and trains it on scikit-learn's digits.

A twin with the same weights and plain JAX in their place trains beside it.
"""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_ops as jo

HERE = Path(__file__).parent
WIDTH, BATCH, EPOCHS = 512, 128, 20

swish = jo.load(HERE / "swish.cc").swish
rms_norm = jo.load(HERE / "rms_norm.cc").rms_norm


def plain_rms_norm(x: jax.Array, w: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


class Classifier(nnx.Module):
    def __init__(self, norm: Callable, activation: Callable) -> None:
        rngs = nnx.Rngs(0)
        self.norm, self.activation = norm, activation
        self.hidden = nnx.Linear(64, WIDTH, rngs=rngs)
        self.scale = nnx.Param(jax.numpy.ones(WIDTH))
        self.logits = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.logits(self.activation(self.norm(self.hidden(images), self.scale[...])))


@nnx.jit
def step(
    model: Classifier, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def train(model: Classifier, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each epoch's mean loss."""
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    rng, losses = np.random.default_rng(0), []
    for _ in range(EPOCHS):
        order = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        losses.append(np.mean([step(model, optimizer, images[i], labels[i]) for i in order]))
    return np.array(losses)


def main() -> tuple[np.ndarray, np.ndarray, float]:
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)
    model = Classifier(rms_norm, swish)
    losses = train(model, train_x, train_y)
    twin_losses = train(Classifier(plain_rms_norm, jax.nn.silu), train_x, train_y)

    print("epoch  C++ ops  plain JAX")
    for epoch, (loss, twin_loss) in enumerate(zip(losses, twin_losses), start=1):
        print(f"{epoch:5}  {loss:7.5f}  {twin_loss:9.5f}")
    accuracy = float((model(test_x).argmax(-1) == test_y).mean())
    print(f"test accuracy: {accuracy:.1%}")
    return losses, twin_losses, accuracy


if __name__ == "__main__":
    main()
