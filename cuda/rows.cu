// The CUDA kernels of the ops that xla_ffi/kernels/rows/rows.cc declares. For float64, which GPUs
// seldom train in, XLA compiles the references.
#include <jax_ops/op.h>

#include "../xla_ffi/kernels/rows/gelu.h"
#include "../xla_ffi/kernels/rows/norms.h"
#include "../xla_ffi/kernels/rows/softmax.h"
#include "grid.cuh"
#include "map.cuh"

JO_LIBRARY(m) {
  using namespace rows;
  using jo::bfloat16, jo::half;
  m.op("rms_norm").cuda<float, bfloat16, half>(RmsNorm<Grid>{}, jo::only_launches);
  m.op("rms_norm_grad").cuda<float, bfloat16, half>(RmsNormGrad<Grid>{});
  m.op("layer_norm").cuda<float, bfloat16, half>(LayerNorm<Grid>{}, jo::only_launches);
  m.op("layer_norm_grad").cuda<float, bfloat16, half>(LayerNormGrad<Grid>{});
  m.op("softmax").cuda<float, bfloat16, half>(Softmax<Grid>{}, jo::only_launches);
  m.op("softmax_grad").cuda<float, bfloat16, half>(SoftmaxGrad<Grid>{}, jo::only_launches);
  m.op("log_softmax").cuda<float, bfloat16, half>(LogSoftmax<Grid>{}, jo::only_launches);
  m.op("log_softmax_grad").cuda<float, bfloat16, half>(LogSoftmaxGrad<Grid>{}, jo::only_launches);
  m.op("softmax_cross_entropy")
      .cuda<float, bfloat16, half>(CrossEntropy<Grid>{}, jo::only_launches);
  m.op("softmax_cross_entropy_grad")
      .cuda<float, bfloat16, half>(CrossEntropyGrad<Grid>{}, jo::only_launches);
  m.op("gelu_tanh").cuda<float, bfloat16, half>(Unary<GeluTanh>{}, jo::only_launches);
  m.op("gelu_tanh_grad").cuda<float, bfloat16, half>(Binary<GeluTanhGrad>{}, jo::only_launches);
  m.op("gelu_erf").cuda<float, bfloat16, half>(Unary<GeluErf>{}, jo::only_launches);
  m.op("gelu_erf_grad").cuda<float, bfloat16, half>(Binary<GeluErfGrad>{}, jo::only_launches);
}
