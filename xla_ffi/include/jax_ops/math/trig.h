// Trigonometric functions and their inverses.
#pragma once

#include "jax_ops/math/power.h"

namespace jo {
namespace detail::math {

inline constexpr double half_pi = 0x1.921fb54442d18p+0;
template <class T>
inline constexpr T half_pi_error = by_type<T>(-0x1.777a5cp-25, 0x1.1a62633145c07p-54);

// Writes a = n pi / 2 + r and returns r, with n in the low bits of `quadrant`. The parts of pi / 2
// are long enough up to trig_limit; larger arguments go to libm.
template <class T, int N>
JO_FN Vec<T, N> trig_reduce(const Vec<T, N>& a, Vec<UnsignedOf<T>, N>& quadrant) {
  auto sum = mul_add(a, 1 / half_pi, Format<T>::rounder), n = sum - Format<T>::rounder;
  quadrant = bits_of(sum);
  if constexpr (!Format<T>::single) {
    // The first three parts have 33 bits, so their products are exact.
    auto first = mul_add(n, -0x1.921fb544p+0, a), part = n * 0x1.0b4611a6p-34, r = first - part;
    return r + mul_add(n, -0x1.b839a252049c1p-104, mul_add(n, -0x1.3198a2ep-69, first - r - part));
  } else if constexpr (has_fma) {
    return mul_add(n, 0x1.ee59dap-50, mul_add(n, -half_pi_error<T>, mul_add(n, -half_pi, a)));
  } else {
    auto m = cast<double>(n);
    return cast<float>(cast<double>(a) - m * 0x1.921fb544p+0 - m * 0x1.0b4611a626331p-34);
  }
}
template <class T>
inline constexpr T trig_limit = by_type<T>(0x1p16, 0x1p20);

template <class T, int N>
JO_FN Vec<T, N> sin_near_zero(const Vec<T, N>& r) {
  auto z = r * r;
  return mul_add(r * z, sin_poly(z), r);
}
template <class T, int N>
JO_FN Vec<T, N> cos_near_zero(const Vec<T, N>& r) {
  auto z = r * r;
  return mul_add(z, cos_poly(z), 1);
}

template <class T, int N>
JO_FN Mask<T, N> is_odd(const Vec<UnsignedOf<T>, N>& n) {
  return Mask<T, N>(bit_cast<SignedOf<T>>(-(n & 1)));
}

// sin(a + Quarters pi / 2)
template <int Quarters, class T, int N>
JO_FN Vec<T, N> sin_shifted(const Vec<T, N>& a) {
  Vec<UnsignedOf<T>, N> n;
  auto r = trig_reduce(a, n);
  n += Quarters;
  auto value = select(is_odd<T>(n), cos_near_zero(r), sin_near_zero(r));
  return times_sign(value, bit_cast<T>(n << (8 * sizeof(T) - 2)));
}

inline float libm_sin(float x, float) { return __builtin_sinf(x); }
inline float libm_cos(float x, float) { return __builtin_cosf(x); }
inline float libm_tan(float x, float) { return __builtin_tanf(x); }
inline double libm_sin(double x, double) { return __builtin_sin(x); }
inline double libm_cos(double x, double) { return __builtin_cos(x); }
inline double libm_tan(double x, double) { return __builtin_tan(x); }

// asin(a) where a <= 1/2, and asin(sqrt((1 - a) / 2)) = acos(a) / 2 elsewhere.
template <class T, int N>
JO_FN Vec<T, N> asin_reduced(const Vec<T, N>& a, const Mask<T, N>& small) {
  auto z = select(small, a * a, mul_add(a, -0.5, 0.5)), s = select(small, a, sqrt(z));
  return mul_add(s * z, asin_poly(z), s);
}

// turns * pi / 2 + angle, for 0, 1 or 2 turns.
template <class T, int N>
JO_FN Vec<T, N> add_quarters(const Vec<T, N>& turns, const Vec<T, N>& angle) {
  return mul_add(turns, half_pi, mul_add(turns, half_pi_error<T>, angle));
}

template <class T, int N>
JO_FN Vec<T, N> atan_below_one(const Vec<T, N>& s) {
  auto z = s * s;
  return mul_add(s * z, atan_poly(z), s);
}

}  // namespace detail::math

template <class T, int N>
JO_FN Vec<T, N> sin(const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = abs(x);
  return patch<T, N>(times_sign(sin_shifted<0>(a), x), a > trig_limit<T>, libm_sin, x, x);
}

template <class T, int N>
JO_FN Vec<T, N> cos(const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = abs(x);
  return patch<T, N>(sin_shifted<1>(a), a > trig_limit<T>, libm_cos, x, x);
}

template <class T, int N>
JO_FN Vec<T, N> tan(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<detail::UnsignedOf<T>, N> n;
  auto a = abs(x), r = trig_reduce(a, n), s = sin_near_zero(r), c = cos_near_zero(r);
  auto odd = is_odd<T>(n);
  auto value = times_sign(select(odd, -c, s) / select(odd, s, c), x);
  return patch<T, N>(value, a > trig_limit<T>, libm_tan, x, x);
}

template <class T, int N>
JO_FN Vec<T, N> asin(const Vec<T, N>& x) {
  using namespace detail::math;
  auto small = abs(x) <= 0.5;
  auto r = asin_reduced(abs(x), small);
  return times_sign(select(small, r, fma(r, -2, half_pi) + half_pi_error<T>), x);
}

template <class T, int N>
JO_FN Vec<T, N> acos(const Vec<T, N>& x) {
  using namespace detail::math;
  auto small = abs(x) <= 0.5;
  auto r = times_sign(asin_reduced(abs(x), small), x);
  return add_quarters(select(small, 1, select(x < 0, 2, 0)), select(small, -r, r + r));
}

template <class T, int N>
JO_FN Vec<T, N> atan(const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = abs(x);
  auto steep = a > 1;
  auto r = atan_below_one(select(steep, 1 / a, a));
  return times_sign(select(steep, half_pi - (r - half_pi_error<T>), r), x);
}

template <class T, int N>
JO_FN Vec<T, N> atan2(const Vec<T, N>& y, const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = abs(y), b = abs(x);
  auto steep = a > b, left = signbit(x);
  auto ratio = select(steep, b, a) / select(steep, a, b);
  auto r = atan_below_one(select(a == b, select(a == 0, 0, 1), ratio));  // 0 / 0 and inf / inf.
  return times_sign(add_quarters(select(steep, 1, select(left, 2, 0)), select(steep ^ left, -r, r)),
                    y);
}

}  // namespace jo
