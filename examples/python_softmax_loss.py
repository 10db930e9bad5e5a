"""A softmax loss layer in NumPy, forward and backward, that trains a Flax MLP on digits."""

import jax
import numpy as np
import optax
import scipy.special
from flax import nnx
from sklearn.datasets import load_digits

import jax_ops as jo

FLOATS = ["float32", "float64"]


def targets(labels: np.ndarray, classes: int, smoothing: float) -> np.ndarray:
    return (labels[..., None] == np.arange(classes)) * (1 - smoothing) + smoothing / classes


@jo.op(
    "softmax_loss(logits: T[c], labels: int32, *, smoothing: float = 0.0)"
    " -> (loss: T, probs: saved T[c])",
    batched=True,
    dtypes=FLOATS,
)
def softmax_loss(logits: np.ndarray, labels: np.ndarray, *, smoothing: float) -> tuple:
    log_probs = scipy.special.log_softmax(logits, axis=-1)
    loss = -(targets(labels, logits.shape[-1], smoothing) * log_probs).sum(-1)
    return loss, np.exp(log_probs)


@jo.op(
    "softmax_loss_grad(probs: T[c], labels: int32, dloss: T, *, smoothing: float = 0.0) -> T[c]",
    batched=True,
    dtypes=FLOATS,
)
def softmax_loss_grad(
    probs: np.ndarray, labels: np.ndarray, dloss: np.ndarray, *, smoothing: float
) -> np.ndarray:
    return (probs - targets(labels, probs.shape[-1], smoothing)) * dloss[..., None]


@softmax_loss.def_vjp
def softmax_loss_vjp(inputs: tuple, outputs: tuple, dloss: jax.Array, *, smoothing: float) -> tuple:
    (_, labels), (_, probs) = inputs, outputs
    return softmax_loss_grad(probs, labels, dloss, smoothing=smoothing), None


def train(steps: int = 150) -> float:
    """Returns the accuracy on digits that were held out."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    held_out = np.arange(len(labels)) % 5 == 0
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
        grads = nnx.grad(lambda model: softmax_loss(model(x), y, smoothing=0.1).mean())(model)
        optimizer.update(model, grads)

    for _ in range(steps):
        step(model, optimizer, images[~held_out], labels[~held_out])
    return float((model(images[held_out]).argmax(-1) == labels[held_out]).mean())


if __name__ == "__main__":
    print(f"accuracy on held-out digits: {train():.1%}")
