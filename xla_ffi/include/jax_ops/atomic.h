// jo::atomic_add(pointer, value), on a CPU and on a GPU.
#pragma once

#include "complex.h"
#include "config.h"

namespace jo {

// T is float, double, a complex type, or an integer of 32 or 64 bits.
template <class T>
JO_FN void atomic_add(T* target, detail::If<true, T, T> value) {
  if constexpr (detail::is_any<T, complex64, complex128>) {
    atomic_add(&target->re, value.re);
    atomic_add(&target->im, value.im);
  } else {
    static_assert(detail::is_number<T> && sizeof(T) >= 4,
                  "jo::atomic_add needs float, double, a complex type or a 32 or 64-bit integer");
#if defined(__CUDA_ARCH__)
    using Word = detail::If<detail::is_float<T>, T,
                            detail::If<sizeof(T) == 4, unsigned, unsigned long long>>;
    atomicAdd(reinterpret_cast<Word*>(target), static_cast<Word>(value));
#else
    if constexpr (detail::is_integer<T>) {
      __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
    } else {
      T seen, next;
      __atomic_load(target, &seen, __ATOMIC_RELAXED);
      do {
        next = seen + value;
      } while (!__atomic_compare_exchange(target, &seen, &next, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    }
#endif
  }
}

}  // namespace jo
