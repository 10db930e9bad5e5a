// Functions of a number's sign, order and class, and the tools that the other functions share.
#pragma once

#include "jax_ops/simd.h"

namespace jo {
namespace detail::math {

template <class T>
struct Format {
  static_assert(is_float<T>, "this function needs float or double lanes; see jo::convert");
  using Bits = UnsignedOf<T>;
  static constexpr bool single = sizeof(T) == 4;
  static constexpr int fraction_bits = single ? 23 : 52;
  static constexpr int bias = single ? 127 : 1023;
  static constexpr Bits sign_bit = Bits(1) << (8 * sizeof(T) - 1);
  static constexpr Bits infinity_bits = Bits(2 * bias + 1) << fraction_bits;
  static constexpr T smallest = single ? 0x1p-126 : 0x1p-1022;
  static constexpr T largest = single ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  // From here up every value is an integer.
  static constexpr T integral = single ? 0x1p23 : 0x1p52;
  // Adding this rounds a small value to an integer, which the sum's low bits then hold.
  static constexpr T rounder = integral + integral / 2;
};

template <class T>
JO_FN T infinity() {
  return copy_bits<T>(Format<T>::infinity_bits);
}
template <class T>
JO_FN T not_a_number() {
  return copy_bits<T>(Format<T>::infinity_bits | Format<T>::infinity_bits >> 1);
}

// The first constant for float, the second for double.
template <class T>
JO_FN constexpr T by_type(double for_float, double for_double) {
  return T(Format<T>::single ? for_float : for_double);
}

template <class T, int N>
JO_FN Vec<UnsignedOf<T>, N> bits_of(const Vec<T, N>& x) {
  return bit_cast<UnsignedOf<T>>(x);
}

// x, negated in the lanes where y has its sign bit set.
template <class T, int N>
JO_FN Vec<T, N> times_sign(const Vec<T, N>& x, const Vec<T, N>& y) {
  return bit_cast<T>(bits_of(x) ^ (bits_of(y) & Format<T>::sign_bit));
}

template <class T, int N, class... C>
JO_FN Vec<T, N> two_chains(const Vec<T, N>& x, const Vec<T, N>& square, const Vec<T, N>& high,
                           const Vec<T, N>& low, T next, C... rest) {
  if constexpr (sizeof...(C) == 0) {
    return mul_add(mul_add(high, x, low), x, next);
  } else {
    return two_chains<T, N>(x, square, low, mul_add(high, square, next), rest...);
  }
}

// Coefficients come highest order first. The polynomials of exp and log for doubles are two chains
// in x^2 up to their last term, which halves the wait. Longer ones, as atan's, would lose accuracy.
template <class T, int N, class... C>
JO_FN Vec<T, N> horner(const Vec<T, N>& x, T first, C... rest) {
  constexpr int count = sizeof...(C);
  if constexpr (sizeof(T) == 8 && count >= 6 && count <= 10) {
    return two_chains<T, N>(x, x * x, first, rest...);
  } else {
    Vec<T, N> sum = first;
    ((sum = mul_add(sum, x, rest)), ...);
    return sum;
  }
}

// a * b - product, where product is the rounded a * b.
template <class T, int N>
JO_FN Vec<T, N> product_error(const Vec<T, N>& a, const Exactly<Vec<T, N>>& b,
                              const Vec<T, N>& product) {
  if constexpr (has_fma) {
    return mul_add(a, b, -product);
  } else {
    // Dekker's product. The halves are cut by a mask, which cannot overflow.
    constexpr auto upper = ~UnsignedOf<T>(0) << (Format<T>::single ? 12 : 27);
    auto a1 = bit_cast<T>(bits_of(a) & upper), a2 = a - a1;
    auto b1 = bit_cast<T>(bits_of(b) & upper), b2 = b - b1;
    return a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2;
  }
}

#if !defined(JO_SIMD_DEVICE)
template <class T>
__attribute__((noinline, cold)) void call_where(T (*f)(T, T), const SignedOf<T>* mask, const T* a,
                                                const T* b, T* result, int n) {
  for (int i = 0; i < n; ++i) {
    if (mask[i]) result[i] = f(a[i], b[i]);
  }
}

// The result, with f(a, b) in the rare lanes that the vector code cannot serve.
template <class T, int N>
JO_FN Vec<T, N> patch(const Vec<T, N>& result, const Mask<T, N>& rare, T (*f)(T, T),
                      const Vec<T, N>& a, const Vec<T, N>& b) {
  if (__builtin_expect(!rare.any(), 1)) return result;
  SignedOf<T> mask[N];
  T values[3][N];
  rare.bits.store(mask), a.store(values[0]), b.store(values[1]), result.store(values[2]);
  call_where(f, mask, values[0], values[1], values[2], N);
  return Vec<T, N>::load(values[2]);
}
#endif

}  // namespace detail::math

template <class T, int N>
JO_FN Vec<T, N> abs(const Vec<T, N>& x) {
  using namespace detail::math;
#if !defined(JO_SIMD_DEVICE)
  // GCC would take a single number's bits through an integer register.
  if constexpr (N == 1 && detail::is_same<T, float>) return __builtin_fabsf(x[0]);
  if constexpr (N == 1 && detail::is_same<T, double>) return __builtin_fabs(x[0]);
#endif
  if constexpr (detail::is_float<T>) {
    return bit_cast<T>(bits_of(x) & ~Format<T>::sign_bit);
  } else {
    return select(x < 0, -x, x);
  }
}

template <class T, int N>
JO_FN Vec<T, N> min(const Vec<T, N>& a, const Vec<T, N>& b) {
  return detail::extreme<false>(a, b);
}
template <class T, int N>
JO_FN Vec<T, N> max(const Vec<T, N>& a, const Vec<T, N>& b) {
  return detail::extreme<true>(a, b);
}

// -1 or 1; a zero or a NaN is returned as it is.
template <class T, int N>
JO_FN Vec<T, N> sign(const Vec<T, N>& x) {
  return select(x > 0, 1, select(x < 0, -1, x));
}

template <class T, int N>
JO_FN Vec<T, N> copysign(const Vec<T, N>& magnitude, const Vec<T, N>& sign) {
  return detail::math::times_sign(abs(magnitude), sign);
}

template <class T, int N>
JO_FN Mask<T, N> isnan(const Vec<T, N>& x) {
  return x != x;
}
template <class T, int N>
JO_FN Mask<T, N> isinf(const Vec<T, N>& x) {
  return abs(x) > detail::math::Format<T>::largest;
}
template <class T, int N>
JO_FN Mask<T, N> isfinite(const Vec<T, N>& x) {
  return abs(x) <= detail::math::Format<T>::largest;
}
template <class T, int N>
JO_FN Mask<T, N> signbit(const Vec<T, N>& x) {
  return bit_cast<detail::SignedOf<T>>(x) < 0;
}

}  // namespace jo
