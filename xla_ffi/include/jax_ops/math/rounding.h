// Rounding to integers, and the remainder.
#pragma once

#include "jax_ops/math/basic.h"

namespace jo {
namespace detail::math {

enum class Toward { even, down, up, zero };

template <Toward Mode, class T, int N>
JO_FN Vec<T, N> to_integer(const Vec<T, N>& x) {
  constexpr T integral = Format<T>::integral;
  Vec<T, N> r;
  if constexpr (is_pair<T, N>) {
    r = concat(to_integer<Mode>(low(x)), to_integer<Mode>(high(x)));
#if defined(JO_SIMD_X86) && defined(__SSE4_1__)
#if defined(__AVX512VL__)
#define JO_ROUND(neon, x86) JO_FLOAT_UNARY("rndscale", " $" #x86 ",", r.raw, x.raw)
#else
#define JO_ROUND(neon, x86) JO_FLOAT_UNARY("round", " $" #x86 ",", r.raw, x.raw)
#endif
#elif defined(JO_SIMD_NEON)
#define JO_ROUND(neon, x86) JO_FLOAT_UNARY("rint" #neon, "", r.raw, x.raw)
#endif
#if defined(JO_ROUND)
  } else if constexpr (!is_register<T, N>) {
    r = low(to_integer<Mode>(concat(x, x)));
  } else if constexpr (Mode == Toward::even) {
    JO_ROUND(n, 8)
  } else if constexpr (Mode == Toward::down) {
    JO_ROUND(m, 9)
  } else if constexpr (Mode == Toward::up) {
    JO_ROUND(p, 10)
  } else {
    JO_ROUND(z, 11)
    (void)integral;
#undef JO_ROUND
#else
  } else {
    auto a = abs(x);
    r = select(a < integral, a + integral - integral, a);
    if constexpr (Mode == Toward::zero) r = select(r > a, r - 1, r);
    r = times_sign(r, x);
    if constexpr (Mode == Toward::down) r = select(r > x, r - 1, r);
    if constexpr (Mode == Toward::up) r = copysign(select(r < x, r + 1, r), x);
#endif
  }
  return r;
}

inline float libm_fmod(float a, float b) { return __builtin_fmodf(a, b); }
inline double libm_fmod(double a, double b) { return __builtin_fmod(a, b); }

}  // namespace detail::math

// Halves go to the even neighbour.
template <class T, int N>
JO_FN Vec<T, N> round(const Vec<T, N>& x) {
  return detail::math::to_integer<detail::math::Toward::even>(x);
}
template <class T, int N>
JO_FN Vec<T, N> floor(const Vec<T, N>& x) {
  return detail::math::to_integer<detail::math::Toward::down>(x);
}
template <class T, int N>
JO_FN Vec<T, N> ceil(const Vec<T, N>& x) {
  return detail::math::to_integer<detail::math::Toward::up>(x);
}
template <class T, int N>
JO_FN Vec<T, N> trunc(const Vec<T, N>& x) {
  return detail::math::to_integer<detail::math::Toward::zero>(x);
}

// The remainder with the sign of x. It is exact.
template <class T, int N>
JO_FN Vec<T, N> fmod(const Vec<T, N>& x, const Vec<T, N>& y) {
  using namespace detail::math;
  using F = Format<T>;
  auto a = abs(x), b = abs(y), q = trunc(a / b);
  // Rounding can leave q one too large, but the fused remainder is exact even then.
  auto r = fma(-q, b, a);
  r = copysign(select(r < 0, r + b, r), x);
  auto easy = (q < F::integral) & (b > F::smallest * F::integral) & (b <= F::largest);
  return patch<T, N>(r, !(easy & detail::has_fma), libm_fmod, x, y);
}

}  // namespace jo
