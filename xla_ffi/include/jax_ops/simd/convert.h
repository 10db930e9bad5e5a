// Conversions between lane types, the 16-bit floats included.
#pragma once

#include "jax_ops/simd/shuffle.h"

namespace jo {
namespace detail {

// A static_cast of each lane: a float must fit in the integer type.
template <class U, class T, int N>
JO_FN Vec<U, N> cast(const Vec<T, N>& v) {
  if constexpr (is_same<U, T>) {
    return v;
  } else if constexpr (N == 1) {
    return Vec<U, 1>(v.raw);
  } else if constexpr (is_integer<T> && is_integer<U> && sizeof(T) + sizeof(U) < 12 &&
                       (sizeof(T) == 8 || sizeof(U) == 8)) {
    // Between 8 bytes and under 4, GCC 12 would take one lane at a time.
    return cast<U>(cast<int32_t>(v));
  } else if constexpr (is_pair<T, N> || is_pair<U, N>) {
    return concat(cast<U>(low(v)), cast<U>(high(v)));
  } else if constexpr (is_float<U> && sizeof(T) < 4) {
    return cast<U>(cast<int32_t>(v));
#if defined(JO_SIMD_X86) && !defined(__AVX512DQ__) && !defined(__FAST_MATH__)
  } else if constexpr (is_same<T, int64_t> && is_same<U, double>) {
    // There is no such instruction. Each half becomes the digits of a double, which is exact.
    const auto bits = bit_cast<uint64_t>(v);
    const auto upper = bit_cast<double>(bits >> 32 ^ 0x4530000080000000);
    const auto lower = bit_cast<double>((bits & 0xffffffff) | 0x4330000000000000);
    return (upper - (0x1p84 + 0x1p63 + 0x1p52)) + lower;
#endif
  } else {
    Vec<U, N> r;
#if defined(JO_SIMD_X86) && defined(__AVX2__)
    // GCC 12 widens half a register at a time.
    if constexpr (sizeof(v) >= 16 && is_same<T, float> && is_same<U, double>) {
      __asm__("vcvtps2pd %1, %0" : "=x"(r.raw) : "x"(v.raw));
      return r;
    } else if constexpr (sizeof(r) >= 16 && is_integer<T> && is_integer<U> &&
                         sizeof(T) < sizeof(U)) {
      // Bytes it widens one at a time. Less than a register of them travels as a float.
      const auto from =
          copy_bits<If<sizeof(v) == 4, float, If<sizeof(v) == 8, double, Raw<T, N>>>>(v.raw);
#define JO_WIDEN(sizes)                                           \
  if constexpr (is_signed<T>) {                                   \
    __asm__("vpmovsx" sizes " %1, %0" : "=x"(r.raw) : "x"(from)); \
  } else {                                                        \
    __asm__("vpmovzx" sizes " %1, %0" : "=x"(r.raw) : "x"(from)); \
  }
      if constexpr (sizeof(T) == 4) {
        JO_WIDEN("dq")
      } else if constexpr (sizeof(T) == 2) {
        JO_WIDEN("wd")
      } else if constexpr (sizeof(U) == 2) {
        JO_WIDEN("bw")
      } else {
        JO_WIDEN("bd")
      }
#undef JO_WIDEN
      return r;
    }
#endif
#if !defined(JO_SIMD_DEVICE)
    typedef Raw<U, N> Result;
    r.raw = __builtin_convertvector(v.raw, Result);
#endif
    return r;
  }
}

template <class S, int N>
JO_FN Vec<float, N> widen(const Vec<uint16_t, N>& h) {
  using F = Vec<float, N>;
  if constexpr (N == 1) {
    return is_same<S, half> ? half_to_float(h.raw) : bfloat16_to_float(h.raw);
  } else if constexpr (!is_register<float, N>) {
    return concat(widen<S>(low(h)), widen<S>(high(h)));
  } else if constexpr (is_same<S, bfloat16>) {
    return bit_cast<float>(cast<uint32_t>(h) << 16);
  } else {
    F r;
#if defined(JO_SIMD_NEON)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(r.raw) : "w"(h.raw));
#elif defined(JO_SIMD_X86) && defined(__F16C__)
    if constexpr (N == 4) {
      __asm__("vcvtph2ps %1, %0" : "=x"(r.raw) : "x"(copy_bits<double>(h.raw)));
    } else {
      __asm__("vcvtph2ps %1, %0" : "=x"(r.raw) : "x"(h.raw));
    }
#else
    auto all = cast<int32_t>(h), magnitude = all & 0x7fff;
    auto bits = (magnitude << 13) + select(magnitude >= 0x7c00, 224 << 23, 112 << 23);
    bits = select(magnitude < 0x400, bit_cast<int32_t>(cast<float>(magnitude) * 0x1p-24f), bits);
    r = bit_cast<float>(bits | (all & 0x8000) << 16);
#endif
    return r;
  }
}

// half.h has the scalar forms of these, and says how they work.
template <class S, int N>
JO_FN Vec<uint16_t, N> narrow(const Vec<float, N>& f) {
  if constexpr (N == 1) {
    return S(f.raw).bits;
  } else if constexpr (!is_register<float, N>) {
    return concat(narrow<S>(low(f)), narrow<S>(high(f)));
  } else if constexpr (is_same<S, bfloat16>) {
    auto bits = bit_cast<uint32_t>(f);
    bits = select(f != f, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#if defined(JO_SIMD_X86) && defined(__AVX2__)
    if constexpr (N == 8) {
      Vec<uint16_t, N> h;
      JO_X86_BINARY("packusdw", h.raw, low(bits).raw, high(bits).raw);
      return h;
    }
#endif
    return cast<uint16_t>(bits);
  } else {
    Vec<uint16_t, N> h;
#if defined(JO_SIMD_NEON)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(h.raw) : "w"(f.raw));
#elif defined(JO_SIMD_X86) && defined(__F16C__)
    If<N == 4, double, Raw<uint16_t, N>> packed;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(packed) : "x"(f.raw));
    h.raw = copy_bits<Raw<uint16_t, N>>(packed);
#else
    auto all = bit_cast<int32_t>(f), magnitude = all & 0x7fffffff;
    auto bits = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    auto subnormal = bit_cast<int32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
    bits = select(magnitude < (113 << 23), subnormal, bits);
    bits = select(magnitude >= (143 << 23), select(magnitude > 0x7f800000, 0x7e00, 0x7c00), bits);
    h = cast<uint16_t>(bits | (all >> 16 & 0x8000));
#endif
    return h;
  }
}

}  // namespace detail

// The lanes' values as U. Float to integer truncates and, as in XLA, saturates and takes NaN to 0.
template <class U, class T, int N>
JO_FN Vec<U, N> convert(const Vec<T, N>& v) {
  if constexpr (detail::is_float<T> && detail::is_integer<U>) {
    constexpr uint64_t top = uint64_t(1) << (8 * sizeof(U) - 1 - detail::is_signed<U>);
    constexpr U largest = U(top - 1 + top), smallest = U(~largest);
    auto above = v >= 2 * T(top), below = v <= T(smallest);
    auto r = detail::cast<U>(select((v < 2 * T(top)) & (v > T(smallest)), v, 0));
    return select(above, largest, select(below, smallest, r));
  } else {
    return detail::cast<U>(v);
  }
}
template <class U, class T, detail::EnableIf<detail::is_scalar<T>> = 0>
JO_FN U convert(T x) {
  return convert<Compute<U>>(Vec<Compute<T>, 1>(x)).raw;
}

}  // namespace jo
