// Sums whose rounding error does not grow with their length.
//
// A total that takes one term after another rounds each to its own last place, so ten million equal
// floats come out 9% wrong. Here no number takes more than 64 terms, up to 17 million in all. That
// needs only `+`, so it serves vectors and dual numbers too, and keeps an infinity infinite.
#pragma once

#include "../config.h"

namespace jo::detail {

inline constexpr int terms_per_block = 64;

// The total of blocks that were summed apart.
template <class V>
class LongSum {
 public:
  JO_FN void add(const V& block) {
    low_ += block;
    if (__builtin_expect(++blocks_ % terms_per_block != 0, true)) return;
    middle_ += low_, low_ = V(0);
    if (blocks_ % (terms_per_block * terms_per_block) == 0) high_ += middle_, middle_ = V(0);
  }
  JO_FN V total() const { return blocks_ < terms_per_block ? low_ : high_ + (middle_ + low_); }

 private:
  V low_ = V(0), middle_ = V(0), high_ = V(0);
  uint64_t blocks_ = 0;
};

// The sum of term(i) for i = begin, begin + step and so on, below `end`.
template <class V, class F>
JO_FN V long_sum(int64_t begin, int64_t end, int64_t step, F term) {
  LongSum<V> sum;
  for (int64_t i = begin; i < end;) {
    V block = V(0);
    for (int k = 0; k < terms_per_block && i < end; ++k, i += step) block += term(i);
    sum.add(block);
  }
  return sum.total();
}

}  // namespace jo::detail
