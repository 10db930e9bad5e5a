// Arithmetic that needs an instruction of its own, and the reductions built on it.
#pragma once

#include "jax_ops/simd/convert.h"

// Each sets r from registers of T, which is float or double.
#if defined(JO_SIMD_X86)
#define JO_FLOAT_BINARY(name, r, a, b) \
  if constexpr (sizeof(T) == 4) {      \
    JO_X86_BINARY(name "ps", r, a, b); \
  } else {                             \
    JO_X86_BINARY(name "pd", r, a, b); \
  }
#define JO_FLOAT_UNARY(name, immediate, r, a)                      \
  if constexpr (sizeof(T) == 4) {                                  \
    __asm__(JO_X86_UNARY(name "ps" immediate) : "=x"(r) : "x"(a)); \
  } else {                                                         \
    __asm__(JO_X86_UNARY(name "pd" immediate) : "=x"(r) : "x"(a)); \
  }
#elif defined(JO_SIMD_NEON)
#define JO_FLOAT_BINARY(name, r, a, b)                                   \
  if constexpr (sizeof(T) == 4) {                                        \
    __asm__("f" name " %0.4s, %1.4s, %2.4s" : "=w"(r) : "w"(a), "w"(b)); \
  } else {                                                               \
    __asm__("f" name " %0.2d, %1.2d, %2.2d" : "=w"(r) : "w"(a), "w"(b)); \
  }
#define JO_FLOAT_UNARY(name, immediate, r, a)             \
  if constexpr (sizeof(T) == 4) {                         \
    __asm__("f" name " %0.4s, %1.4s" : "=w"(r) : "w"(a)); \
  } else {                                                \
    __asm__("f" name " %0.2d, %1.2d" : "=w"(r) : "w"(a)); \
  }
#endif

namespace jo {
namespace detail {

// a * b + c, rounded once where has_fma and twice elsewhere.
template <class T, int N>
JO_FN Vec<T, N> mul_add(const Vec<T, N>& a, const Exactly<Vec<T, N>>& b,
                        const Exactly<Vec<T, N>>& c) {
  Vec<T, N> r;
  if constexpr (!has_fma || !is_float<T>) {
    r = a * b + c;
  } else if constexpr (is_pair<T, N>) {
    r.raw.lo = mul_add(a.raw.lo, b.raw.lo, c.raw.lo);
    r.raw.hi = mul_add(a.raw.hi, b.raw.hi, c.raw.hi);
  } else if constexpr (N == 1) {
#if defined(JO_SIMD_DEVICE)
    r.raw = sizeof(T) == 4 ? T(::fmaf(a.raw, b.raw, c.raw)) : T(::fma(a.raw, b.raw, c.raw));
#else
    r.raw = sizeof(T) == 4 ? T(__builtin_fmaf(a.raw, b.raw, c.raw))
                           : T(__builtin_fma(a.raw, b.raw, c.raw));
#endif
  } else if constexpr (!is_register<T, N>) {
    r = concat(mul_add(low(a), low(b), low(c)), mul_add(high(a), high(b), high(c)));
  } else {
    // Builtins, not asm, so that the compiler picks the operand order and folds loads and signs.
#if JO_HAS_BUILTIN(__builtin_elementwise_fma) && !defined(__CUDACC__)
    r.raw = __builtin_elementwise_fma(a.raw, b.raw, c.raw);
#elif defined(JO_SIMD_X86) && defined(__FMA__)
    if constexpr (sizeof(r) == 16 && sizeof(T) == 4) {
      r.raw = __builtin_ia32_vfmaddps(a.raw, b.raw, c.raw);
    } else if constexpr (sizeof(r) == 16) {
      r.raw = __builtin_ia32_vfmaddpd(a.raw, b.raw, c.raw);
    } else if constexpr (sizeof(r) == 32 && sizeof(T) == 4) {
      r.raw = __builtin_ia32_vfmaddps256(a.raw, b.raw, c.raw);
    } else if constexpr (sizeof(r) == 32) {
      r.raw = __builtin_ia32_vfmaddpd256(a.raw, b.raw, c.raw);
#if defined(__AVX512F__)
      // Every lane, in the current rounding mode.
    } else if constexpr (sizeof(T) == 4) {
      r.raw = __builtin_ia32_vfmaddps512_mask(a.raw, b.raw, c.raw, -1, 4);
    } else {
      r.raw = __builtin_ia32_vfmaddpd512_mask(a.raw, b.raw, c.raw, -1, 4);
#endif
    }
#elif JO_HAS_BUILTIN(__builtin_aarch64_fmav4sf) && !defined(__CUDACC__)
    if constexpr (sizeof(T) == 4) {
      r.raw = __builtin_aarch64_fmav4sf(a.raw, b.raw, c.raw);
    } else {
      r.raw = __builtin_aarch64_fmav2df(a.raw, b.raw, c.raw);
    }
#elif defined(JO_SIMD_NEON)
    r = c;
    if constexpr (sizeof(T) == 4) {
      __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(r.raw) : "w"(a.raw), "w"(b.raw));
    } else {
      __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(r.raw) : "w"(a.raw), "w"(b.raw));
    }
#else
    r = a * b + c;
#endif
  }
  return r;
}

// The larger or smaller of x and a bound, in one instruction. A NaN in x is kept; one in the bound
// may be lost.
template <bool Larger, class T, int N>
JO_FN Vec<T, N> bounded(const Vec<T, N>& x, const Vec<T, N>& bound) {
  Vec<T, N> r;
  if constexpr (is_pair<T, N>) {
    r.raw.lo = bounded<Larger>(x.raw.lo, bound.raw.lo);
    r.raw.hi = bounded<Larger>(x.raw.hi, bound.raw.hi);
#if defined(JO_FLOAT_BINARY)
  } else if constexpr (is_float<T> && is_register<T, N> && Larger) {
    JO_FLOAT_BINARY("max", r.raw, bound.raw, x.raw)
  } else if constexpr (is_float<T> && is_register<T, N>) {
    JO_FLOAT_BINARY("min", r.raw, bound.raw, x.raw)
#endif
  } else if constexpr (Larger) {
    r.raw = bound.raw > x.raw ? bound.raw : x.raw;
  } else {
    r.raw = bound.raw < x.raw ? bound.raw : x.raw;
  }
#if defined(JO_SIMD_X86) && defined(__AVX512BW__)
  // GCC 12 crashes when it merges this with a select after it.
  if constexpr (sizeof(T) < 4 && is_register<T, N>) __asm__("" : "+v"(r.raw));
#endif
  return r;
}
template <class T, int N>
JO_FN Vec<T, N> at_least(const Vec<T, N>& x, const Exactly<Vec<T, N>>& bound) {
  return bounded<true>(x, bound);
}
template <class T, int N>
JO_FN Vec<T, N> at_most(const Vec<T, N>& x, const Exactly<Vec<T, N>>& bound) {
  return bounded<false>(x, bound);
}

// The same with a NaN in either kept.
template <bool Larger, class T, int N>
JO_FN Vec<T, N> extreme(const Vec<T, N>& a, const Vec<T, N>& b) {
  if constexpr (!is_float<T>) {
    return bounded<Larger>(a, b);
#if defined(JO_SIMD_NEON)
  } else if constexpr (N * sizeof(T) >= 16) {
    return bounded<Larger>(a, b);
#endif
  } else if constexpr (N == 1) {
    return select(b != b, b, bounded<Larger>(a, b));
  } else {
    // A lane of all ones is a NaN. Against a constant b, the test folds away.
    return bit_cast<T>(bit_cast<SignedOf<T>>(bounded<Larger>(a, b)) | (b != b).bits);
  }
}

}  // namespace detail

// max(x, bound) and min(x, bound) in one instruction. A NaN in the bound may be lost.
using detail::at_least;
using detail::at_most;

// a * b + c, rounded once if the target has the instruction. Any argument may be a scalar.
template <class A, class B, class C>
JO_FN detail::CommonVec<detail::CommonVec<A, B>, C> fma(const A& a, const B& b, const C& c) {
  return detail::mul_add(detail::CommonVec<A, B>(a), b, c);
}
template <class A, class B, class T, int N, class = detail::CommonScalar<A, B>>
JO_FN Vec<T, N> fma(A a, B b, const Vec<T, N>& c) {
  return detail::mul_add(Vec<T, N>(a), b, c);
}
template <class A, class B, class C>
JO_FN detail::CommonScalar<detail::CommonScalar<A, B>, C> fma(A a, B b, C c) {
  return detail::mul_add(Vec<detail::CommonScalar<detail::CommonScalar<A, B>, C>, 1>(a), b, c).raw;
}

// The high and low 32 bits of a * b.
JO_FN void mul_wide(uint32_t a, uint32_t b, uint32_t& hi, uint32_t& lo) {
#if defined(JO_SIMD_DEVICE)
  hi = __umulhi(a, b);
#else
  hi = uint32_t(uint64_t(a) * b >> 32);
#endif
  lo = a * b;
}
template <int N>
JO_FN void mul_wide(detail::Exactly<Vec<uint32_t, N>> a, detail::Exactly<Vec<uint32_t, N>> b,
                    Vec<uint32_t, N>& hi, Vec<uint32_t, N>& lo) {
  using namespace detail;
  if constexpr (N == 1) {
    mul_wide(a.raw, b.raw, hi.raw, lo.raw);
  } else if constexpr (is_pair<uint32_t, N>) {
    mul_wide(a.raw.lo, b.raw.lo, hi.raw.lo, lo.raw.lo);
    mul_wide(a.raw.hi, b.raw.hi, hi.raw.hi, lo.raw.hi);
#if defined(JO_SIMD_X86)
  } else if constexpr (is_register<uint32_t, N>) {
    // The instruction multiplies the even lanes.
    using Narrow = Raw<uint32_t, N>;
    using Wide = Raw<uint64_t, N / 2>;
    Wide even, odd;
    JO_X86_BINARY("pmuludq", even, (Wide)a.raw, (Wide)b.raw);
    JO_X86_BINARY("pmuludq", odd, (Wide)a.raw >> 32, (Wide)b.raw >> 32);
    a.raw = (Narrow)even, b.raw = (Narrow)(odd << 32);
    lo = shuffle<0, 2, N + 1>(a, b, Iota<N>());
    a.raw = (Narrow)(even >> 32), b.raw = (Narrow)odd;
    hi = shuffle<0, 2, N + 1>(a, b, Iota<N>());
#elif defined(JO_SIMD_NEON)
  } else if constexpr (is_register<uint32_t, N>) {
    Vec<uint32_t, N> first, second;
    __asm__("umull %0.2d, %1.2s, %2.2s" : "=w"(first.raw) : "w"(a.raw), "w"(b.raw));
    __asm__("umull2 %0.2d, %1.4s, %2.4s" : "=w"(second.raw) : "w"(a.raw), "w"(b.raw));
    deinterleave(first, second, lo, hi);
#endif
  } else {
    hi = cast<uint32_t>(cast<uint64_t>(a) * cast<uint64_t>(b) >> 32), lo = a * b;
  }
}

// Reductions fold the upper half onto the lower. A NaN in any lane gives NaN.
template <class T, int N>
JO_FN T reduce_sum(const Vec<T, N>& v) {
  if constexpr (N == 1) {
    return v.raw;
  } else {
    return reduce_sum(detail::low(v) + detail::high(v));
  }
}
template <class T, int N>
JO_FN T reduce_max(const Vec<T, N>& v) {
  if constexpr (N == 1) {
    return v.raw;
  } else {
    return reduce_max(detail::extreme<true>(detail::low(v), detail::high(v)));
  }
}
template <class T, int N>
JO_FN T reduce_min(const Vec<T, N>& v) {
  if constexpr (N == 1) {
    return v.raw;
  } else {
    return reduce_min(detail::extreme<false>(detail::low(v), detail::high(v)));
  }
}

}  // namespace jo
