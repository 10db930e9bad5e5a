// The 16-bit floating-point types. They only store: arithmetic on them happens in float.
#pragma once

#include "jax_ops/simd/target.h"

namespace jo {
namespace detail {

JO_FN float half_to_float(uint16_t h) {
#if defined(JO_SIMD_DEVICE)
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
#elif defined(JO_SIMD_NEON)
  float f;
  __asm__("fcvt %s0, %h1" : "=w"(f) : "w"(copy_bits<float>(uint32_t(h))));
  return f;
#elif defined(__F16C__)
  float f;
  __asm__("vcvtph2ps %1, %0" : "=x"(f) : "x"(copy_bits<float>(uint32_t(h))));
  return f;
#else
  uint32_t magnitude = h & 0x7fffu;
  uint32_t bits = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
  if (magnitude < 0x400u) bits = copy_bits<uint32_t>(float(magnitude) * 0x1p-24f);
  return copy_bits<float>(bits | (h & 0x8000u) << 16);
#endif
}

JO_FN uint16_t float_to_half(float f) {
#if defined(JO_SIMD_DEVICE)
  uint16_t h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
#elif defined(JO_SIMD_NEON)
  __asm__("fcvt %h0, %s0" : "+w"(f));
  return uint16_t(copy_bits<uint32_t>(f));
#elif defined(__F16C__)
  __asm__("vcvtps2ph $0, %0, %0" : "+x"(f));
  return uint16_t(copy_bits<uint32_t>(f));
#else
  uint32_t magnitude = copy_bits<uint32_t>(f) & 0x7fffffffu;
  uint32_t h = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5 floats are as far apart as subnormal halves, so the addition does the rounding.
  if (magnitude < 113u << 23) h = copy_bits<uint32_t>(copy_bits<float>(magnitude) + 0.5f) & 0x7ffu;
  if (magnitude >= 143u << 23) h = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return uint16_t(h | (copy_bits<uint32_t>(f) >> 16 & 0x8000u));
#endif
}

JO_FN float bfloat16_to_float(uint16_t h) { return copy_bits<float>(uint32_t(h) << 16); }

JO_FN uint16_t float_to_bfloat16(float f) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t h;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
#else
  uint32_t bits = copy_bits<uint32_t>(f);
  // Rounding could carry a NaN's payload into infinity or zero.
  return uint16_t((f != f ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
#endif
}

}  // namespace detail

#define JO_FLOAT16(Name)                                                   \
  struct Name {                                                            \
    uint16_t bits;                                                         \
    Name() = default;                                                      \
    JO_FN Name(float f) : bits(detail::float_to_##Name(f)) {}              \
    JO_FN operator float() const { return detail::Name##_to_float(bits); } \
    JO_FN Name& operator+=(float f) { return *this = float(*this) + f; }   \
    JO_FN Name& operator-=(float f) { return *this = float(*this) - f; }   \
    JO_FN Name& operator*=(float f) { return *this = float(*this) * f; }   \
    JO_FN Name& operator/=(float f) { return *this = float(*this) / f; }   \
  }

JO_FLOAT16(half);
JO_FLOAT16(bfloat16);
#undef JO_FLOAT16

namespace detail {
template <class T>
inline constexpr bool is_float16 = is_any<T, half, bfloat16>;
}

// The type in which values stored as T are computed.
template <class T>
using Compute = detail::If<detail::is_float16<T>, float, T>;

}  // namespace jo
