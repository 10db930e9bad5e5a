// Modified Bessel functions of the first kind, times exp(-|x|).
#pragma once

#include "jax_ops/math/polynomials.h"

#if defined(JO_SIMD_DEVICE)
#include "jax_ops/math/cuda.h"
#else
#include "jax_ops/math/power.h"
#endif

namespace jo {

template <class T, int N>
JO_FN Vec<T, N> i0e(const Vec<T, N>& x) {
  using namespace detail::math;
  const auto a = abs(x), z = a * a, near = fma(z, i0_poly(z), 1) * exp_nonpositive(-a);
  return select(a < 8, near, i0_far_poly(16 / a - 1) / sqrt(a));
}

template <class T, int N>
JO_FN Vec<T, N> i1e(const Vec<T, N>& x) {
  using namespace detail::math;
  const auto a = abs(x), z = a * a, near = fma(z, i1_poly(z), 0.5) * exp_nonpositive(-a) * a;
  return times_sign(select(a < 8, near, i1_far_poly(16 / a - 1) / sqrt(a)), x);
}

}  // namespace jo
