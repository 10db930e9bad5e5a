// In device code each function is CUDA's own, lane by lane.
#pragma once

#include "jax_ops/math/basic.h"

namespace jo {

#define JO_CUDA_UNARY(name, cuda)                            \
  template <class T, int N>                                  \
  JO_FN Vec<T, N> name(const Vec<T, N>& x) {                 \
    if constexpr (N > 1) {                                   \
      return detail::concat(name(x.raw.lo), name(x.raw.hi)); \
    } else if constexpr (detail::math::Format<T>::single) {  \
      return ::cuda##f(x.raw);                               \
    } else {                                                 \
      return ::cuda(x.raw);                                  \
    }                                                        \
  }
#define JO_CUDA_BINARY(name)                                                     \
  template <class T, int N>                                                      \
  JO_FN Vec<T, N> name(const Vec<T, N>& a, const Vec<T, N>& b) {                 \
    if constexpr (N > 1) {                                                       \
      return detail::concat(name(a.raw.lo, b.raw.lo), name(a.raw.hi, b.raw.hi)); \
    } else if constexpr (detail::math::Format<T>::single) {                      \
      return ::name##f(a.raw, b.raw);                                            \
    } else {                                                                     \
      return ::name(a.raw, b.raw);                                               \
    }                                                                            \
  }

JO_CUDA_UNARY(round, rint)
JO_CUDA_UNARY(floor, floor)
JO_CUDA_UNARY(ceil, ceil)
JO_CUDA_UNARY(trunc, trunc)
JO_CUDA_UNARY(sqrt, sqrt)
JO_CUDA_UNARY(rsqrt, rsqrt)
JO_CUDA_UNARY(cbrt, cbrt)
JO_CUDA_UNARY(exp, exp)
JO_CUDA_UNARY(exp_nonpositive, exp)
JO_CUDA_UNARY(exp2, exp2)
JO_CUDA_UNARY(expm1, expm1)
JO_CUDA_UNARY(log, log)
JO_CUDA_UNARY(log2, log2)
JO_CUDA_UNARY(log10, log10)
JO_CUDA_UNARY(log1p, log1p)
JO_CUDA_UNARY(sin, sin)
JO_CUDA_UNARY(cos, cos)
JO_CUDA_UNARY(tan, tan)
JO_CUDA_UNARY(asin, asin)
JO_CUDA_UNARY(acos, acos)
JO_CUDA_UNARY(atan, atan)
JO_CUDA_UNARY(sinh, sinh)
JO_CUDA_UNARY(cosh, cosh)
JO_CUDA_UNARY(tanh, tanh)
JO_CUDA_UNARY(asinh, asinh)
JO_CUDA_UNARY(acosh, acosh)
JO_CUDA_UNARY(atanh, atanh)
JO_CUDA_UNARY(erf, erf)
JO_CUDA_UNARY(erfc, erfc)
JO_CUDA_UNARY(erfinv, erfinv)
JO_CUDA_BINARY(hypot)
JO_CUDA_BINARY(pow)
JO_CUDA_BINARY(atan2)
JO_CUDA_BINARY(fmod)
#undef JO_CUDA_UNARY
#undef JO_CUDA_BINARY

template <class T, int N>
JO_FN Vec<T, N> sigmoid(const Vec<T, N>& x) {
  return 1 / (1 + exp(-x));
}

}  // namespace jo
