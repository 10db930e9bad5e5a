// An elementwise op. This body alone gives SIMD, threads, a CUDA kernel and every derivative.
#include <jax_ops/op.h>

struct Swish {
  template <class X>
  JO_FN X operator()(X x, double beta) const {
    return x / (1 + jo::exp(-beta * x));
  }
};

JO_LIBRARY(m) { m.op("swish(x: T, *, beta: float = 1.0) -> T").elementwise(Swish{}); }
