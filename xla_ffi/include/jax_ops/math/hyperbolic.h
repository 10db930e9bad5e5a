// Hyperbolic functions and their inverses.
#pragma once

#include "jax_ops/math/power.h"

namespace jo {

template <class T, int N>
JO_FN Vec<T, N> sinh(const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = abs(x), z = a * a, half = exp_shifted<-1>(a);
  return times_sign(select(a < 1, fma(a * z, sinh_poly(z), a), half - 0.25 / half), x);
}

template <class T, int N>
JO_FN Vec<T, N> cosh(const Vec<T, N>& x) {
  auto half = detail::math::exp_shifted<-1>(abs(x));
  return half + 0.25 / half;
}

// m / (m + 2), where m = expm1(2 |x|).
template <class T, int N>
JO_FN Vec<T, N> tanh(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<detail::UnsignedOf<T>, N> exponent;
  auto r = exp_reduce<Format<T>::bias>(detail::at_most(abs(x + x), 40), exponent);
  auto power = power_of_two<T>(exponent), m = fma(power, expm1_near_zero(r), power - 1);
  return times_sign(m / (m + 2), x);
}

// In the next two, a large argument gives log(2 x), where the general form could overflow.
template <class T, int N>
JO_FN Vec<T, N> asinh(const Vec<T, N>& x) {
  auto a = abs(x);
  auto large = a > 0x1p60;
  auto r = log1p(select(large, a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)));
  return detail::math::times_sign(r + select(large, 1 / detail::math::log2_e, 0), x);
}

template <class T, int N>
JO_FN Vec<T, N> acosh(const Vec<T, N>& x) {
  using namespace detail::math;
  auto t = select(x < 1, not_a_number<T>(), x - 1);
  auto large = x > 0x1p60;
  return log1p(select(large, x, t + sqrt(fma(t, t, t + t)))) + select(large, 1 / log2_e, 0);
}

template <class T, int N>
JO_FN Vec<T, N> atanh(const Vec<T, N>& x) {
  auto a = abs(x);
  return detail::math::times_sign(0.5 * log1p((a + a) / (1 - a)), x);
}

}  // namespace jo
