// Gathers and additions whose lanes name only a few places of one table. Those are visited in turn,
// a whole vector at a time.
#pragma once

#include "places.h"

namespace jo::generated {

// Each lane's number is below Span.
template <int N, int Span>
struct InShortTable {
  Vec<int32_t, N> each;
};

// The same, where the table is too long to visit. Sorted data still has few groups in one vector.
template <int N, int Span>
struct InTable {
  Vec<int32_t, N> each;
};

// Whether the numbers lie from the first to the last, and those at most Reach apart.
template <int Span, int Reach, int N>
JO_FN bool are_near(const Vec<int32_t, N>& each) {
  const uint32_t first = each[0], apart = each[N - 1] - first;
  // This spares random numbers the rest. In a shorter table it would often be mispredicted.
  if (Span > 32 * Reach && apart > Reach) return false;
  return (bit_cast<uint32_t>(each) - first <= (apart <= Reach ? apart : 0)).all();
}

// The lanes' numbers, as wide as the values that they choose among.
template <class V>
using Numbers = typename V::Mask::Bits;
template <class V>
JO_FN Numbers<V> numbers(const Vec<int32_t, V::size>& each) {
  return convert<typename Numbers<V>::Scalar>(each);
}

// A permutation of each register of the table, by the low bits of the numbers.
template <class V, int Span>
JO_FN V look_up(const typename V::Scalar* table, const Numbers<V>& at) {
  using T = typename V::Scalar;
  if constexpr (V::size == 1) {
    return table[at[0]];
  } else if constexpr (detail::is_pair<T, V::size>) {
    using Half = Vec<T, V::size / 2>;
    return detail::concat(look_up<Half, Span>(table, low_half(at)),
                          look_up<Half, Span>(table, high_half(at)));
  } else {
    V found;
#pragma GCC unroll 16
    for (int first = 0; first < Span; first += V::size) {
      V piece = V::load(table + first, Span - first);
#if defined(__clang__)
      piece.raw = __builtin_shufflevector(piece.raw, at.raw);
#else
      piece.raw = __builtin_shuffle(piece.raw, at.raw);
#endif
      found = first ? select(at >= first, piece, found) : piece;
    }
    return found;
  }
}

template <class S, int N, int Span, class V, class... More>
JO_FN void take(S* table, int64_t index, const InShortTable<N, Span>& places, V& found,
                More&... more) {
  const auto each = numbers<V>(places.each);
  found = look_up<V, Span>(table + index, each);
  ((more = look_up<V, Span>(table + ++index, each)), ...);
}

template <class V, int Span>
JO_FN V look_near(const typename V::Scalar* table, const Vec<int32_t, V::size>& each) {
  if constexpr (detail::is_pair<typename V::Scalar, V::size>) {
    using Half = Vec<typename V::Scalar, V::size / 2>;
    return detail::concat(look_near<Half, Span>(table, low_half(each)),
                          look_near<Half, Span>(table, high_half(each)));
  } else {
    if (Span < V::size || !are_near<Span, V::size - 1>(each)) {
      return one_by_one<V>(table, 0, Listed<V::size>(each), 0);
    }
    const int32_t first = each[0] < Span - V::size ? each[0] : Span - V::size;
    return look_up<V, V::size>(table + first, numbers<V>(each - first));
  }
}

template <class S, int N, int Span, class V, class... More>
JO_FN void take(S* table, int64_t index, const InTable<N, Span>& places, V& found, More&... more) {
  if constexpr (sizeof...(More) == 0) {
    found = look_near<V, Span>(table + index, places.each);
  } else {
    take(table, index, Listed<N>(places.each), found, more...);
  }
}

// Adds the lanes whose number is `at`. The table may have a copy of each element for each lane.
template <class S, class V>
JO_FN void add_those(S* table, int32_t at, const Numbers<V>& each, const V& values) {
  if constexpr (detail::is_vec<S>) {
    table[at] += select(each == at, values, 0);
  } else {
    table[at] += reduce_sum(select(each == at, values, 0));
  }
}

template <bool Adds, class S, int N, int Span, class V>
JO_FN void put(S* table, int64_t index, const InShortTable<N, Span>& places, Every,
               const V& values) {
  static_assert(Adds);
  const auto each = numbers<V>(places.each);
#pragma GCC unroll 16
  for (int32_t at = 0; at < Span; ++at) add_those(table + index, at, each, values);
}

template <bool Adds, class S, int N, int Span, class V, class... More>
JO_FN void put(S* table, int64_t index, const InTable<N, Span>& places, const Every& every,
               const V& values, const More&... more) {
  static_assert(Adds);
  constexpr int kInRegister = N < lanes<typename V::Scalar> ? N : lanes<typename V::Scalar>;
  if (sizeof...(More) || !are_near<Span, kInRegister / 2>(places.each)) {
    return put<Adds>(table, index, Listed<N>(places.each), every, values, more...);
  }
  const auto each = numbers<V>(places.each);
  for (int32_t at = places.each[0]; at <= places.each[N - 1]; ++at) {
    add_those(table + index, at, each, values);
  }
}

}  // namespace jo::generated
