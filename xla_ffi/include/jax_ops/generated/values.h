// What the statements of a generated kernel call, on a CPU or a GPU.
// This folder serves the sources that jo.kernel writes. Users keep those sources to ship them, so
// what is here must go on compiling them.
#pragma once

#include "../math.h"

// Every value is a Vec. One that is the same in all lanes has one lane, and a name in lower case.
#define JO_GENERATED_TYPES(F, I, U, B, Lane, N)      \
  using F##32 [[maybe_unused]] = jo::Vec<float, N>;  \
  using F##64 [[maybe_unused]] = jo::Vec<double, N>; \
  JO_GENERATED_INTEGERS(I, U, 8, N);                 \
  JO_GENERATED_INTEGERS(I, U, 16, N);                \
  JO_GENERATED_INTEGERS(I, U, 32, N);                \
  JO_GENERATED_INTEGERS(I, U, 64, N);                \
  using B##1 [[maybe_unused]] = jo::Mask<Lane, N>
#define JO_GENERATED_INTEGERS(I, U, bits, N)                  \
  using I##bits [[maybe_unused]] = jo::Vec<int##bits##_t, N>; \
  using U##bits [[maybe_unused]] = jo::Vec<uint##bits##_t, N>
#define JO_UNIFORM_TYPES() JO_GENERATED_TYPES(f, i, u, b, float, 1)
#define JO_VARYING_TYPES(Lane, N) JO_GENERATED_TYPES(F, I, U, B, Lane, N)
// Declares the width of what follows.
#define JO_LANES(T, count)                  \
  using Lane [[maybe_unused]] = T;          \
  [[maybe_unused]] constexpr int N = count; \
  JO_VARYING_TYPES(T, count)

#if defined(__CUDACC__)
#define JO_APART __device__ __noinline__
#else
#define JO_APART __attribute__((noinline))
#endif

namespace jo::generated {

template <bool Arithmetic, class T, int N>
JO_FN Vec<T, N> shift_right(const Vec<T, N>& x, const Vec<T, N>& by) {
  using As = detail::If<Arithmetic, detail::SignedOf<T>, detail::UnsignedOf<T>>;
  return bit_cast<T>(bit_cast<As>(x) >> bit_cast<As>(by));
}

template <class Half, int N>
JO_FN Vec<uint16_t, N> to_bits(const Vec<float, N>& x) {
  return detail::narrow<Half>(x);
}
template <class Half, int N>
JO_FN Vec<float, N> from_bits(const Vec<uint16_t, N>& bits) {
  return detail::widen<Half>(bits);
}
template <class Half, int N>
JO_FN Vec<float, N> round_to(const Vec<float, N>& x) {
  if constexpr (detail::is_same<Half, bfloat16>) {
    const auto bits = bit_cast<uint32_t>(x);
    return bit_cast<float>(select(x != x, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) &
                           0xffff0000u);
  } else {
    return from_bits<Half>(to_bits<Half>(x));
  }
}

// A CPU would move its bits to an integer register and back, which takes longer than a vector.
template <class T, int N>
inline constexpr bool is_lone_float = N == 1 && detail::is_float<T> && !detail::on_device;

// As XLA's: a NaN wins, and -0 is less than 0. Of the two orders in which an instruction can take
// its operands, each gives the other's answer where they are equal or unordered.
// NEON's instructions need no such help.
template <class T, int N>
JO_FN Vec<T, N> minimum(const Vec<T, N>& a, const Vec<T, N>& b) {
#if defined(JO_SIMD_NEON)
  if constexpr (sizeof(a) >= 16) return at_most(a, b);
#endif
  if constexpr (is_lone_float<T, N>) {
    return minimum(Vec<T, 16 / sizeof(T)>(a[0]), Vec<T, 16 / sizeof(T)>(b[0]))[0];
  } else if constexpr (detail::is_float<T>) {
    using Bits = detail::UnsignedOf<T>;
    return bit_cast<T>(bit_cast<Bits>(at_most(a, b)) | bit_cast<Bits>(at_most(b, a)));
  } else {
    return min(a, b);
  }
}
template <class T, int N>
JO_FN Vec<T, N> maximum(const Vec<T, N>& a, const Vec<T, N>& b) {
#if defined(JO_SIMD_NEON)
  if constexpr (sizeof(a) >= 16) return at_least(a, b);
#endif
  if constexpr (is_lone_float<T, N>) {
    return maximum(Vec<T, 16 / sizeof(T)>(a[0]), Vec<T, 16 / sizeof(T)>(b[0]))[0];
  } else if constexpr (detail::is_float<T>) {
    using Bits = detail::UnsignedOf<T>;
    const auto x = bit_cast<Bits>(at_least(a, b)), y = bit_cast<Bits>(at_least(b, a));
    return bit_cast<T>((x | y) ^ ((x ^ y) & bit_cast<Bits>(Vec<T, N>(T(-0.0)))));
  } else {
    return max(a, b);
  }
}

#define JO_GENERATED_FOLD(Name, expression)            \
  struct Name {                                        \
    template <class V>                                 \
    JO_FN V operator()(const V& a, const V& b) const { \
      return expression;                               \
    }                                                  \
  }
JO_GENERATED_FOLD(By_add, a + b);
JO_GENERATED_FOLD(By_mul, (a * b));
JO_GENERATED_FOLD(By_max, maximum(a, b));
JO_GENERATED_FOLD(By_min, minimum(a, b));
JO_GENERATED_FOLD(By_and, (a & b));
JO_GENERATED_FOLD(By_or, a | b);
JO_GENERATED_FOLD(By_xor, a ^ b);
#undef JO_GENERATED_FOLD

template <class T, class Lane, int N>
JO_FN Vec<T, N> mask_bits(const Mask<Lane, N>& mask) {
  return Mask<T, N>(mask).bits;
}
template <class T, int N>
JO_FN Mask<T, N> mask_from_bits(const Vec<T, N>& bits) {
  return Mask<T, N>(bits);
}

template <class Complex, class V>
JO_FN void split(const Complex& z, V& real, V& imaginary) {
  real = z.re, imaginary = z.im;
}

template <int... Turns, class V>
JO_FN void threefry_rounds(V& x, V& y) {
  ((x += y, y = (y << Turns | y >> (32 - Turns)) ^ x), ...);
}

// Threefry-2x32 with 20 rounds, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
template <class V>
JO_FN void threefry(const V& k0, const V& k1, const V& c0, const V& c1, V& x, V& y) {
  V k2 = k0 ^ k1 ^ 0x1bd11bdau;
  x = c0 + k0, y = c1 + k1;
  threefry_rounds<13, 15, 26, 6>(x, y), x += k1, y += k2 + 1u;
  threefry_rounds<17, 29, 16, 24>(x, y), x += k2, y += k0 + 2u;
  threefry_rounds<13, 15, 26, 6>(x, y), x += k0, y += k1 + 3u;
  threefry_rounds<17, 29, 16, 24>(x, y), x += k1, y += k2 + 4u;
  threefry_rounds<13, 15, 26, 6>(x, y), x += k2, y += k0 + 5u;
}

}  // namespace jo::generated
