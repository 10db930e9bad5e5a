// A hand-written CUDA kernel for the relu of relu.cc, launched on XLA's stream.
#include <jax_ops/op.h>

template <class T>
__global__ void relu_kernel(const T* x, T* y, int64_t n) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = jo::max(jo::Compute<T>(x[i]), 0);
}

struct ReluCuda {
  template <class T>
  void operator()(jo::Context& ctx, jo::Batch<jo::In<T>> x, jo::Batch<jo::Out<T>> y) const {
    const int64_t n = x.count();
    relu_kernel<<<(n + 255) / 256, 256, 0, ctx.stream()>>>(x.data(), y.data(), n);
  }
};

JO_LIBRARY(m) { m.op("relu").cuda(ReluCuda{}); }
