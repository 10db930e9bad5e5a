"""A softmax loss layer as CUDA that NVRTC compiles at import, with no nvcc installed.

Forward gives probabilities. Backward ignores what comes from above, as a loss layer does, and gives
probabilities minus one-hot labels: the gradient of the cross entropy.
"""

import jax
import jax.numpy as jnp

import jax_ops as jo

# Each function handles one row. The rows of a batch, and of a vmap, share one launch.
SOURCE = """
constexpr int threads = 128;

template <class Combine>
__device__ float reduce(float mine, Combine combine) {
  __shared__ float values[threads];
  values[threadIdx.x] = mine;
  for (int half = threads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] = mine = combine(mine, values[threadIdx.x + half]);
  }
  __syncthreads();
  const float all = values[0];
  __syncthreads();
  return all;
}

template <class T>
__global__ void softmax_loss(const T* logits, T* out, int n) {
  float top = -3.4e38f, total = 0;
  for (int i = threadIdx.x; i < n; i += threads) top = fmaxf(top, logits[i]);
  top = reduce(top, [](float a, float b) { return fmaxf(a, b); });
  for (int i = threadIdx.x; i < n; i += threads) total += expf(logits[i] - top);
  total = reduce(total, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < n; i += threads) out[i] = expf(logits[i] - top) / total;
}

template <class T>
__global__ void softmax_loss_grad(const T* probs, const int* label, T* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = probs[i] - (i == *label);
}
"""
DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]

softmax_loss = jo.cuda_kernel(
    "softmax_loss(logits: T[n], label: int32) -> T[n]", SOURCE, grid=1, block=128, dtypes=DTYPES
)
softmax_loss_grad = jo.cuda_kernel(
    "softmax_loss_grad(probs: T[n], label: int32) -> T[n]",
    SOURCE,
    grid="(n + 255) // 256",
    block=256,
    dtypes=DTYPES,
)


@softmax_loss.def_vjp
def backward(inputs: tuple, probs: jax.Array, _cotangent: jax.Array) -> tuple:
    return softmax_loss_grad(probs, inputs[1]), None


if __name__ == "__main__":
    logits, labels = jnp.array([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]]), jnp.array([2, 0])
    gradient = jax.jit(jax.grad(lambda x: softmax_loss(x, labels).sum()))
    if jax.default_backend() == "gpu":
        print(softmax_loss(logits, labels), gradient(logits), sep="\n")
    else:
        gradient.trace(logits).lower(lowering_platforms=("cuda",))
        print("Compiled and lowered for CUDA. Running it needs a GPU.")
