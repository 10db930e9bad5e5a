// Exponentials. Each writes x = n log(2) + r with |r| <= log(2) / 2, so that exp(x) = 2^n exp(r).
//
// Arguments are clamped to just past where the result overflows or vanishes. Infinities then need
// no case of their own, and a NaN passes through the clamp and the polynomial.
#pragma once

#include "jax_ops/math/polynomials.h"

namespace jo {
namespace detail::math {

// The first part is short enough that its product with any exponent is exact.
template <class T>
inline constexpr T ln2_hi = by_type<T>(0x1.62e4p-1, 0x1.62e42fefa3p-1);
template <class T>
inline constexpr T ln2_lo = by_type<T>(0x1.7f7d1cp-20, 0x1.3de6af278ece6p-42);
inline constexpr double log2_e = 0x1.71547652b82fep+0;

// Returns r, and leaves n + Offset in the low bits of `exponent`.
template <int Offset, class T, int N>
JO_FN Vec<T, N> exp_reduce(const Vec<T, N>& x, Vec<UnsignedOf<T>, N>& exponent) {
  constexpr T rounder = Format<T>::rounder + Offset;
  auto sum = mul_add(x, log2_e, rounder), n = sum - rounder;
  exponent = bits_of(sum);
  return mul_add(n, -ln2_lo<T>, mul_add(n, -ln2_hi<T>, x));
}

template <class T, int N>
JO_FN Vec<T, N> exp_near_zero(const Vec<T, N>& r) {
  return mul_add(mul_add(exp_poly(r), r, 1), r, 1);
}
template <class T, int N>
JO_FN Vec<T, N> expm1_near_zero(const Vec<T, N>& r) {
  return mul_add(exp_poly(r), r * r, r);
}

// 2^n, given n + bias in the low bits.
template <class T, int N>
JO_FN Vec<T, N> power_of_two(const Vec<UnsignedOf<T>, N>& exponent) {
  return bit_cast<T>(exponent << Format<T>::fraction_bits);
}

// x 2^n, given the bits of rounder + n + 2 bias. 2^n itself need not be a normal number.
template <class T, int N>
JO_FN Vec<T, N> scale(const Vec<T, N>& x, const Vec<UnsignedOf<T>, N>& exponent) {
#if defined(JO_SIMD_X86) && defined(__AVX512VL__)
  Vec<T, N> r;
  if constexpr (is_pair<T, N>) {
    r.raw.lo = scale(x.raw.lo, exponent.raw.lo), r.raw.hi = scale(x.raw.hi, exponent.raw.hi);
    return r;
  } else if constexpr (is_register<T, N>) {
    const auto n = bit_cast<T>(exponent) - (Format<T>::rounder + 2 * Format<T>::bias);
    JO_FLOAT_BINARY("scalef", r.raw, x.raw, n.raw);
    return r;
  }
#endif
  auto half = exponent >> 1;
  return x * power_of_two<T>(half) * power_of_two<T>(exponent - half);
}

template <class T, int N>
JO_FN Vec<T, N> exp_clamp(const Vec<T, N>& x) {
  return at_most(at_least(x, by_type<T>(-105, -747)), by_type<T>(90, 711));
}

// exp(x) 2^Shift
template <int Shift, class T, int N>
JO_FN Vec<T, N> exp_shifted(const Vec<T, N>& x) {
  Vec<UnsignedOf<T>, N> exponent;
  auto r = exp_reduce<2 * Format<T>::bias + Shift>(exp_clamp(x), exponent);
  return scale(exp_near_zero(r), exponent);
}

// exp(x + tail), where the tail is the rounding error of x. It is ignored if x is out of range.
template <class T, int N>
JO_FN Vec<T, N> exp_of_sum(const Vec<T, N>& x, const Vec<T, N>& tail) {
  Vec<UnsignedOf<T>, N> exponent;
  auto clamped = exp_clamp(x);
  auto r = exp_reduce<2 * Format<T>::bias>(clamped, exponent) + select(clamped == x, tail, 0);
  return scale(1 + expm1_near_zero(r), exponent);
}

}  // namespace detail::math

template <class T, int N>
JO_FN Vec<T, N> exp(const Vec<T, N>& x) {
  return detail::math::exp_shifted<0>(x);
}

// exp(x) for x <= 0, as in a softmax, in two thirds of the instructions. At the clamp 2^n is 0.
template <class T, int N>
JO_FN Vec<T, N> exp_nonpositive(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<detail::UnsignedOf<T>, N> exponent;
  auto r = exp_reduce<Format<T>::bias>(detail::at_least(x, by_type<T>(-88, -709)), exponent);
  return exp_near_zero(r) * power_of_two<T>(exponent);
}

template <class T, int N>
JO_FN Vec<T, N> exp2(const Vec<T, N>& x) {
  using namespace detail::math;
  constexpr T rounder = Format<T>::rounder + 2 * Format<T>::bias;
  auto c = detail::at_most(detail::at_least(x, by_type<T>(-151, -1076)), by_type<T>(129, 1025));
  auto sum = c + rounder, r = c - (sum - rounder);
  return scale(fma(exp2_poly(r), r, 1), bits_of(sum));
}

template <class T, int N>
JO_FN Vec<T, N> expm1(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<detail::UnsignedOf<T>, N> exponent;
  auto c = detail::at_most(detail::at_least(x, -40), by_type<T>(89, 710));
  auto r = exp_reduce<Format<T>::bias - 1>(c, exponent);
  // Half the result is computed, since 2^n can overflow where the result does not.
  auto half = power_of_two<T>(exponent);
  return select(abs(x) < 0x1p-60, x, 2 * fma(half, expm1_near_zero(r), half - 0.5));
}

// 1 / (1 + exp(-x))
template <class T, int N>
JO_FN Vec<T, N> sigmoid(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<detail::UnsignedOf<T>, N> exponent;
  // At the upper clamp 2^n is infinite, which gives 0 where the true result is subnormal.
  auto c = detail::at_most(detail::at_least(-x, -40), by_type<T>(89, 710));
  auto r = exp_reduce<Format<T>::bias>(c, exponent);
  return 1 / fma(exp_near_zero(r), power_of_two<T>(exponent), 1);
}

}  // namespace jo
