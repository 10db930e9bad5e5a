// The error function, its complement and its inverse.
#pragma once

#include "jax_ops/math/power.h"

namespace jo {

template <class T, int N>
JO_FN Vec<T, N> erfc(const Vec<T, N>& x) {
  using namespace detail::math;
  auto a = detail::at_most(abs(x), by_type<T>(10.2, 27.4)), square = a * a;
  // The factor 1 + 2 a makes the polynomial nearly flat, so errors in its argument hardly matter.
  auto ratio = (erfc_poly(fma(a / (a + 3), 2, -1)) + 1) / fma(a, 2, 1);
  Vec<detail::UnsignedOf<T>, N> exponent;
  auto r = exp_reduce<2 * Format<T>::bias>(-square, exponent) - product_error(a, a, square);
  auto value = scale(fma(ratio, expm1_near_zero(r), ratio), exponent);
  return select(x < 0, 2 - value, value);
}

template <class T, int N>
JO_FN Vec<T, N> erf(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> a = abs(x), tail;
  if constexpr (Format<T>::single) {
    // The fourth root of erfc is smooth enough for a short polynomial, which saves an exponential.
    auto root = erf_tail_poly(detail::at_most(a, 4) - 1), square = root * root;
    tail = fma(-square, square, 1);
  } else {
    tail = 1 - erfc(a);
  }
  auto excess = erf_poly(a * a), head = fma(a, excess, a);
  // On its own, the product could be flushed to zero.
  if constexpr (!detail::has_fma) head = select(a < 0x1p-60, a * (1 + excess), head);
  return times_sign(select(a < 1, head, tail), x);
}

// Polynomials in w = -log(1 - x^2), a change of variable that is due to Mike Giles.
template <class T, int N>
JO_FN Vec<T, N> erfinv(const Vec<T, N>& x) {
  using namespace detail::math;
  Vec<T, N> u = detail::has_fma ? fma(-x, x, 1) : (1 - x) * (1 + x), e, f = log_reduce_normal(u, e);
  auto log_u = fma(e, 1 / log2_e, f + log_tail(f));
  auto ratio = erfinv_poly(-3.125 - log_u);
  // w < 6.25, which holds for 99.9% of uniform arguments.
  auto central = u > 0.00193045414;
  if (__builtin_expect(!central.all(), 0)) {
    auto root = sqrt(-log_u), tail = erfinv_tail_poly(root - 3.25);
    if constexpr (!Format<T>::single) tail = select(root < 4, tail, erfinv_far_poly(root - 5));
    tail = select(u > 0, tail, select(u == 0, infinity<T>(), not_a_number<T>()));
    ratio = select(central, ratio, tail);
  }
  return x * ratio;
}

}  // namespace jo
