// The CUDA kernels of the ops that xla_ffi/kernels/rows/rows.cc declares. For float64, which GPUs
// seldom train in, XLA compiles the references.
#include <jax_ops/op.h>

#include <stdexcept>

#include "../xla_ffi/kernels/rows/gelu.h"
#include "../xla_ffi/kernels/rows/norms.h"
#include "../xla_ffi/kernels/rows/softmax.h"
#include "grid.cuh"
#include "map.cuh"

namespace rows {

struct Gpu {
  template <class Kernel, class... Args>
  static void launch(jo::Context& ctx, Kernel kernel, int64_t blocks, dim3 block,
                     const Args&... args) {
    if (blocks > INT32_MAX) throw std::length_error("one launch cannot take so many rows");
    kernel<<<unsigned(blocks), block, 0, ctx.stream()>>>(args...);
  }

  static int multiprocessors(jo::Context&) {
    int device, count;
    jo::check_cuda(cudaGetDevice(&device));
    jo::check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    return count;
  }
};

}  // namespace rows

JO_LIBRARY(m) {
  using namespace rows;
  using jo::bfloat16, jo::half;
  using On = Grid<Gpu>;
  m.op("rms_norm").cuda<float, bfloat16, half>(RmsNorm<On>{});
  m.op("rms_norm_grad").cuda<float, bfloat16, half>(RmsNormGrad<On>{});
  m.op("layer_norm").cuda<float, bfloat16, half>(LayerNorm<On>{});
  m.op("layer_norm_grad").cuda<float, bfloat16, half>(LayerNormGrad<On>{});
  m.op("softmax").cuda<float, bfloat16, half>(Softmax<On>{});
  m.op("softmax_grad").cuda<float, bfloat16, half>(SoftmaxGrad<On>{});
  m.op("log_softmax").cuda<float, bfloat16, half>(LogSoftmax<On>{});
  m.op("log_softmax_grad").cuda<float, bfloat16, half>(LogSoftmaxGrad<On>{});
  m.op("softmax_cross_entropy").cuda<float, bfloat16, half>(CrossEntropy<On>{});
  m.op("softmax_cross_entropy_grad").cuda<float, bfloat16, half>(CrossEntropyGrad<On>{});
  m.op("gelu_tanh").cuda<float, bfloat16, half>(Unary<Gpu, GeluTanh>{});
  m.op("gelu_tanh_grad").cuda<float, bfloat16, half>(Binary<Gpu, GeluTanhGrad>{});
  m.op("gelu_erf").cuda<float, bfloat16, half>(Unary<Gpu, GeluErf>{});
  m.op("gelu_erf_grad").cuda<float, bfloat16, half>(Binary<Gpu, GeluErfGrad>{});
}
