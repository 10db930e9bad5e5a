// The logarithm of the gamma function, its derivatives, and the Hurwitz zeta function.
//
// lgamma and digamma have one polynomial on [1, 3], with their zeros as factors. Smaller arguments
// step up into that interval, larger ones use Stirling's form, and negative ones are reflected.
#pragma once

#include "jax_ops/math/polynomials.h"

#if defined(JO_SIMD_DEVICE)
#include "jax_ops/math/cuda.h"
#else
#include "jax_ops/math/power.h"
#endif

namespace jo {
namespace detail::math {

// sin(pi r) / pi, for |r| <= 1/2.
template <class T, int N>
JO_FN Vec<T, N> sin_pi_over_pi(const Vec<T, N>& r) {
  auto z = r * r;
  return mul_add(r * z, sin_pi_poly(z), r);
}

// zeta(s, q) for s > 1 and q > 0: some terms of the sum, and the rest by Euler and Maclaurin.
// Terms are taken relative to the first, so that they neither vanish early nor depend on how q + k
// rounds. This is too long to inline.
template <class T, int N>
JO_HOST_DEVICE __attribute__((noinline)) Vec<T, N> zeta_positive(const Vec<T, N>& s,
                                                                 const Vec<T, N>& q) {
  constexpr int terms = Format<T>::single ? 4 : 9, corrections = Format<T>::single ? 6 : 12;
  // B(2 j) / (2 j)!, of the Bernoulli numbers B.
  constexpr double bernoulli[] = {
      1.0 / 12,
      -1.0 / 720,
      1.0 / 30240,
      -1.0 / 1209600,
      1.0 / 47900160,
      -691.0 / 1307674368000,
      1.0 / 74724249600,
      -3617.0 / 10670622842880000.0,
      43867.0 / 5109094217170944000.0,
      -174611.0 / 802857662698291200000.0,
      77683.0 / 14101100039391805440000.0,
      -236364091.0 / 1693824136731743669452800000.0,
  };
  Vec<T, N> head = 0;
  for (int k = terms - 1; k > 0; --k) head += exp(-s * log1p(k / q));

  const auto inverse = 1 / (q + terms), weight = exp((1 - s) * log1p(terms / q));
  Vec<T, N> series = 0;
  for (int j = corrections; j > 0; --j) {
    series = mul_add(series, (s + (2 * j - 1)) * inverse * (s + 2 * j) * inverse, bernoulli[j - 1]);
  }
  const auto tail = mul_add(mul_add(series, s * inverse, 0.5), inverse, 1 / (s - 1));
  return pow(q, 1 - s) * ((1 + head) / q + select(weight == 0, 0, weight * tail));
}

}  // namespace detail::math

// log |gamma(x)|
template <class T, int N>
JO_FN Vec<T, N> lgamma(const Vec<T, N>& x) {
  using namespace detail::math;
  const auto negative = x < 0;
  const auto a = select(negative, 1 - x, x), log_a = log(a);
  const auto small = a < 1;
  const auto t = a - select(small, 1, 2);
  const auto near = (select(small, a, a - 1) * t + 0) * lgamma_poly(t) - select(small, log_a, 0);
  const auto inverse = 1 / a;
  constexpr double offset = 0.41893853320467274178;  // (log(2 pi) - 1) / 2
  const auto far = fma(a - 0.5, log_a - 1, fma(inverse, stirling_poly(inverse * inverse), offset));
  auto y = select(a < 3, near, far);
  if (negative.any()) {
    // gamma(x) gamma(1 - x) = pi / sin(pi x)
    const auto whole = round(x), reflected = -log(abs(sin_pi_over_pi(x - whole))) - y;
    y = select(negative, select(x == whole, infinity<T>(), reflected), y);
  }
  return y;
}

// The derivative of lgamma.
template <class T, int N>
JO_FN Vec<T, N> digamma(const Vec<T, N>& x) {
  using namespace detail::math;
  constexpr T root = by_type<T>(0x1.762d86p+0, 0x1.762d86356be3fp+0);
  constexpr T root_error = by_type<T>(0x1.ab5f2p-27, 0x1.b86a722197829p-54);
  const auto reflects = x <= 0;
  const auto a = select(reflects, 1 - x, x), inverse = 1 / a, z = inverse * inverse;
  const auto small = a < 1;
  const auto past_root = a - select(small, root - 1, root) - root_error;
  const auto near = past_root * digamma_poly(a - select(small, 1, 2)) / select(small, a + 1, a);
  const auto far = log(a) - fma(z, digamma_far_poly(z), 0.5 * inverse);
  auto y = select(a < 3, near - select(small, inverse, 0), far);
  if (reflects.any()) {
    // digamma(x) = digamma(1 - x) - pi cot(pi x)
    const auto r = x - round(x), cosine = 3.141592653589793 * sin_pi_over_pi(0.5 - abs(r));
    const auto at_pole = select(x == 0, -1 / x, not_a_number<T>());
    y = select(reflects, select(r == 0, at_pole, y - cosine / sin_pi_over_pi(r)), y);
  }
  return y;
}

// The sum of (q + k)^-s over k = 0, 1, 2, ...
template <class T, int N>
JO_FN Vec<T, N> zeta(const Vec<T, N>& s, const Vec<T, N>& q) {
  using namespace detail::math;
  const auto reflects = q <= 0;
  auto y = zeta_positive(s, select(reflects, q - floor(q), q));
  y = select(q == infinity<T>(), 0, y);
  y = select((s > 1) & isfinite(s), y, not_a_number<T>());
  if (reflects.any()) {
    // So far y has the terms with q + k > 0. The others are a difference of two such sums.
    const auto even = s - 2 * floor(s * 0.5) == 0;
    const auto others = zeta_positive(s, ceil(q) - q) - zeta_positive(s, 1 - q);
    const auto at_pole = select(even, infinity<T>(), not_a_number<T>());
    const auto sum = select(q == floor(q), at_pole, y + select(even, others, -others));
    y = select(reflects, select(s == floor(s), sum, not_a_number<T>()), y);
  }
  return select(s == 1, infinity<T>(), y);
}

// Derivative number n of digamma, which is (-1)^(n + 1) n! zeta(n + 1, x) for n > 0.
template <class T, int N>
JO_FN Vec<T, N> polygamma(const Vec<T, N>& n, const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> factor = -1;
  // 171! overflows.
  for (int k = 1; k <= 171 && (n >= k).any(); ++k) factor *= select(n >= k, -k, 1);
  auto y = factor * zeta(n + 1, x);
  if ((n == 0).any()) y = select(n == 0, digamma(x), y);
  return select((n >= 0) & (n == floor(n)), y, not_a_number<T>());
}

}  // namespace jo
