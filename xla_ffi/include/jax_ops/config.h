// Function qualifiers and the few type traits that device code needs. NVRTC has no standard
// headers, so this file and all that a kernel body can touch include none.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#define JO_DETAIL_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define JO_DETAIL_SANITIZED
#endif
#endif

// With a sanitizer's checks in each inlined copy, a kernel would take minutes to compile.
#if defined(JO_DETAIL_SANITIZED)
#define JO_DETAIL_FLATTEN
#else
#define JO_DETAIL_FLATTEN __attribute__((flatten))
#endif

#if defined(__CUDACC__)
#define JO_HOST_DEVICE __host__ __device__
#define JO_INLINE __forceinline__
#elif defined(JO_DETAIL_SANITIZED)
#define JO_HOST_DEVICE
#define JO_INLINE inline
#else
#define JO_HOST_DEVICE
#define JO_INLINE inline __attribute__((always_inline))
#endif

// Marks a function that runs on the CPU and on a GPU. It is inlined.
#define JO_FN JO_HOST_DEVICE JO_INLINE

#if defined(__CUDACC_RTC__)
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
#if defined(JO_DETAIL_WITH_CCCL)  // Its <cuda/std/cstdint> declares these too.
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#endif
#else
#include <stdint.h>
#endif

namespace jo::detail {

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <class T, class... Ts>
inline constexpr bool is_any = (is_same<T, Ts> || ...);

template <class T>
inline constexpr bool is_float = is_any<T, float, double>;
template <class T>
inline constexpr bool is_integer =
    is_any<T, char, signed char, short, int, long, long long, unsigned char, unsigned short,
           unsigned, unsigned long, unsigned long long>;
template <class T>
inline constexpr bool is_number = is_float<T> || is_integer<T> || is_same<T, bool>;

template <bool Condition, class T>
struct EnableIfImpl {};
template <class T>
struct EnableIfImpl<true, T> {
  using type = T;
};
template <bool Condition, class T = int>
using EnableIf = typename EnableIfImpl<Condition, T>::type;

template <bool Condition, class A, class B>
struct IfImpl {
  using type = A;
};
template <class A, class B>
struct IfImpl<false, A, B> {
  using type = B;
};
template <bool Condition, class A, class B>
using If = typename IfImpl<Condition, A, B>::type;

}  // namespace jo::detail
