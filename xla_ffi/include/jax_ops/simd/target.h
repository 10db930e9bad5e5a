// Which vector instructions this translation unit may use.
//
// What the compilers' vector extensions cannot say is written as one-instruction `asm`. Unlike the
// intrinsics it needs no slow header, and unlike the builtins it is spelled alike in GCC, Clang and
// nvcc, at every register width.
#pragma once

#include "jax_ops/config.h"

#if defined(__CUDA_ARCH__) || defined(__CUDACC_RTC__)
#define JO_SIMD_DEVICE 1
#elif defined(__x86_64__)
#define JO_SIMD_X86 1
#elif defined(__aarch64__)
#define JO_SIMD_NEON 1
#endif

#if defined(JO_SIMD_X86) && defined(__AVX__)
#define JO_X86_UNARY(name) "v" name " %1, %0"
#if defined(__AVX512VL__) && defined(__AVX512BW__)  // "x" would leave out half of the registers.
#define JO_X86_BINARY(name, r, a, b) __asm__("v" name " %2, %1, %0" : "=v"(r) : "v"(a), "v"(b))
#else
#define JO_X86_BINARY(name, r, a, b) __asm__("v" name " %2, %1, %0" : "=x"(r) : "x"(a), "x"(b))
#endif
#elif defined(JO_SIMD_X86)
#define JO_X86_UNARY(name) name " %1, %0"
#define JO_X86_BINARY(name, r, a, b) __asm__(name " %2, %0" : "=x"(r) : "0"(a), "x"(b))
#endif

#if defined(__has_builtin)
#define JO_HAS_BUILTIN(name) __has_builtin(name)
#else
#define JO_HAS_BUILTIN(name) 0
#endif

namespace jo {
namespace detail {

// This reads the host's macros alone, so that both passes of nvcc agree on it.
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
inline constexpr int register_bytes = 64;
#elif defined(__AVX2__)
inline constexpr int register_bytes = 32;
#else
inline constexpr int register_bytes = 16;
#endif

#if defined(JO_SIMD_DEVICE)
inline constexpr bool on_device = true;
#else
inline constexpr bool on_device = false;
#endif

#if defined(JO_SIMD_DEVICE) || defined(JO_SIMD_NEON) || defined(__FMA__)
inline constexpr bool has_fma = true;
#else
inline constexpr bool has_fma = false;
#endif

template <class To, class From>
JO_FN To copy_bits(From from) {
  static_assert(sizeof(To) == sizeof(From), "jo::bit_cast needs types of equal size");
  To to;
#if defined(JO_SIMD_DEVICE)
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

}  // namespace detail

// The number of T in one native register.
template <class T>
inline constexpr int lanes = detail::register_bytes / int(sizeof(T));

}  // namespace jo
