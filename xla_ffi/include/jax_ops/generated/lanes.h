// How the lanes of a generated kernel reach memory.
//
// Where each lane has an item, a buffer is an array of Vecs, and arguments and results are
// transposed to and from that. Where the lanes run along a row, a buffer is a plain array.
#pragma once

#include "values.h"

// Marks a lambda that is inlined.
#if defined(JO_DETAIL_SANITIZED) || defined(__CUDACC__)
#define JO_STEP
#else
#define JO_STEP __attribute__((always_inline))
#endif

namespace jo::generated {

// The type of the lanes that hold elements stored as S.
template <class S>
using Held = detail::If<detail::is_same<S, bool>, int32_t, Compute<S>>;

// The first n elements from p on.
template <class V, class S>
JO_FN V load(const S* p, int n = V::size) {
  if constexpr (detail::is_same<S, bool>) {
    return convert<int32_t>(Vec<uint8_t, V::size>::load(reinterpret_cast<const uint8_t*>(p), n));
  } else {
    return V::load(p, n);
  }
}
template <class V, class S>
JO_FN void store(S* p, const V& v, int n = V::size) {
  if constexpr (detail::is_same<S, bool>) {
    convert<uint8_t>(v).store(reinterpret_cast<uint8_t*>(p), n);
  } else {
    v.store(p, n);
  }
}

template <class V, class S>
JO_FN void store(S* p, const V& v, int n, bool streams) {
  streams&& n == V::size ? stream(v, p) : v.store(p, n);
}

#if !defined(__CUDACC_RTC__)
// Asks for N elements from `index` on, which may lie past the array's end.
template <int N, class S>
JO_FN void prefetch(const S* p, int64_t index) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(p) + index * sizeof(S);
#pragma GCC unroll 4
  for (int byte = 0; byte < N * int(sizeof(S)); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + byte));
  }
}
#endif

// An array of each lane's item, where it lies.
template <class S, int N>
struct Spread {
  S* rows[N];
};

template <class S>
JO_FN S& element(S* buffer, int, int64_t index) {
  return buffer[index];
}
template <class T, int N>
JO_FN T& element(Vec<T, N>* buffer, int lane, int64_t index) {
  return reinterpret_cast<T*>(buffer + index)[lane];
}
template <class S, int N>
JO_FN S& element(const Spread<S, N>& buffer, int lane, int64_t index) {
  return buffer.rows[lane][index];
}

// Each lane has an index of its own.
template <class V, class Buffer>
JO_FN V gather(const Buffer& buffer, const Vec<int32_t, V::size>& index) {
  int32_t indices[V::size];
  typename V::Scalar values[V::size];
  index.store(indices);
  for (int lane = 0; lane < V::size; ++lane) values[lane] = element(buffer, lane, indices[lane]);
  return V::load(values);
}
template <class V, class Buffer, class Lane>
JO_FN void scatter(Buffer buffer, const Vec<int32_t, V::size>& index, const V& v,
                   const Mask<Lane, V::size>& mask) {
  int32_t indices[V::size];
  detail::SignedOf<Lane> active[V::size];
  typename V::Scalar values[V::size];
  index.store(indices), mask.bits.store(active), v.store(values);
  for (int lane = 0; lane < V::size; ++lane) {
    if (active[lane]) element(buffer, lane, indices[lane]) = values[lane];
  }
}

// ---- Lanes along a row. ----

// The most lanes, up to `most`, that a row of `count` elements would not leave half empty.
constexpr int width(int most, int64_t count) {
  return most > 4 && most / 2 >= count ? width(most / 2, count) : most;
}

// Calls step(index, n) for runs of n = N elements, and a shorter last one: by default for all.
template <int N, int64_t Count, class Step>
JO_FN void along(const Step& step, int64_t first = 0, int64_t last = (Count + N - 1) / N) {
  if constexpr (Count >= N) {
    const int64_t end = (last < Count / N ? last : Count / N) * N;
    for (int64_t index = first * N; index < end; index += N) step(index, N);
  }
  if constexpr (Count % N != 0) {
    if (last > Count / N) step(Count - Count % N, int(Count % N));
  }
}

// The lanes past a run's end repeat its last index.
template <int N>
JO_FN Vec<int32_t, N> indices(int64_t first, int n) {
  using I = Vec<int32_t, N>;
  return (n == N ? I::iota() : min(I::iota(), n - 1)) + I(first);
}
template <class Lane, int N>
JO_FN Mask<Lane, N> first_lanes(int n) {
  return n == N ? Mask<Lane, N>(true) : Vec<Lane, N>::iota() < n;
}

template <class T, int N, class Combine>
JO_FN Vec<T, 1> fold(const Vec<T, N>& v, const Combine& combine) {
  if constexpr (N == 1) {
    return v;
  } else {
    return fold(combine(low_half(v), high_half(v)), combine);
  }
}
template <class T, int N, class Combine>
JO_FN Mask<T, 1> fold(const Mask<T, N>& mask, const Combine& combine) {
  return Mask<T, 1>(fold(mask.bits, combine));
}

#if !defined(__CUDACC_RTC__)

// ---- A lane for each of a few scalars. ----

template <class V, int First, int Count>
JO_FN V packed(const typename V::Scalar (&values)[Count]) {
  if constexpr (V::size == 1) {
    return values[First < Count ? First : Count - 1];
  } else {
    using Half = Vec<typename V::Scalar, V::size / 2>;
    const Half low = packed<Half, First>(values);
    if constexpr (First + Half::size >= Count) return detail::concat(low, low);
    return detail::concat(low, packed<Half, First + Half::size>(values));
  }
}
// Spare lanes repeat others, so they take no function's slow path.
template <class T, class... More>
JO_FN auto pack(const Vec<T, 1>& first, const More&... more) {
  const T values[] = {first[0], more[0]...};
  constexpr int n = width(64, 1 + sizeof...(More));
  return packed<Vec<T, sizeof...(More) == 1 && sizeof(T) == 8 ? 2 : n>, 0>(values);
}
template <class V, class... Results>
JO_FN void unpack(const V& v, Results&... results) {
  int lane = 0;
  ((results = v[lane++]), ...);
}

// ---- A lane for each item. ----

// An index for each lane. Items that take the same steps have the same one, and an access is then
// one instruction. Only the lanes of the mask count.
template <int N>
struct Place {
  Vec<int32_t, N> each;
  int64_t common;
  bool agree;

  template <class Lane>
  JO_FN Place(const Vec<int32_t, N>& each, const Mask<Lane, N>& mask) : each(each) {
    common = reduce_max(select(mask, each, INT32_MIN));
    agree = !(mask & Mask<Lane, N>(each != common)).any();
  }
};

template <class V, class Buffer>
JO_APART V gather_each(Buffer* buffer, Vec<int32_t, V::size> index) {
  return gather<V>(buffer, index);
}
template <class V, class Buffer>
JO_FN V gather(Buffer* buffer, const Place<V::size>& place, int offset) {
  if (place.agree) return V(buffer[place.common + offset]);
  return gather_each<V>(buffer, place.each + offset);
}

// A lane that is masked off writes to a spare element, since a branch would be mispredicted.
template <class T, int N>
JO_APART void scatter_each(Vec<T, N>* buffer, Vec<int32_t, N> index, Vec<T, N> v,
                           Mask<int32_t, N> mask) {
  int32_t indices[N], active[N];
  T values[N], spare;
  index.store(indices), mask.bits.store(active), v.store(values);
  for (int lane = 0; lane < N; ++lane) {
    T* const targets[] = {&element(buffer, lane, indices[lane]), &spare};
    *targets[active[lane] + 1] = values[lane];
  }
}
template <class V, class Lane>
JO_FN void scatter(V* buffer, const Place<V::size>& place, int offset, const V& v,
                   const Mask<Lane, V::size>& mask) {
  if (!place.agree)
    return scatter_each(buffer, place.each + offset, v, Mask<int32_t, V::size>(mask));
  buffer[place.common + offset] = select(mask, v, buffer[place.common + offset]);
}

template <class V>
JO_FN void transpose(V (&v)[V::size]) {
  constexpr int n = V::size;
#pragma GCC unroll 4
  for (int round = 1; round < n; round *= 2) {
    V mixed[n];
#pragma GCC unroll 8
    for (int k = 0; k < n / 2; ++k) interleave(v[k], v[k + n / 2], mixed[2 * k], mixed[2 * k + 1]);
#pragma GCC unroll 16
    for (int k = 0; k < n; ++k) v[k] = mixed[k];
  }
}

// The side of the squares in which N items are transposed.
template <class S, int N>
inline constexpr int side = N < lanes<Held<S>> ? N : lanes<Held<S>>;

// Moves `squares` runs of Count elements, from `first` on, between the items and a buffer.
template <int Count, class S, int N>
JO_APART void read_columns(const Spread<const S, N>& from, Vec<Held<S>, N>* to, int64_t first,
                           int64_t squares) {
  using V = Vec<Held<S>, side<S, N>>;
  for (int lane = 0; lane < N; lane += V::size) {
    for (int64_t at = first; at < first + squares * Count; at += Count) {
      V v[V::size];
#pragma GCC unroll 16
      for (int k = 0; k < V::size; ++k) v[k] = load<V>(from.rows[lane + k] + at, Count);
      transpose(v);
#pragma GCC unroll 16
      for (int k = 0; k < Count; ++k) v[k].store(&element(to, lane, at + k));
    }
  }
}
template <int Count, class S, int N>
JO_APART void write_columns(Vec<Held<S>, N>* from, const Spread<S, N>& to, int64_t first,
                            int64_t squares) {
  using V = Vec<Held<S>, side<S, N>>;
  for (int lane = 0; lane < N; lane += V::size) {
    for (int64_t at = first; at < first + squares * Count; at += Count) {
      V v[V::size];
#pragma GCC unroll 16
      for (int k = 0; k < V::size; ++k)
        v[k] = k < Count ? V::load(&element(from, lane, at + k)) : 0;
      transpose(v);
#pragma GCC unroll 16
      for (int k = 0; k < V::size; ++k) store(to.rows[lane + k] + at, v[k], Count);
    }
  }
}

// A last square that would be partial overlaps the one before it.
template <int64_t Size, class S, int N>
JO_FN void read_items(const Spread<const S, N>& from, Vec<Held<S>, N>* to) {
  if constexpr (Size < 2 || sizeof(Held<S>) < 4) {
    for (int lane = 0; lane < N; ++lane) {
      for (int64_t k = 0; k < Size; ++k) element(to, lane, k) = from.rows[lane][k];
    }
  } else {
    constexpr int count = Size < side<S, N> ? Size : side<S, N>;
    read_columns<count>(from, to, 0, Size / count);
    if (Size % count) read_columns<count>(from, to, Size - count, 1);
  }
}
template <int64_t Size, class S, int N>
JO_FN void write_items(Vec<Held<S>, N>* from, const Spread<S, N>& to) {
  if constexpr (Size < 2 || sizeof(Held<S>) < 4) {
    for (int lane = 0; lane < N; ++lane) {
      for (int64_t k = 0; k < Size; ++k) to.rows[lane][k] = element(from, lane, k);
    }
  } else {
    constexpr int count = Size < side<S, N> ? Size : side<S, N>;
    write_columns<count>(from, to, 0, Size / count);
    if (Size % count) write_columns<count>(from, to, Size - count, 1);
  }
}
#endif

}  // namespace jo::generated
