#include "elements.h"

#include <jax_ops/abi.h>
#include <jax_ops/half.h>

#include <algorithm>
#include <complex>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jo::bridge {
namespace {

// The bridge is built for the baseline of its architecture, and takes wider vectors at run time.
#if defined(__x86_64__)
#define JO_WIDE __attribute__((target("avx2,f16c"), flatten))
const bool kHasWide = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));
#else
#define JO_WIDE
constexpr bool kHasWide = false;
#endif

template <class Loop>
JO_WIDE void run_wide(Loop loop) {
  loop();
}

template <class Loop>
void run(Loop loop) {
  kHasWide ? run_wide(loop) : loop();
}

template <class To, class From>
void convert_as(char* to, const char* from, int64_t begin, int64_t end) {
  auto* __restrict out = reinterpret_cast<To*>(to);
  auto* __restrict in = reinterpret_cast<const From*>(from);
  run([=] {
    for (int64_t i = begin; i < end; ++i) out[i] = To(float(in[i]));
  });
}

// Converts a prefix of whole vectors with F16C, and returns its length.
JO_WIDE int64_t convert_float16(char* to, const char* from, int64_t count, bool widen) {
  int64_t i = 0;
#if defined(__x86_64__)
  for (; widen && i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
    _mm256_storeu_ps(reinterpret_cast<float*>(to) + i, _mm256_cvtph_ps(halves));
  }
  for (; !widen && i + 8 <= count; i += 8) {
    const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(from) + i);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i),
                     _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  return i;
}

// Calls f(T()) with a type that adds as `dtype` does.
template <class F>
void with_summand(int32_t dtype, F f) {
  if (dtype == JO_FLOAT32) return f(float());
  if (dtype == JO_FLOAT64) return f(double());
  if (dtype == JO_COMPLEX64) return f(std::complex<float>());
  if (dtype == JO_COMPLEX128) return f(std::complex<double>());
  const int64_t size = size_of(dtype);
  size == 1 ? f(uint8_t()) : size == 2 ? f(uint16_t()) : size == 4 ? f(uint32_t()) : f(uint64_t());
}

template <class T>
void repeat_as(char* to, const char* element, int64_t count) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  std::fill_n(reinterpret_cast<T*>(to), count, value);
}

}  // namespace

int64_t size_of(int32_t dtype) {
  constexpr int8_t sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return sizes[dtype];
}

bool is_half(int32_t dtype) { return dtype == JO_FLOAT16 || dtype == JO_BFLOAT16; }

void convert(char* to, int32_t to_dtype, const char* from, int32_t from_dtype, int64_t count) {
  if (count == 0) return;
  if (to_dtype == from_dtype) return void(std::memcpy(to, from, count * size_of(to_dtype)));
  if (from_dtype == JO_BFLOAT16) return convert_as<float, bfloat16>(to, from, 0, count);
  if (to_dtype == JO_BFLOAT16) return convert_as<bfloat16, float>(to, from, 0, count);
  const bool widen = from_dtype == JO_FLOAT16;
  const int64_t done = kHasWide ? convert_float16(to, from, count, widen) : 0;
  widen ? convert_as<float, half>(to, from, done, count)
        : convert_as<half, float>(to, from, done, count);
}

void repeat(char* to, const char* element, int64_t element_size, int64_t count) {
  if (element_size == 4) return repeat_as<uint32_t>(to, element, count);
  if (element_size == 8) return repeat_as<uint64_t>(to, element, count);
  if (element_size == 2) return repeat_as<uint16_t>(to, element, count);
  if (element_size == 1) return repeat_as<uint8_t>(to, element, count);
  repeat_as<std::complex<double>>(to, element, count);
}

void add_elements(char* to, const char* from, int32_t dtype, int64_t count) {
  with_summand(dtype, [&](auto zero) {
    auto* __restrict out = reinterpret_cast<decltype(zero)*>(to);
    auto* __restrict in = reinterpret_cast<const decltype(zero)*>(from);
    run([=] {
      for (int64_t i = 0; i < count; ++i) out[i] += in[i];
    });
  });
}

void add_total(char* to, const char* from, int32_t dtype, int64_t count) {
  with_summand(dtype, [&](auto zero) {
    using T = decltype(zero);
    auto* in = reinterpret_cast<const T*>(from);
    run([=] {
      // Apart, so that the compiler may vectorise without reordering.
      constexpr int kParts = 16;
      T total = zero;
      int64_t i = 0;
      if (count >= kParts) {
        T parts[kParts] = {};
        for (; i + kParts <= count; i += kParts) {
          for (int k = 0; k < kParts; ++k) parts[k] += in[i + k];
        }
        for (const T& part : parts) total += part;
      }
      for (; i < count; ++i) total += in[i];
      *reinterpret_cast<T*>(to) += total;
    });
  });
}

}  // namespace jo::bridge
