// Logarithms. Each writes x = 2^e (1 + f) with 1 + f between sqrt(1/2) and sqrt(2), and then
// log(1 + f) = f + tail.
#pragma once

#include "jax_ops/math/exp.h"

namespace jo {
namespace detail::math {

// Returns f, for a positive normal x.
template <class T, int N>
JO_FN Vec<T, N> log_reduce_normal(const Vec<T, N>& x, Vec<T, N>& e) {
  using F = Format<T>;
  constexpr auto fraction = (UnsignedOf<T>(1) << F::fraction_bits) - 1;
  const auto root_half = copy_bits<UnsignedOf<T>>(T(0.7071067811865476));
  auto offset = bits_of(x) - root_half;
  if constexpr (F::single) {
    e = cast<T>(bit_cast<int32_t>(offset) >> F::fraction_bits);
  } else {
    // Before AVX-512, x86 can neither convert 64-bit integers nor shift them with their sign.
    auto biased = offset >> F::fraction_bits ^ (copy_bits<uint64_t>(F::integral) | 2048);
    e = bit_cast<T>(biased) - (F::integral + 2048);
  }
  return bit_cast<T>((offset & fraction) + root_half) - 1;
}

// The same for any x. Where the logarithm is not finite, e is that logarithm and f is finite.
template <class T, int N>
JO_FN Vec<T, N> log_reduce(const Vec<T, N>& x, Vec<T, N>& e) {
  using F = Format<T>;
  if (__builtin_expect(((x >= F::smallest) & (x <= F::largest)).all(), 1)) {
    return log_reduce_normal(x, e);
  }
  auto tiny = x < F::smallest;
  auto f = log_reduce_normal(select(tiny, x * F::integral, x), e);
  e = select(tiny, e - F::fraction_bits, select(x <= F::largest, e, x));
  e = select(x == 0, -infinity<T>(), select(x < 0, not_a_number<T>(), e));
  return f;
}

template <class T, int N>
JO_FN Vec<T, N> log_tail(const Vec<T, N>& f) {
  if constexpr (Format<T>::single) {
    return f * f * log_poly(f);
  } else {
    // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    auto s = f / (2 + f), z = s * s;
    return s * mul_add(z, atanh_poly(z), -f);
  }
}

template <class T, int N>
JO_FN Vec<T, N> log_combine(const Vec<T, N>& e, const Vec<T, N>& f, const Vec<T, N>& tail) {
  return mul_add(e, ln2_hi<T>, f + mul_add(e, ln2_lo<T>, tail));
}

}  // namespace detail::math

template <class T, int N>
JO_FN Vec<T, N> log(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> e, f = log_reduce(x, e);
  return log_combine(e, f, log_tail(f));
}

template <class T, int N>
JO_FN Vec<T, N> log2(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> e, f = log_reduce(x, e);
  constexpr T excess = 0.44269504088896340736;  // log2(e) - 1
  return e + (f + fma(f, excess, log_tail(f) * log2_e));
}

template <class T, int N>
JO_FN Vec<T, N> log10(const Vec<T, N>& x) {
  using namespace detail::math;
  // log10(2) in two parts, and log10(e) as 1/2 - deficit.
  constexpr T hi = by_type<T>(0x1.344p-2, 0x1.34413509f7p-2);
  constexpr T lo = by_type<T>(0x1.3509f8p-18, 0x1.3fde623e2566bp-43);
  constexpr T log10_e = 0.43429448190325182765, deficit = 0.06570551809674817235;
  Vec<T, N> e, f = log_reduce(x, e);
  auto small = fma(log_tail(f), log10_e, fma(f, -deficit, e * lo));
  return fma(e, hi, fma(f, 0.5, small));
}

template <class T, int N>
JO_FN Vec<T, N> log1p(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> u = 1 + x, e, f = log_reduce(u, e);
  // To first order, this gives back what the rounding of u lost.
  auto lost = select(isfinite(e), (x - (u - 1)) / u, 0);
  return select(u == 1, x, log_combine(e, f, log_tail(f) + lost));
}

}  // namespace jo
