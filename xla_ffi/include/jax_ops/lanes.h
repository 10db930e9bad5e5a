// SIMD loops over the elements of an item, for kernels that are not elementwise:
//
//   T squares = jo::sum<T>(x.size(), [&](auto i) { return x[i] * x[i]; });
//   jo::for_lanes<T>(x.size(), [&](auto i) { y[i] = x[i] * scale; });
//
// `i` stands for a vector's worth of positions, and a view indexed with it gives a jo::Vec. On a
// GPU, and for element types that have no vectors, it is a plain index.
#pragma once

#include "config.h"
#include "detail/long_sum.h"
#include "half.h"
#include "simd.h"

namespace jo {

// Positions [start, start + count). Lanes past `count` load as 0 and are not stored.
template <int N, bool Partial>
struct Lanes {
  int64_t start;
  int count;

  template <class S>
  JO_FN Vec<Compute<S>, N> load(const S* data) const {
    if constexpr (Partial) {
      return Vec<Compute<S>, N>::load(data + start, count);
    } else {
      return Vec<Compute<S>, N>::load(data + start);
    }
  }

  template <class S>
  JO_FN void store(S* data, Vec<Compute<S>, N> value) const {
    if constexpr (Partial) {
      value.store(data + start, count);
    } else {
      value.store(data + start);
    }
  }

  JO_FN operator int64_t() const = delete;  // Use `start` for the first position.
  JO_FN Lanes operator+(int64_t offset) const { return {start + offset, count}; }
  JO_FN Lanes operator-(int64_t offset) const { return {start - offset, count}; }
  friend JO_FN Lanes operator+(int64_t offset, Lanes at) { return at + offset; }
};

namespace detail {

template <class T>
inline constexpr bool is_lanes = false;
template <int N, bool Partial>
inline constexpr bool is_lanes<Lanes<N, Partial>> = true;

// What a writable view gives for jo::Lanes.
template <class S, int N, bool Partial>
struct LanesReference : Vec<Compute<S>, N> {
  using V = Vec<Compute<S>, N>;
  S* data;
  Lanes<N, Partial> at;

  // The load makes `y[i]` usable as a value; it is dead code where `y[i]` is only assigned.
  JO_FN LanesReference(S* data, Lanes<N, Partial> at) : V(at.load(data)), data(data), at(at) {}
  JO_FN void operator=(V value) const&& { at.store(data, value); }
  JO_FN void operator=(const LanesReference& other) const&& { at.store(data, V(other)); }
  template <class U, int M, EnableIf<!is_same<U, Compute<S>>> = 0>
  JO_FN void operator=(const Vec<U, M>&) const&& {
    refuse_mixed_lanes<U>();
  }
  JO_FN void operator+=(V value) const&& { at.store(data, V(*this) + value); }
  JO_FN void operator-=(V value) const&& { at.store(data, V(*this) - value); }
  JO_FN void operator*=(V value) const&& { at.store(data, V(*this) * value); }
  JO_FN void operator/=(V value) const&& { at.store(data, V(*this) / value); }

  // For a plain index `auto v = y[i]` is a copy and `auto&& v = y[i]` is not. Here they look alike,
  // so assigning to either is refused.
  JO_FN void operator=(V) const& { refuse(); }
  JO_FN void operator=(const LanesReference&) const& { refuse(); }
  JO_FN void operator+=(V) const& { refuse(); }
  JO_FN void operator-=(V) const& { refuse(); }
  JO_FN void operator*=(V) const& { refuse(); }
  JO_FN void operator/=(V) const& { refuse(); }
  JO_FN static void refuse() {
    static_assert(never<S>,
                  "after 'auto v = y[i]', v still refers to y. For a copy that may change, write "
                  "'auto v = +y[i]'; to store, assign to y[i] itself");
  }
};

#if defined(__CUDA_ARCH__)
template <class T>
inline constexpr bool has_lanes = false;
#else
template <class T>
inline constexpr bool has_lanes = is_float<T> || is_integer<T>;
#endif

}  // namespace detail

template <class T, class F>
JO_FN JO_DETAIL_FLATTEN void for_lanes(int64_t n, F body) {
  int64_t i = 0;
  if constexpr (detail::has_lanes<Compute<T>>) {
    constexpr int N = lanes<Compute<T>>;
    for (; i + N <= n; i += N) body(Lanes<N, false>{i, N});
    if (i < n) body(Lanes<N, true>{i, int(n - i)});
  } else {
    for (; i < n; ++i) body(i);
  }
}

// The sum of term(i) over [0, n). Four registers hide the latency of an add, and blocks that are
// summed apart keep the rounding error of a long row small.
template <class T, class F>
JO_FN JO_DETAIL_FLATTEN Compute<T> sum(int64_t n, F term) {
  using C = Compute<T>;
  if constexpr (detail::has_lanes<C>) {
    constexpr int N = lanes<C>;
    using V = Vec<C, 4 * N>;
    detail::LongSum<Vec<C, N>> blocks;
    int64_t i = 0;
    while (i + V::size <= n) {
      Vec<C, N> a = 0, b = 0, c = 0, d = 0;
      for (int k = 0; k < detail::terms_per_block && i + V::size <= n; ++k, i += V::size) {
        a += term(Lanes<N, false>{i, N});
        b += term(Lanes<N, false>{i + N, N});
        c += term(Lanes<N, false>{i + 2 * N, N});
        d += term(Lanes<N, false>{i + 3 * N, N});
      }
      blocks.add((a + b) + (c + d));
    }
    Vec<C, N> total = blocks.total();
    for (; i < n; i += N) {
      int count = n - i < N ? int(n - i) : N;
      Vec<C, N> value = term(Lanes<N, true>{i, count});
      total += select(Vec<C, N>::iota() < count, value, 0);
    }
    return reduce_sum(total);
  } else {
    return detail::long_sum<C>(0, n, 1, term);
  }
}

}  // namespace jo
