"""The ops of stateful.cc with their derivatives, and a layer that counts its calls."""

from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jax_ops as jo

ops = jo.load(Path(__file__).with_suffix(".cc"))

ops.leaky_relu.def_reference(
    lambda x, degrees: jnp.where(x > 0, x, x * jnp.tan(jnp.deg2rad(degrees)))
)
ops.scaled_gemm.def_reference(lambda a, b, alpha: alpha * a @ b)
# The matrix of a Fourier transform is symmetric, so the op is its own transpose.
ops.fft.def_transpose(lambda inputs, cotangent: ops.fft(cotangent))


class Calls(nnx.Variable):
    pass


class CountingRelu(nnx.Module):
    """XLA may repeat or drop a call, so a count lives in an array that JAX knows of."""

    def __init__(self) -> None:
        self.calls = Calls(jnp.int32(0))

    def __call__(self, x: jax.Array) -> jax.Array:
        self.calls[...] = ops.tick(self.calls[...])
        return ops.leaky_relu(x)


if __name__ == "__main__":
    print(ops.fft(jnp.arange(4, dtype=jnp.complex64)))
    layer = CountingRelu()
    for _ in range(3):
        nnx.jit(CountingRelu.__call__)(layer, jnp.ones(2))
    print("calls:", layer.calls[...])
