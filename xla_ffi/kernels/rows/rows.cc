// The row ops of jax_ops.nn, with their CPU kernels. cuda/rows.cu adds the CUDA ones, and
// jax_ops/nn the references.
#include <jax_ops/op.h>

#include "cpu.h"
#include "gelu.h"
#include "norms.h"
#include "softmax.h"

JO_LIBRARY(m) {
  using namespace rows;
  using jo::bfloat16, jo::half;

  m.op("rms_norm(x: T[d], scale: compute[T][d], *, eps: float)"
       " -> (y: T[d], rstd: saved compute[T])")
      .cpu(RmsNorm<Cpu>{})
      .vjp("rms_norm_grad");
  m.op("rms_norm_grad(x: T[d], scale: compute[T][d], rstd: compute[T], dy: T[d])"
       " -> (dx: T[d], dscale: like scale)")
      .cpu(RmsNormGrad<Cpu>{});

  // The rule, in jax_ops/nn, broadcasts scale over any axis that bias has, so dbias loses none.
  m.op("layer_norm(x: T[d], scale: compute[T][d], bias: compute[T][d], *, eps: float)"
       " -> (y: T[d], moments: saved compute[T][3])")
      .cpu(LayerNorm<Cpu>{});
  m.op("layer_norm_grad(x: T[d], scale: compute[T][d], moments: compute[T][3], dy: T[d])"
       " -> (dx: T[d], dscale: like scale, dbias: like scale)")
      .cpu(LayerNormGrad<Cpu>{});

  m.op("softmax(x: T[d], where: bool[d] | None) -> (y: T[d])")
      .cpu(Softmax<Cpu>{})
      .vjp("softmax_grad");
  m.op("softmax_grad(y: T[d], where: bool[d] | None, dy: T[d]) -> (dx: T[d])")
      .cpu(SoftmaxGrad<Cpu>{});

  m.op("log_softmax(x: T[d], where: bool[d] | None) -> (y: T[d], sum: saved compute[T][2])")
      .cpu(LogSoftmax<Cpu>{})
      .vjp("log_softmax_grad");
  m.op("log_softmax_grad(x: T[d], where: bool[d] | None, sum: compute[T][2], dy: T[d])"
       " -> (dx: T[d])")
      .cpu(LogSoftmaxGrad<Cpu>{});

  m.op("softmax_cross_entropy(logits: T[d], labels: int32)"
       " -> (loss: compute[T], sum: saved compute[T][2])")
      .cpu(CrossEntropy<Cpu>{})
      .vjp("softmax_cross_entropy_grad");
  m.op("softmax_cross_entropy_grad(logits: T[d], labels: int32, sum: compute[T][2],"
       " dloss: compute[T]) -> (dlogits: T[d])")
      .cpu(CrossEntropyGrad<Cpu>{});

  // In float64 XLA is faster.
  m.op("gelu_tanh(x: T) -> (y: T)")
      .elementwise<float, bfloat16, half>(GeluTanh{}, jo::no_autodiff)
      .vjp("gelu_tanh_grad");
  m.op("gelu_tanh_grad(x: T, dy: T) -> (dx: T)")
      .elementwise<float, bfloat16, half>(GeluTanhGrad{}, jo::no_autodiff);
  m.op("gelu_erf(x: T) -> (y: T)")
      .elementwise<float, bfloat16, half>(GeluErf{}, jo::no_autodiff)
      .vjp("gelu_erf_grad");
  m.op("gelu_erf_grad(x: T, dy: T) -> (dx: T)")
      .elementwise<float, bfloat16, half>(GeluErfGrad{}, jo::no_autodiff);
}
