// Gathers and scatters: each lane reaches a row of neighbouring elements at a place of its own.
#pragma once

#include "lanes.h"

namespace jo::generated {

// What each lane adds to an index: its number times a stride. Lanes past the first n repeat the
// last.
struct Strided {
  int stride, n;
  JO_FN int64_t operator[](int lane) const { return int64_t(lane < n ? lane : n - 1) * stride; }
};

// Or a number of its own.
template <int N>
struct Listed {
  int32_t each[N];
  JO_FN explicit Listed(const Vec<int32_t, N>& v) { v.store(each); }
  JO_FN int64_t operator[](int lane) const { return each[lane]; }
};

// Items that take the same steps have the same number, and an access is then one instruction.
template <int N>
struct Agreeing {
  Vec<int32_t, N> each;
  bool agree;
  int32_t common;
};

// In place of a mask.
struct Every {
  JO_FN bool operator[](int) const { return true; }
};
template <class V>
JO_FN V masked(Every, const V& v, const V&) {
  return v;
}
template <class Lane, class V>
JO_FN V masked(const Mask<Lane, V::size>& mask, const V& v, const V& other) {
  return select(mask, v, other);
}
JO_FN Every by_lane(Every every) { return every; }
template <class Lane, int N>
JO_FN Listed<N> by_lane(const Mask<Lane, N>& mask) {
  return Listed<N>(convert<int32_t>(mask.bits));
}

// Rows are transposed in squares of 16 bytes a side, whose shuffles are the cheapest.
template <class V>
inline constexpr bool is_square = V::size * sizeof(typename V::Scalar) <= 16;

template <class V, int Count, class Row>
JO_FN void from_rows(V (&columns)[Count], const Row& row, int first) {
  if constexpr (is_square<V>) {
#pragma GCC unroll 16
    for (int at = 0; at < Count; at += V::size) {
      const int count = Count - at < V::size ? Count - at : V::size;
      V v[V::size];
#pragma GCC unroll 4
      for (int lane = 0; lane < V::size; ++lane) v[lane] = V::load(row(first + lane) + at, count);
      transpose(v);
#pragma GCC unroll 4
      for (int k = 0; k < count; ++k) columns[at + k] = v[k];
    }
  } else {
    Vec<typename V::Scalar, V::size / 2> low[Count], high[Count];
    from_rows(low, row, first), from_rows(high, row, first + V::size / 2);
#pragma GCC unroll 16
    for (int k = 0; k < Count; ++k) columns[k] = detail::concat(low[k], high[k]);
  }
}

// Calls write(lane, at, elements, count) for each piece of each lane's row.
template <class V, int Count, class Write>
JO_FN void to_rows(const V (&columns)[Count], const Write& write, int first) {
  if constexpr (is_square<V>) {
#pragma GCC unroll 16
    for (int at = 0; at < Count; at += V::size) {
      const int count = Count - at < V::size ? Count - at : V::size;
      V v[V::size];
#pragma GCC unroll 4
      for (int k = 0; k < V::size; ++k) v[k] = columns[k < count ? at + k : at];
      transpose(v);
#pragma GCC unroll 4
      for (int lane = 0; lane < V::size; ++lane) write(first + lane, at, v[lane], count);
    }
  } else {
    Vec<typename V::Scalar, V::size / 2> low[Count], high[Count];
#pragma GCC unroll 16
    for (int k = 0; k < Count; ++k) low[k] = low_half(columns[k]), high[k] = high_half(columns[k]);
    to_rows(low, write, first), to_rows(high, write, first + V::size / 2);
  }
}

// The hardware's gather is as fast as 16 loads, or faster, on the CPUs that have AVX512-BF16. On
// older ones of Intel's, the microcode against the Downfall attack makes it several times slower.
#if defined(__AVX512BF16__) && JO_HAS_BUILTIN(__builtin_ia32_gathersiv16sf)
template <class V, class S, int N,
          detail::EnableIf<sizeof(V) == 64 && sizeof(typename V::Scalar) >= 4 &&
                           (detail::is_same<const S, const typename V::Scalar> ||
                            detail::is_same<S, Vec<typename V::Scalar, N>>)> = 0>
JO_FN V one_by_one(S* buffer, int64_t index, const Listed<N>& places, int first) {
  using T = typename V::Scalar;
  using I = Vec<int32_t, V::size>;
  I at = I::load(places.each + first);
  if constexpr (detail::is_vec<S>) at = at * N + I::iota() + first;
  if constexpr (sizeof(T) == 4) {
    Vec<float, 16> v = 0;
    v.raw = __builtin_ia32_gathersiv16sf(v.raw, buffer + index, at.raw, -1, 4);
    return bit_cast<T>(v);
  } else {
    Vec<double, 8> v = 0;
    v.raw = __builtin_ia32_gathersiv8df(v.raw, buffer + index, at.raw, -1, 8);
    return bit_cast<T>(v);
  }
}
#endif

template <class V, class Buffer, class Places>
JO_FN V one_by_one(const Buffer& buffer, int64_t index, const Places& places, int first) {
  using T = typename V::Scalar;
  if constexpr (is_square<V>) {
    V v;
#pragma GCC unroll 16
    for (int lane = 0; lane < V::size; ++lane) {
      const T value = element(buffer, first + lane, index + places[first + lane]);
      if constexpr (V::size == 1) {
        v = value;
      } else {
        v.raw[lane] = value;
      }
    }
    return v;
  } else {
    using Half = Vec<T, V::size / 2>;
    return detail::concat(one_by_one<Half>(buffer, index, places, first),
                          one_by_one<Half>(buffer, index, places, first + V::size / 2));
  }
}

// Columns that fill the registers pass through memory in any case. A call then costs little, and
// a copy of their shuffles at each use would take the compiler seconds.
template <class V, int Count>
inline constexpr bool are_many = Count * sizeof(V) > 1024;

template <class V, int Count, class Buffer, class Places>
JO_FN void take_rows(V (&columns)[Count], const Buffer& buffer, int64_t index,
                     const Places& places) {
  auto row = [&](int lane) JO_STEP { return &element(buffer, lane, index + places[lane]); };
  from_rows(columns, row, 0);
}
template <class V, int Count, class Buffer, class Places>
JO_APART void take_many(V (&columns)[Count], Buffer buffer, int64_t index, Places places) {
  take_rows(columns, buffer, index, places);
}

template <bool Adds, class V, int Count, class Buffer, class Places, class Active>
JO_FN void put_rows(const V (&columns)[Count], const Buffer& buffer, int64_t index,
                    const Places& places, const Active& active) {
  auto write = [&](int lane, int at, auto v, int count) JO_STEP {
    auto* place = &element(buffer, lane, index + places[lane] + at);
    if (active[lane]) (Adds ? v + decltype(v)::load(place, count) : v).store(place, count);
  };
  to_rows(columns, write, 0);
}
template <bool Adds, class V, int Count, class Buffer, class Places, class Active>
JO_APART void put_many(const V (&columns)[Count], Buffer buffer, int64_t index, Places places,
                       Active active) {
  put_rows<Adds>(columns, buffer, index, places, active);
}

template <class Buffer, class Places, class V, class... More>
JO_FN void take(const Buffer& buffer, int64_t index, const Places& places, V& first,
                More&... more) {
  if constexpr (sizeof...(More) < 2) {
    first = one_by_one<V>(buffer, index, places, 0);
    ((more = one_by_one<V>(buffer, ++index, places, 0)), ...);
  } else {
    V columns[1 + sizeof...(More)];
    if constexpr (are_many<V, 1 + sizeof...(More)>) {
      take_many(columns, buffer, index, places);
    } else {
      take_rows(columns, buffer, index, places);
    }
    int k = 0;
    first = columns[0], ((more = columns[++k]), ...);
  }
}

template <bool Adds, class Buffer, class Places, class Active, class V, class... More>
JO_FN void put(const Buffer& buffer, int64_t index, const Places& places, const Active& mask,
               const V& first, const More&... more) {
  const auto active = by_lane(mask);
  if constexpr (sizeof...(More) == 0) {
    typename V::Scalar values[V::size];
    first.store(values);
#pragma GCC unroll 16
    for (int lane = 0; lane < V::size; ++lane) {
      auto& place = element(buffer, lane, index + places[lane]);
      if (active[lane]) place = Adds ? place + values[lane] : values[lane];
    }
  } else {
    const V columns[] = {first, more...};
    if constexpr (are_many<V, 1 + sizeof...(More)>) {
      put_many<Adds>(columns, buffer, index, places, active);
    } else {
      put_rows<Adds>(columns, buffer, index, places, active);
    }
  }
}

// The same as calls, for a kernel that has many: each copy takes GCC a tenth of a second.
template <class Buffer, class Places, class... V>
JO_APART void shared_take(Buffer buffer, int64_t index, const Places& places, V&... results) {
  take(buffer, index, places, results...);
}
template <bool Adds, class Buffer, class Places, class Active, class... V>
JO_APART void shared_put(Buffer buffer, int64_t index, const Places& places, const Active& mask,
                         const V&... values) {
  put<Adds>(buffer, index, places, mask, values...);
}

template <class V, class S>
JO_APART V take_apart(S* buffer, Vec<int32_t, V::size> each) {
  return one_by_one<V>(buffer, 0, Listed<V::size>(each), 0);
}
template <class S, int N, class V, class... More>
JO_FN void take(S* buffer, int64_t index, const Agreeing<N>& places, V& first, More&... more) {
  if (places.agree) {
    first = V(buffer[index += places.common]), ((more = V(buffer[++index])), ...);
  } else if constexpr (sizeof...(More) == 0) {
    first = take_apart<V>(buffer + index, places.each);
  } else {
    take(buffer, index, Listed<N>(places.each), first, more...);
  }
}

// A lane that is masked off adds nothing, or writes to a spare element: a branch would be
// mispredicted.
template <bool Adds, class S, class V>
JO_APART void put_apart(S* buffer, Vec<int32_t, V::size> each, Mask<int32_t, V::size> mask, V v) {
  const Listed<V::size> places(each), active(mask.bits);
  typename V::Scalar values[V::size];
  (Adds ? select(mask, v, -V(0)) : v).store(values);
  auto spare = element(buffer, 0, places[0]);
  for (int lane = 0; lane < V::size; ++lane) {
    decltype(spare)* const targets[] = {&element(buffer, lane, places[lane]), &spare};
    auto& place = *targets[Adds ? 0 : active[lane] + 1];
    place = Adds ? place + values[lane] : values[lane];
  }
}
template <bool Adds, class S, int N, class Active, class V, class... More>
JO_FN void put(S* buffer, int64_t index, const Agreeing<N>& places, const Active& mask,
               const V& first, const More&... more) {
  if constexpr (!detail::is_vec<S>) {  // Lanes that agree would only take turns.
    put<Adds>(buffer, index, Listed<N>(places.each), mask, first, more...);
  } else if (places.agree) {
    V& place = buffer[index + places.common];
    place = masked(mask, Adds ? place + first : first, place);
  } else {
    using I = Vec<int32_t, N>;
    put_apart<Adds>(buffer + index, places.each, Mask<int32_t, N>(masked(mask, I(-1), I(0))),
                    first);
  }
}

}  // namespace jo::generated
