// Loads and stores.
//
// A partial access takes one piece for each set bit of n, largest first. It stays in registers: a
// copy through a buffer would stall on store forwarding, which short rows cannot afford.
#pragma once

#include "jax_ops/simd/convert.h"

namespace jo {
namespace detail {

// The lane type that holds an S as it lies in memory.
template <class T, class S>
struct Stored {
  static_assert(is_same<S, T> || (is_same<T, float> && is_float16<S>),
                "load and store need a pointer to the Vec's own lane type or, for Vec<float>, to "
                "half or bfloat16; use jo::convert for any other change of type");
  using type = If<is_float16<S>, uint16_t, T>;
};

template <class T, int N>
JO_FN Vec<T, N> load_all(const T* p) {
  Vec<T, N> r;
  if constexpr (is_pair<T, N>) {
    r.raw.lo = load_all<T, N / 2>(p), r.raw.hi = load_all<T, N / 2>(p + N / 2);
  } else if constexpr (N == 1) {
    r.raw = *p;
  } else {
    r.raw = *(const typename Storage<T, N>::unaligned*)p;
  }
  return r;
}

template <class T, int N>
JO_FN void store_all(const Vec<T, N>& v, T* p) {
  if constexpr (is_pair<T, N>) {
    store_all(v.raw.lo, p), store_all(v.raw.hi, p + N / 2);
  } else if constexpr (N == 1) {
    *p = v.raw;
  } else {
    *(typename Storage<T, N>::unaligned*)p = v.raw;
  }
}

template <class T, int N>
JO_FN void stream_all(const Vec<T, N>& v, T* p) {
  if constexpr (is_pair<T, N>) {
    stream_all(v.raw.lo, p), stream_all(v.raw.hi, p + N / 2);
#if defined(JO_SIMD_X86)
  } else if constexpr (is_register<T, N>) {
    __asm__(JO_X86_UNARY("movntps") : "=m"(*(typename Storage<T, N>::unaligned*)p) : "x"(v.raw));
#endif
  } else {
    store_all(v, p);
  }
}

// These two need 0 <= n < N.
template <class T, int N>
JO_FN Vec<T, N> load_first(const T* p, int n, T fill) {
  if constexpr (N == 1) {
    return fill;
  } else {
    constexpr int H = N / 2;
    Vec<T, H> lo = load_first<T, H>(p + (n & H), n & (H - 1), fill), hi = fill;
    if (n & H) hi = lo, lo = load_all<T, H>(p);
    return concat(lo, hi);
  }
}

template <class T, int N>
JO_FN void store_first(const Vec<T, N>& v, T* p, int n) {
  if constexpr (N > 1) {
    constexpr int H = N / 2;
    Vec<T, H> rest = low(v);
    if (n & H) store_all(rest, p), rest = high(v);
    store_first(rest, p + (n & H), n & (H - 1));
  }
}

}  // namespace detail

template <class T, int N>
template <class S>
JO_FN Vec<T, N> Vec<T, N>::load(const S* p) {
  using L = typename detail::Stored<T, S>::type;
  if constexpr (!detail::is_float16<S>) {
    return detail::load_all<L, N>(p);
  } else if constexpr (pair) {
    return detail::concat(Vec<T, N / 2>::load(p), Vec<T, N / 2>::load(p + N / 2));
  } else {
    return detail::widen<S>(detail::load_all<L, N>((const L*)p));
  }
}

template <class T, int N>
template <class S>
JO_FN Vec<T, N> Vec<T, N>::load(const S* p, int64_t n, T fill) {
  using L = typename detail::Stored<T, S>::type;
  if (n >= N) return load(p);
  int count = n < 0 ? 0 : int(n);
  if constexpr (detail::is_float16<S>) {
    // The fill need not be a value of S.
    Vec v = detail::widen<S>(detail::load_first<L, N>((const L*)p, count, 0));
    return select(iota() < count, v, fill);
  } else {
    return detail::load_first<L, N>(p, count, fill);
  }
}

template <class T, int N>
template <class S>
JO_FN void Vec<T, N>::store(S* p) const {
  using L = typename detail::Stored<T, S>::type;
  if constexpr (!detail::is_float16<S>) {
    detail::store_all<L, N>(*this, p);
  } else if constexpr (pair) {
    raw.lo.store(p), raw.hi.store(p + N / 2);
  } else {
    detail::store_all(detail::narrow<S>(*this), (L*)p);
  }
}

template <class T, int N>
template <class S>
JO_FN void Vec<T, N>::store(S* p, int64_t n) const {
  using L = typename detail::Stored<T, S>::type;
  if (n >= N) return store(p);
  int count = n < 0 ? 0 : int(n);
  if constexpr (detail::is_float16<S>) {
    detail::store_first(detail::narrow<S>(*this), (L*)p, count);
  } else {
    detail::store_first<L, N>(*this, p, count);
  }
}

// A store that passes the cache by, and so does not read the line that it replaces. It pays for
// whole lines of an array that no cache would keep. p must be aligned to the size of the store, or
// to 64 bytes, and the thread must call jo::finish_streams() before another reads the memory.
template <class T, int N, class S>
JO_FN void stream(const Vec<T, N>& v, S* p) {
  using L = typename detail::Stored<T, S>::type;
  if constexpr (!detail::is_float16<S>) {
    detail::stream_all<L, N>(v, p);
  } else if constexpr (detail::is_pair<T, N>) {
    stream(v.raw.lo, p), stream(v.raw.hi, p + N / 2);
  } else {
    detail::stream_all(detail::narrow<S>(v), (L*)p);
  }
}

JO_FN void finish_streams() {
#if defined(JO_SIMD_X86)
  __asm__ volatile("sfence" ::: "memory");
#endif
}

}  // namespace jo
