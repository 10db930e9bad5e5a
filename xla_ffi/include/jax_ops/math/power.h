// Roots and powers.
#pragma once

#include "jax_ops/math/log.h"
#include "jax_ops/math/rounding.h"

namespace jo {
namespace detail::math {

// a^y for a >= 0, as exp(y log(a)). The exponent reaches 709, so it needs ten more bits than a
// double has: each large term of log(a) = e log(2) + 2 s + 2 s^3 / 3 + ... carries its own error.
template <int N>
JO_FN Vec<double, N> pow_positive(const Vec<double, N>& a, const Vec<double, N>& y) {
  Vec<double, N> e, f = log_reduce(a, e);
  auto d = 2 + f, d_error = 2 - d + f, inverse = 1 / d;
  auto s = f * inverse, sd = s * d;
  auto s_error = (f - sd - product_error(s, d, sd) - s * d_error) * inverse;

  constexpr double two_thirds = 0x1.5555555555555p-1, two_thirds_error = 0x1.5555555555555p-55;
  auto z = s * s, cube = z * s, term = cube * two_thirds;
  auto cube_error = mul_add(product_error(s, s, z), s, product_error(z, s, cube));
  auto rest = mul_add(cube, mul_add(z, pow_poly(z), two_thirds_error),
                      mul_add(cube_error, two_thirds, product_error(cube, two_thirds, term)));
  rest = mul_add(s_error, mul_add(2 * z, 1 + z, 2), mul_add(e, ln2_lo<double>, rest));

  auto whole = e * ln2_hi<double>, first = whole + 2 * s, second = first + term;
  rest += (whole - first + 2 * s) + (first - second + term);
  auto hi = second + rest, lo = second - hi + rest;

  auto product = y * select(isfinite(e), hi, e);
  return exp_of_sum(product, mul_add(y, lo, product_error(y, hi, product)));
}

template <int N>
JO_FN Vec<float, N> pow_positive(const Vec<float, N>& a, const Vec<float, N>& y) {
  Vec<float, N> e;
  auto f = cast<double>(log_reduce(a, e));
  auto exponent = mul_add(f + log_tail(f), log2_e, cast<double>(e)) * cast<double>(y);
  return cast<float>(exp2(exponent));
}

}  // namespace detail::math

template <class T, int N>
JO_FN Vec<T, N> sqrt(const Vec<T, N>& x) {
  using namespace detail;
  [[maybe_unused]] constexpr bool single = math::Format<T>::single;
  Vec<T, N> r;
#if defined(JO_FLOAT_UNARY)
  if constexpr (is_pair<T, N>) {
    r = concat(sqrt(low(x)), sqrt(high(x)));
  } else if constexpr (is_register<T, N>) {
    JO_FLOAT_UNARY("sqrt", "", r.raw, x.raw)
  } else {
    r = low(sqrt(concat(x, x)));  // The scalar builtin would call libm to set errno.
  }
#else
  if constexpr (N > 1) {
    r = concat(sqrt(low(x)), sqrt(high(x)));
  } else {
    r = single ? __builtin_sqrtf(x.raw) : __builtin_sqrt(x.raw);
  }
#endif
  return r;
}

template <class T, int N>
JO_FN Vec<T, N> rsqrt(const Vec<T, N>& x) {
  return 1 / sqrt(x);
}

template <class T, int N>
JO_FN Vec<T, N> cbrt(const Vec<T, N>& x) {
  auto a = abs(x), root = exp2(log2(a) * (1.0 / 3));
  root = fma(a / (root * root) - root, 1.0 / 3, root);  // One Newton step.
  return select((a > 0) & isfinite(a), detail::math::times_sign(root, x), x);
}

template <class T, int N>
JO_FN Vec<T, N> hypot(const Vec<T, N>& x, const Vec<T, N>& y) {
  using namespace detail::math;
  constexpr T limit = by_type<T>(0x1p40, 0x1p400), factor = by_type<T>(0x1p90, 0x1p700);
  auto size = abs(x) + abs(y);
  auto large = size > limit, small = size < 1 / limit;
  auto down = select(large, 1 / factor, select(small, factor, 1));
  auto up = select(large, factor, select(small, 1 / factor, 1));
  auto a = x * down, b = y * down;
  return select(isinf(x) | isinf(y), infinity<T>(), sqrt(fma(a, a, b * b)) * up);
}

template <class T, int N>
JO_FN Vec<T, N> pow(const Vec<T, N>& x, const Vec<T, N>& y) {
  using namespace detail::math;
  auto a = abs(x), r = select((a == 1) & (y == y), 1, pow_positive(a, y));
  auto integer = trunc(y) == y, even = trunc(y * 0.5) == y * 0.5;
  r = select(integer & !even, times_sign(r, x), r);
  r = select((x < 0) & isfinite(x) & !integer, not_a_number<T>(), r);
  return select((y == 0) | (x == 1), 1, r);
}

}  // namespace jo
