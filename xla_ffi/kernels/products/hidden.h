// The weight of the keys that a query does not see.
//
// jax.nn gives such a key a finite score, kHiddenScore. Its neighbours among floats are so far off
// that this is as good as -inf, except for a starved query: one whose seen keys, if it has any, all
// score that or less. A bias of the lowest float does it. Hidden keys then weigh alike, and share
// the weight with the seen keys that tie with them, if any.
//
// Tiles skip hidden keys, so they are added here. They are all keys less some runs of seen ones,
// and running sums make a run of any length cost as much as one key.
#pragma once

#include <cfloat>

#include "scores.h"

namespace products {

template <class C>
inline constexpr C kHiddenScore = -0.7 * FLT_MAX;

// One more row than there are keys, of zeros at first. It takes memory at its first use.
class KeyTable {
 public:
  KeyTable(const jo::Context& ctx, int64_t keys, int64_t width)
      : ctx_(ctx), keys_(keys), width_(width) {}

  bool is_used() const { return data_; }

  double* operator[](int64_t key) {
    const int64_t size = (keys_ + 1) * width_;
    if (!data_) std::fill_n(data_ = ctx_.workspace<double>(size + 1), size, 0.0);
    return data_ + key * width_;
  }

  // Adds to each row all those before it.
  void accumulate() {
    for (int64_t i = 0; i < keys_; ++i) add((*this)[i], 1, (*this)[i + 1]);
  }

  template <class S>
  void add(const S* from, double factor, double* to) const {
    for (int64_t j = 0; j < width_; ++j) to[j] += factor * jo::Compute<S>(from[j]);
  }

 private:
  const jo::Context& ctx_;
  int64_t keys_, width_;
  double* data_ = nullptr;
};

// Calls f(key, step) at the ends of the runs of hidden keys that dropout leaves: with minus its
// boost at a first, and plus that after a last. With `takes_all`, every key counts as hidden.
template <class C, class F>
void for_hidden_ends(const Pattern<C>& pattern, int64_t query, int64_t keys, bool takes_all, F f) {
  int64_t key = 0;
  auto hide_until = [&](int64_t end) {
    for (; key < end; ++key) {
      const int64_t begin = key;
      if (!pattern.keep) key = end;
      while (key < end && pattern.keeps(query, key)) ++key;
      if (begin < key) f(begin, -pattern.boost), f(key, pattern.boost);
    }
  };
  if (!takes_all) {
    pattern.for_seen(query, [&](Range seen) { hide_until(seen.begin), key = seen.end; });
  }
  hide_until(keys);
}

}  // namespace products
