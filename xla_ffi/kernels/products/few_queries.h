// Attention for one query at a time. A step of decoding has too few to fill a tile's lanes, and
// reads each key once, so here the lanes run along the width, and keys are read where they lie.
#pragma once

#include "scores.h"

namespace products {

inline constexpr int64_t kFewQueries = 8;

template <class T>
struct LoneQuery {
  using C = jo::Compute<T>;
  using V = jo::Vec<C>;
  static constexpr int N = V::size;

  const Pattern<C>* pattern;
  int64_t index, width;
  C *q, *sum;  // The scaled query, and the values so far, each times exp(score - top).
  C top = kMinusInfinity<C>, total = 0;

  void start(const T* query, C scale) const {
    for (int64_t j = 0; j < width; ++j) q[j] = C(query[j]) * scale, sum[j] = 0;
  }

  // Takes up to kKeys keys, all of which the query sees.
  __attribute__((noinline)) void add(Range keys, Rows<const T> k, Rows<const T> v) {
    alignas(64) C weights[kKeys + N];
    const int64_t count = keys.size();
    V tops = top;
    for (int64_t i = 0; i < count; i += N) {
      const Range some = keys.within({keys.begin + i, keys.begin + i + N});
      for (int64_t key = some.begin; index == 0 && key < some.end; ++key) {
        for (int64_t j = 0; j < width; j += kLine<T>) __builtin_prefetch(v[key] + j, 0, 2);
      }
      const V scores = score(some, k);
      scores.store(weights + i);
      tops = larger(scores, tops);
    }
    const C old_top = top;
    top = jo::reduce_max(tops);
    const V shift = shift_for<C>(V(top));
    const C decay = softmax_weight(old_top - shift)[0];
    V totals = 0;
    for (int64_t i = 0; i < count; i += N) {
      const V weight = softmax_weight(V::load(weights + i) - shift);
      weight.store(weights + i);
      totals += weight;
    }
    total = total * decay + jo::reduce_sum(totals);
    for (int64_t i = 0; pattern->keep && i < count; ++i) {
      weights[i] *= pattern->keeps(index, keys.begin + i);
    }

    auto mix = [&](auto part, int64_t j, auto... rest) {
      using Part = decltype(part);
      for (int64_t i = 0; i < count; ++i) {
        part = jo::fma(Part::load(v[keys.begin + i] + j, rest...), weights[i], part);
      }
      jo::fma(Part::load(sum + j, rest...), decay, part).store(sum + j, rest...);
    };
    int64_t j = 0;
    for (; j + 4 * N <= width; j += 4 * N) mix(jo::Vec<C, 4 * N>(0), j);
    for (; j < width; j += N) mix(V(0), j, width - j);
  }

 private:
  // Of up to N keys. Spare lanes get -inf.
  V score(Range keys, Rows<const T> k) const {
    const T* rows[N];
    V sums[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = k[std::min(keys.begin + i, keys.end - 1)], sums[i] = 0;
    jo::for_lanes<C>(width, [&](auto j) __attribute__((always_inline)) {
      const V query = j.load(q);
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) sums[i] = jo::fma(j.load(rows[i]), query, sums[i]);
    });
    V scores = totals_of<N>(sums);
    if (const C cap = pattern->cap) scores = jo::tanh(scores * (1 / cap)) * cap;
    if (const Grid<const C>& bias = pattern->bias) {
      const C* row = bias.row(index, pattern->groups);
      scores += bias.key_step ? V::load(row + keys.begin, keys.size()) : V(*row);
    }
    return jo::select(V::iota() < C(keys.size()), scores, kMinusInfinity<C>);
  }

  // Lane i gets the sum of vector i. Each round adds the halves of two vectors, and merges them.
  template <int Count>
  JO_INLINE static V totals_of(V* sums) {
    if constexpr (Count == 1) {
      return sums[0];
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < Count / 2; ++i) {
        V low, high;
        jo::interleave(sums[i], sums[i + Count / 2], low, high);
        sums[i] = low + high;
      }
      return totals_of<Count / 2>(sums);
    }
  }
};

}  // namespace products
