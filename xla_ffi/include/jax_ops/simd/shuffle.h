// Operations that move values between lanes.
#pragma once

#include "jax_ops/simd/vec.h"

namespace jo {
namespace detail {

template <int... I>
struct Indices {
  using Doubled = Indices<I..., (I + int(sizeof...(I)))...>;
};
template <int N>
struct IotaImpl {
  using type = typename IotaImpl<N / 2>::type::Doubled;
};
template <>
struct IotaImpl<1> {
  using type = Indices<0>;
};
template <int N>
using Iota = typename IotaImpl<N>::type;

// Lane i of the result is lane Start + (i / 2) * PairStep + (i % 2) * OddStep of a followed by b.
// That covers every pattern needed here. All three vectors are compiler vectors.
template <int Start, int PairStep, int OddStep, class T, int N, int... I>
JO_FN Vec<T, sizeof...(I)> shuffle(const Vec<T, N>& a, const Vec<T, N>& b, Indices<I...>) {
  Vec<T, sizeof...(I)> r;
#define JO_LANE (Start + I / 2 * PairStep + I % 2 * OddStep)
#if JO_HAS_BUILTIN(__builtin_shufflevector) && !defined(__CUDACC__)
  r.raw = __builtin_shufflevector(a.raw, b.raw, JO_LANE...);
#else
  r.raw = Raw<T, sizeof...(I)>{(JO_LANE < N ? a[JO_LANE % N] : b[JO_LANE % N])...};
#endif
#undef JO_LANE
  return r;
}

template <int Which, class T, int N>
JO_FN Vec<T, N / 2> half_of(const Vec<T, N>& v) {
  if constexpr (is_pair<T, N>) {
    return Which ? v.raw.hi : v.raw.lo;
  } else if constexpr (N == 2) {
    return v[Which];
  } else {
    return shuffle<Which * N / 2, 2, 1>(v, v, Iota<N / 2>());
  }
}
template <class T, int N>
JO_FN Vec<T, N / 2> low(const Vec<T, N>& v) {
  return half_of<0>(v);
}
template <class T, int N>
JO_FN Vec<T, N / 2> high(const Vec<T, N>& v) {
  return half_of<1>(v);
}

template <class T, int N>
JO_FN Vec<T, 2 * N> concat(const Vec<T, N>& lo, const Vec<T, N>& hi) {
  Vec<T, 2 * N> r;
  if constexpr (is_pair<T, 2 * N>) {
    r.raw.lo = lo, r.raw.hi = hi;
  } else if constexpr (N == 1) {
    r.raw = Raw<T, 2>{lo.raw, hi.raw};
  } else {
    r = shuffle<0, 2, 1>(lo, hi, Iota<2 * N>());
  }
  return r;
}

template <class T, int N, int... I>
JO_FN Vec<T, N> iota(Indices<I...>) {
  const T values[] = {T(I)...};
  return Vec<T, N>::load(values);
}

// Whether any lane of a mask's bits is set.
template <class T, int N>
JO_FN bool any_set(const Vec<T, N>& v) {
  if constexpr (N == 1) {
    return v.raw != 0;
  } else if constexpr (!is_pair<T, N> && sizeof(v) <= 8) {
    return copy_bits<UnsignedOf<Vec<T, N>>>(v.raw) != 0;
#if defined(JO_SIMD_X86)
  } else if constexpr (is_register<T, N> && sizeof(v) <= 32) {
    int signs;
    __asm__(JO_X86_UNARY("pmovmskb") : "=r"(signs) : "x"(v.raw));
    return signs != 0;
  } else if constexpr (is_register<T, N>) {
    uint16_t set;
    __asm__("vptestmd %1, %1, %0" : "=k"(set) : "v"(v.raw));
    return set != 0;
#endif
  } else {
    return any_set(low(v) | high(v));
  }
}

}  // namespace detail

template <class T, int N>
JO_FN Vec<T, N> Vec<T, N>::iota() {
  return detail::iota<T, N>(detail::Iota<N>());
}

// The first and the last N / 2 lanes.
template <class T, int N>
JO_FN Vec<T, N / 2> low_half(const Vec<T, N>& v) {
  return detail::low(v);
}
template <class T, int N>
JO_FN Vec<T, N / 2> high_half(const Vec<T, N>& v) {
  return detail::high(v);
}

// lo followed by hi becomes a[0], b[0], a[1], b[1], ...
template <class T, int N>
JO_FN void interleave(Vec<T, N> a, Vec<T, N> b, Vec<T, N>& lo, Vec<T, N>& hi) {
  if constexpr (N == 1) {
    lo = a, hi = b;
  } else if constexpr (detail::is_pair<T, N>) {
    interleave(a.raw.lo, b.raw.lo, lo.raw.lo, lo.raw.hi);
    interleave(a.raw.hi, b.raw.hi, hi.raw.lo, hi.raw.hi);
  } else {
    lo = detail::shuffle<0, 1, N>(a, b, detail::Iota<N>());
    hi = detail::shuffle<N / 2, 1, N>(a, b, detail::Iota<N>());
  }
}

// The inverse: the even and the odd lanes of lo followed by hi.
template <class T, int N>
JO_FN void deinterleave(Vec<T, N> lo, Vec<T, N> hi, Vec<T, N>& even, Vec<T, N>& odd) {
  if constexpr (N == 1) {
    even = lo, odd = hi;
  } else if constexpr (detail::is_pair<T, N>) {
    deinterleave(lo.raw.lo, lo.raw.hi, even.raw.lo, odd.raw.lo);
    deinterleave(hi.raw.lo, hi.raw.hi, even.raw.hi, odd.raw.hi);
  } else {
    even = detail::shuffle<0, 4, 2>(lo, hi, detail::Iota<N>());
    odd = detail::shuffle<1, 4, 2>(lo, hi, detail::Iota<N>());
  }
}

}  // namespace jo
