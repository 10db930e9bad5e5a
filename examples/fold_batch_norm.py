"""A graph pass that folds batch norm into the weights of the layer before it.

At inference a batch norm is `y * scale + shift` with one constant for each channel, however it is
spelled. The pass follows such steps from each convolution or dense layer, multiplies the layer's
kernel by the scale, and leaves one bias to add.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops.graph import Graph, Node, Value


def channel_axes(layer: Node) -> tuple[int, int] | None:
    """Where the output channels are in a layer's kernel, and in its result."""
    numbers = layer.params.get("dimension_numbers")
    if layer.op == "conv_general_dilated":
        return numbers.rhs_spec[0], numbers.out_spec[1]
    if layer.op == "dot_general" and len(layer.inputs[1].shape) == 2:
        (_, contracted), (_, batch) = numbers
        if len(contracted) == 1 and not batch:
            return 1 - contracted[0], len(layer.outputs[0].shape) - 1
    return None


def per_channel(value: Value, axis: int) -> np.ndarray | None:
    """A constant's values along an axis, if it varies along no other."""
    if not value.is_constant:
        return None
    array = value.constant
    line = array[tuple(slice(None if k == axis else 1) for k in range(array.ndim))]
    return np.asarray(line, np.float64).ravel() if (line == array).all() else None


def follow(graph: Graph, y: Value, axis: int) -> tuple[Value, np.ndarray, np.ndarray]:
    """The last value that is `y * scale + shift`, with that scale and shift."""
    scale, shift = np.ones(y.shape[axis]), np.zeros(y.shape[axis])
    while len(y.users) == 1 and y not in graph.outputs:
        step = y.users[0]
        if step.op not in ("add", "sub", "mul", "div") or step.outputs[0].shape != y.shape:
            break
        first = step.inputs[0] is y
        other = per_channel(step.inputs[first], axis)
        if other is None or not (first or step.op in ("add", "mul")):
            break
        if step.op in ("add", "sub"):
            shift = shift + (other if step.op == "add" else -other)
        else:
            factor = other if step.op == "mul" else 1 / other
            scale, shift = scale * factor, shift * factor
        y = step.outputs[0]
    return y, scale, shift


def along(axis: int, vector: np.ndarray, like: Value) -> np.ndarray:
    return vector.reshape([-1 if k == axis else 1 for k in range(len(like.shape))])


def fold_batch_norm(graph: Graph) -> None:
    for layer in graph.nodes:
        axes = channel_axes(layer)
        if not axes or not jnp.issubdtype(layer.inputs[1].dtype, jnp.floating):
            continue
        kernel, y = layer.inputs[1], layer.outputs[0]
        if not kernel.is_constant:
            graph.note(layer, "batch norm", "the kernel is an argument, so it has no value")
            continue
        end, scale, shift = follow(graph, y, axes[1])
        if (scale == 1).all():
            continue
        scaled = kernel.constant * along(axes[0], scale, kernel)
        graph.set_input(layer, 1, graph.weight(scaled.astype(kernel.dtype)))
        bias = graph.weight(along(axes[1], shift, y).astype(y.dtype))
        graph.replace(end, graph.add(jnp.add, y, bias))


FOLD = jo.graph.Backend("fold_batch_norm", [fold_batch_norm])


def main() -> None:
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu)
    images = 3 * jax.random.normal(jax.random.key(1), (4, 16, 16, 3)) + 1
    model(images)  # Moves the running statistics.
    model.eval()
    folded = jo.optimize_for(model, FOLD)
    print(folded.explain(images))
    print("largest difference:", abs(folded(images) - model(images)).max())


if __name__ == "__main__":
    main()
